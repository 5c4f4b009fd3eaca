"""Replaces a checkpoint so that a kill at any moment leaves the old one or the new one.

Everything is written into a hidden draft. One rename then decides the matter. A new folder is simply the draft,
renamed. An existing folder may hold the user's other files, or be a mount point, so it stays: the draft becomes
`.rankcall-complete` inside it, and its files are moved up. Whoever finds that folder finishes the move.
"""

import glob
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankcall.train.errors import CheckpointError

FORMAT = 1
MANIFEST = "rankcall.json"
_COMPLETE = ".rankcall-complete"
_DRAFT = ".rankcall-draft-"


def draft_path(target: Path, token: str) -> Path:
    """A folder that does not exist yet appears only when it is whole, since scripts resume from the newest name."""
    return target / f"{_DRAFT}{token}" if target.is_dir() else target.with_name(f".{target.name}{_DRAFT}{token}")


def drafts_of(target: Path, token: str = "*") -> list[Path]:
    return [*target.glob(f"{_DRAFT}{token}"), *target.parent.glob(f".{glob.escape(target.name)}{_DRAFT}{token}")]


def files_in(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        for name in names:
            yield (Path(parent) / name).relative_to(folder).as_posix()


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
    sizes = {name: (draft / name).stat().st_size for name in sorted(files_in(draft))}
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
        _remove_outdated(target, new)
        for name in [name for name in files_in(complete) if name != MANIFEST]:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (complete / name).replace(target / name)
        (complete / MANIFEST).replace(target / MANIFEST)
        flush(target)
    if complete.is_dir():
        shutil.rmtree(complete)


def _remove_outdated(target: Path, new: dict[str, Any]) -> None:
    """Remove the previous checkpoint's files that the new one lacks, and nothing else."""
    try:
        old = read_manifest(target) or {"files": {}}
    except CheckpointError:
        return
    for name in old["files"].keys() - new["files"].keys():
        if (target / name).resolve().is_relative_to(target.resolve()):  # A manifest may come from anywhere.
            (target / name).unlink(missing_ok=True)
