"""A checkpoint being written, and one being read."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankcall.train.checkpoint import atomic
from rankcall.train.checkpoint.hook_files import HookFiles
from rankcall.train.errors import CheckpointError, by_rank
from rankcall.train.group import from_all_ranks
from rankcall.train.state import PartialState

_NEARLY_FULL = 16 * 2**20


def numbered(stem: str, index: int, suffix: str = "") -> str:
    """Accelerate's names: `optimizer.bin`, `optimizer_1.bin` and so on."""
    return f"{stem}_{index}{suffix}" if index else f"{stem}{suffix}"


def describe(error: BaseException, disk: Path | None = None) -> str:
    """One line on why a save or a load failed."""
    report = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
    with suppress(OSError):  # torch.save reports a full disk as "unexpected pos".
        if disk and shutil.disk_usage(disk).free < _NEARLY_FULL:
            return f"the disk is full ({report})"
    return report


@contextmanager
def together(headline: str, disk: Path | None = None) -> Iterator[None]:
    """If the block fails on any rank, raise on all, so that none is left waiting. It must hold no collective."""
    failure, report = None, None
    try:
        yield
    except Exception as error:
        failure, report = error, describe(error, disk)
    reports = from_all_ranks(report)
    if any(reports):
        raise CheckpointError(f"{headline}\n{by_rank(reports)}") from failure


@contextmanager
def alone(headline: str, disk: Path | None = None) -> Iterator[None]:
    """The same error as `together` gives, on this rank only."""
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{headline}\n  rank {PartialState().process_index}: {describe(error, disk)}") from error


def _numpy_globals() -> list[Any]:
    """What unpickling needs for NumPy's random state, and for a learning rate that was worked out with NumPy."""
    array: Any = np.zeros(1)
    builders = [array.__reduce__()[0], array[0].__reduce__()[0], np.ndarray, np.dtype]
    return builders + [type(np.dtype(kind)) for kind in ("uint32", "int64", "float32", "float64")]


@dataclass
class Draft:
    """The hidden folder that a save writes into. For a rank that comes after the save, `path` is the target itself."""

    target: Path
    path: Path
    save_id: str | None
    """None for a rank that has no way to add to the checkpoint."""
    is_collective: bool = True
    """Whether every rank is known to take part."""
    is_mine: bool = False
    """Whether this rank writes the common files here. One rank does on each disk."""
    is_shared: bool = True
    """Whether all ranks see this one folder."""

    def __post_init__(self) -> None:
        self.hook_files = HookFiles(self.path, self.target)

    def failing(self, headline: str) -> AbstractContextManager[None]:
        """An error in the block becomes a `CheckpointError`, on all ranks if all take part."""
        return (together if self.is_collective else alone)(headline, self.path)

    def writing(self) -> AbstractContextManager[None]:
        if self.path == self.target:
            return self.failing(f"{self.target} is saved, but without this rank's random state.")
        return self.failing(f"Saving to {self.target} failed. Any checkpoint that was there is untouched.")

    def check_target(self, must_be_new: bool) -> None:
        if self.target.exists() and not self.target.is_dir():
            raise CheckpointError(f"{self.target} is a file. A checkpoint needs a folder.")
        if self.target.exists() and must_be_new:
            raise CheckpointError("It exists. Resume with load_state(), or set the project's `iteration`.")

    def create(self) -> None:
        # A draft inside the target is private, since the files that it will replace may be.
        self.path.mkdir(0o700 if self.path.parent == self.target else 0o777, parents=True, exist_ok=True)

    def begin(self, has_hooks: bool) -> None:
        """Clear up after a save that was killed, and show the hooks the files that are in the target."""
        for abandoned in set(atomic.drafts_of(self.target)) - {self.path}:
            shutil.rmtree(abandoned)
        if has_hooks and self.target.is_dir():
            atomic.finish_publishing(self.target)
            self.hook_files.show_existing()

    def seal(self, **facts: Any) -> None:
        facts |= {"id": self.save_id, "world_size": PartialState().num_processes}
        atomic.seal(self.path, facts | self.hook_files.settle())

    def publish(self) -> None:
        with self.failing(f"The checkpoint is whole in {self.path}, but could not be moved to {self.target}."):
            if self.is_mine:
                atomic.publish(self.path, self.target)
                self.hook_files.mend_links_outside()


@dataclass
class Saved:
    """A checkpoint folder, ours or Accelerate's. `load_options` go to `torch.load`."""

    path: Path
    load_options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.manifest = atomic.read_manifest(self.path) or {}

    @property
    def world_size(self) -> int | None:
        """None for a checkpoint of Accelerate, which does not record it."""
        size: int | None = self.manifest.get("world_size")
        return size

    def _listed(self, name: str) -> dict[str, int]:
        return {key: size for key, size in self.manifest["files"].items() if key == name or key.startswith(f"{name}/")}

    def has(self, name: str) -> bool:
        """With a manifest, a leftover of an older checkpoint does not count."""
        return bool(self._listed(name)) if self.manifest else (self.path / name).exists()

    def file(self, name: str) -> Path:
        """The path of a file or folder, after checking that it is as it was saved."""
        if not self.has(name):
            raise CheckpointError(
                f"{self.path} has no {name}. Name a folder that save_state has completed, and prepare and register "
                "the same objects, in the same order, as the run that saved it."
            )
        moved: dict[str, str] = self.manifest.get("moved", {})
        for key, size in (self._listed(name) if self.manifest else {}).items():
            path = self.path / moved.get(key, key)
            if not path.is_file() or path.stat().st_size != size:
                now = f"has {path.stat().st_size}" if path.is_file() else "is missing"
                raise CheckpointError(
                    f"{path} was saved with {size} bytes and now {now}. Copy the checkpoint again or, if you changed "
                    f"it on purpose, remove {atomic.MANIFEST} from it."
                )
        return self.path / moved.get(name, name)

    def read(self, name: str, **options: Any) -> Any:
        """Load a torch file onto the CPU. It may hold NumPy's numbers, but no code."""
        return self._load(self.file(name), options)

    def rank_states(self, rank: int) -> tuple[dict[str, Any], list[Any] | None] | None:
        """A rank's random states and its loaders' positions. None if that rank took no part in the save."""
        random, loaders = f"random_states_{rank}.pkl", f"loaders_{rank}.pkl"
        if self.has(random):
            return self.read(random), self.read(loaders) if self.has(loaders) else None
        # A rank that came late is not in the manifest. It wrote its random states last, with the id of the save.
        if self.manifest and (self.path / random).is_file():
            states = self._load(self.path / random, {})
            if states.get("save_id", "") == self.manifest.get("id"):
                return states, self._load(self.path / loaders, {})
        return None

    def _load(self, path: Path, options: dict[str, Any]) -> Any:
        # safe_globals removes its entries at the end, even those that the script had added before.
        ours = [entry for entry in _numpy_globals() if entry not in torch.serialization.get_safe_globals()]
        options = {"map_location": "cpu", "weights_only": True, **options, **self.load_options}
        with torch.serialization.safe_globals(ours):
            return torch.load(path, **options)


def parameters_by_key(saved_groups: list[dict[str, Any]], parameters: list[Any]) -> dict[Any, Any]:
    """The keys are numbers, or names in Accelerate's FSDP checkpoints. torch pairs them by order too."""
    keys = [key for group in saved_groups for key in group["params"]]
    if len(keys) != len(parameters):
        raise CheckpointError(f"The saved optimizer has {len(keys)} parameters, and this one has {len(parameters)}.")
    return dict(zip(keys, parameters, strict=True))
