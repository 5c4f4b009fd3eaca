"""Lets save hooks use a draft as if it were the checkpoint's folder.

A hook may append to a file, read it, remove it or link to it. So before the hooks run, the draft gets the files that
are in the folder. Afterwards the untouched ones are dropped from it again, and only the changes are published.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankcall.train.checkpoint import atomic

# Earlier hook files are copied, newest first, up to twice the previous checkpoint's size plus this many bytes. Other
# files are hard-linked, or a folder that gains a large file at each save would take ever longer to copy.
_EXTRA_COPY_BYTES = 256 * 2**20


def _fingerprint(path: Path) -> tuple[int, int, int]:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_mtime_ns


class HookFiles:
    """Used by the one rank that publishes the draft."""

    def __init__(self, draft: Path, target: Path) -> None:
        self.draft = draft
        self.target = target
        self._shown: dict[str, tuple[int, int, int]] = {}
        self._shown_folders: list[str] = []
        self._written: set[str] = set()

    def show_existing(self) -> None:
        """Put the target's files into the draft, except the previous checkpoint's states."""
        names = {name for name in atomic.files_in(self.target) if not _is_bookkeeping(name)}
        self._shown_folders = [name for name in atomic.folders_in(self.target) if not _is_bookkeeping(name)]
        for name in self._shown_folders:
            (self.draft / name).mkdir()
        copied = self._worth_copying(names)
        # Through a hard link, our own write to a state file would reach the old checkpoint.
        for name in copied | {name for name in names if not atomic.is_state_file(name)}:
            source, shown = self.target / name, self.draft / name
            with suppress(FileNotFoundError, PermissionError):  # Another process removed it, or it is not ours to read.
                if source.is_symlink():
                    shown.symlink_to(self._seen_from_draft(source))
                elif source.is_file():
                    (shutil.copy2 if name in copied else atomic.link_or_copy)(source, shown)
                self._shown[name] = _fingerprint(shown)

    def _worth_copying(self, names: set[str]) -> set[str]:
        manifest = atomic.previous_manifest(self.target)
        room = 2 * sum(manifest.get("files", {}).values()) + _EXTRA_COPY_BYTES
        statuses = {name: (self.target / name).lstat() for name in names & atomic.hook_files(manifest)}
        chosen = set()
        for name, status in sorted(statuses.items(), key=lambda item: -item[1].st_mtime_ns):
            if status.st_size <= room:
                room -= status.st_size
                chosen.add(name)
        return chosen

    def _seen_from_draft(self, link: Path) -> Path:
        """The draft lies one level deeper than the target, which matters to a relative link that leads outside."""
        destination = Path(os.path.normpath(link.parent / link.readlink()))
        return link.readlink() if destination.is_relative_to(self.target) else destination

    def _is_untouched(self, name: str) -> bool:
        """A hard link counts as untouched: whatever was written to it is in the target already."""
        if name not in self._shown:
            return False
        now, original = _fingerprint(self.draft / name), self.target / name
        return now == self._shown[name] or (os.path.lexists(original) and now[0] == original.lstat().st_ino)

    def note_written(self) -> None:
        """Call this between the hooks and our own writes, since a hook may choose a name that looks like ours."""
        names = (name for name in atomic.files_in(self.draft) if atomic.is_state_file(name))
        self._written = {name for name in names if not atomic.is_rank_file(name) and not self._is_untouched(name)}

    def settle(self) -> dict[str, Any]:
        """Leave only the changes in the draft. Returns the manifest's entries on what the hooks wrote and removed."""
        names = set(atomic.files_in(self.draft))
        removed = {*self._shown, *self._shown_folders} - names - set(atomic.folders_in(self.draft))
        changed = {name for name in names if not self._is_untouched(name)}
        for name in names - changed:
            (self.draft / name).unlink()
        for name in changed:
            self._mend_link(self.draft / name)
        earlier = atomic.hook_files(atomic.previous_manifest(self.target)) - removed - changed
        kept = {name for name in earlier if os.path.lexists(self.target / name)}
        written = {name for name in changed if name in self._written or not atomic.is_state_file(name)}
        return {"hook_files": sorted(kept | written), "removed": sorted(removed)}

    def mend_links_outside(self) -> None:
        """A hook may have made a link such as `latest` beside the checkpoint."""
        with suppress(OSError), os.scandir(self.target.parent) as entries:
            for path in [Path(entry) for entry in entries if entry.is_symlink()]:
                self._mend_link(path)

    def _mend_link(self, path: Path) -> None:
        """Make a link that names the draft name the target."""
        if not path.is_symlink():
            return
        parts = list(path.readlink().parts)
        if self.draft.name in parts:
            at = parts.index(self.draft.name)
            parts[at : at + 1] = [] if self.draft.parent == self.target else [self.target.name]
            path.unlink()
            path.symlink_to(Path(*parts))


def _is_bookkeeping(name: str) -> bool:
    return name == atomic.MANIFEST or ".rankcall-" in name
