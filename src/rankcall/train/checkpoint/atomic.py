"""Replaces a checkpoint so that a kill at any moment leaves the old one or the new one.

Everything is written into a hidden draft. One rename then decides the matter. A new folder is simply the draft,
renamed. An existing folder may hold the user's other files, or be a mount point, so it stays: the draft becomes
`.rankcall-complete` inside it, and its files are moved up. Whoever finds that folder finishes the move.
"""

import glob
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rankcall.train.errors import CheckpointError

FORMAT = 1
MANIFEST = "rankcall.json"
_COMPLETE = ".rankcall-complete"
_DRAFT = ".rankcall-draft-"
_RANK_FILE = re.compile(r"(random_states|loaders)_\d+\.pkl")
_STATE_FILE = re.compile(
    rf"{_RANK_FILE.pattern}|custom_checkpoint_\d+\.pkl|scaler\.pt|model(_\d+)?\.safetensors"
    r"|(pytorch_model|optimizer|scheduler)(_\d+)?\.bin"
    r"|(pytorch_model_fsdp_\d+|optimizer_\d+|pytorch_model)/.+|latest|zero_to_fp32\.py"
)


def is_state_file(name: str) -> bool:
    """Whether `save_state` itself may write a file of this name."""
    return bool(_STATE_FILE.fullmatch(name))


def is_rank_file(name: str) -> bool:
    """Whether the file holds one rank's random state or loader positions."""
    return bool(_RANK_FILE.fullmatch(name))


def hook_files(manifest: dict[str, Any]) -> set[str]:
    """What save hooks have written into the folder so far. Where the manifest has no such list, the names tell."""
    return set(manifest.get("hook_files", [name for name in manifest.get("files", ()) if not is_state_file(name)]))


def draft_path(target: Path, token: str) -> Path:
    """A folder that does not exist yet appears only when it is whole, since scripts resume from the newest name."""
    return target / f"{_DRAFT}{token}" if target.is_dir() else target.with_name(f".{target.name}{_DRAFT}{token}")


def drafts_of(target: Path, token: str = "*") -> list[Path]:
    return [*target.glob(f"{_DRAFT}{token}"), *target.parent.glob(f".{glob.escape(target.name)}{_DRAFT}{token}")]


def files_in(folder: Path) -> Iterator[str]:
    """Every file and symbolic link below the folder."""
    for parent, folders, names in os.walk(folder):
        for name in [*names, *(name for name in folders if (Path(parent) / name).is_symlink())]:
            yield (Path(parent) / name).relative_to(folder).as_posix()


def folders_in(folder: Path) -> list[str]:
    """Every folder below this one, parents first."""
    return [Path(parent).relative_to(folder).as_posix() for parent, _, _ in os.walk(folder)][1:]


def replace(new: Path, old: Path) -> None:
    """Rename `new` over `old`, and keep who may read it, as writing into the old file would."""
    if old.is_file() and not new.is_symlink():
        before = old.stat()
        # Only root may give a file away, and some network and FUSE file systems have no owners or modes.
        for owner, group in ((-1, before.st_gid), (before.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
        with suppress(OSError):
            shutil.copymode(old, new)
        with suppress(OSError, AttributeError):  # Linux keeps a file's access list in this attribute.
            os.setxattr(new, "system.posix_acl_access", os.getxattr(old, "system.posix_acl_access"))
    new.replace(old)


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        destination.hardlink_to(source)
    except OSError:  # Not every file system has hard links.
        shutil.copy2(source, destination)


def flush(path: Path) -> None:
    """Have a file or a folder's entries reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network and FUSE file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def seal(draft: Path, facts: dict[str, Any]) -> None:
    """Add the manifest, which lists every file with its size, and flush it all."""
    sizes = {name: (draft / name).stat().st_size for name in sorted(files_in(draft)) if not (draft / name).is_symlink()}
    (draft / MANIFEST).write_text(json.dumps({"format": FORMAT, **facts, "files": sizes}, indent=1))
    for name in [*sizes, MANIFEST, "."]:
        flush(draft / name)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for a folder that rankcall did not write."""
    path = folder / MANIFEST
    if not path.is_file():
        return None
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        version = int(manifest["format"])
        if version <= FORMAT:  # A later format may hold anything.
            manifest["files"] = dict(manifest["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{path} is damaged ({error}). Remove it to load the files without checks.") from None
    if version > FORMAT:
        raise CheckpointError(
            f"{folder} has format {version}, and this rankcall reads up to {FORMAT}. Upgrade rankcall."
        )
    return manifest


def previous_manifest(folder: Path) -> dict[str, Any]:
    """For a save, which goes ahead whatever is there. Empty if there is no manifest that can be read."""
    try:
        return read_manifest(folder) or {}
    except CheckpointError:
        return {}


def publish(draft: Path, target: Path) -> None:
    """Make a sealed draft the checkpoint."""
    if target.is_dir():
        finish_publishing(target)
        draft.rename(target / _COMPLETE)
        flush(target)
        finish_publishing(target)
    else:
        draft.rename(target)
        flush(target.parent)


def is_half_published(target: Path) -> bool:
    return (target / _COMPLETE).is_dir()


def finish_publishing(target: Path) -> None:
    """Move a complete draft's files up. It can be repeated from any point, because the manifest goes last."""
    complete = target / _COMPLETE
    new = read_manifest(complete)
    if new is not None:
        for name in sorted(_outdated(target, new), reverse=True):  # A folder's files come before it.
            _remove(target, name)
        for name in folders_in(complete):
            if not (target / name).is_dir():
                _remove(target, name)
                (target / name).mkdir()
        for name in [*(name for name in files_in(complete) if name != MANIFEST), MANIFEST]:
            if (target / name).is_dir():
                _remove(target, name)
            replace(complete / name, target / name)
        flush(target)
    if complete.is_dir():
        shutil.rmtree(complete)


def _outdated(target: Path, new: dict[str, Any]) -> set[str]:
    """The previous checkpoint's states that the new one lacks, and what the hooks removed from the draft."""
    old = previous_manifest(target)
    states = {*old.get("files", ()), *old.get("moved", {}).values()} - hook_files(old)
    if old:  # A rank that comes late to a save adds its files after the manifest is written.
        states.update(filter(is_rank_file, os.listdir(target)))
    return {*states, *new.get("removed", ())} - set(new["files"])


def _remove(target: Path, name: str) -> None:
    """Remove a file, a link or an empty folder. A manifest may come from anywhere, so no name may lead outside."""
    path = target.resolve() / name
    if path.parent.resolve() != path.parent or not path.is_relative_to(target.resolve()):
        return
    if path.is_dir() and not path.is_symlink():
        with suppress(OSError):
            path.rmdir()
    elif os.path.lexists(path):
        path.unlink()


def keep_aside(folder: Path, name: str) -> None:
    """Give one of a checkpoint's files a second name, under which it is loaded once the first is overwritten."""
    manifest, aside = previous_manifest(folder), f"checkpoint-{name}"
    (folder / aside).unlink(missing_ok=True)
    link_or_copy(folder / name, folder / aside)
    manifest["moved"] = {**manifest.get("moved", {}), name: aside}
    scratch = folder / f".{MANIFEST}"
    scratch.write_text(json.dumps(manifest, indent=1))
    flush(scratch)
    replace(scratch, folder / MANIFEST)
