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
from rankcall.train.errors import CheckpointError, by_rank
from rankcall.train.group import from_all_ranks

_NEARLY_FULL = 16 * 2**20


def numbered(stem: str, index: int, suffix: str = "") -> str:
    """Accelerate's names: `optimizer.bin`, `optimizer_1.bin` and so on."""
    return f"{stem}_{index}{suffix}" if index else f"{stem}{suffix}"


@contextmanager
def together(headline: str, disk: Path | None = None) -> Iterator[None]:
    """If the block fails on any rank, raise on all, so that none is left waiting. It must hold no collective."""
    failure, report = None, None
    try:
        yield
    except Exception as error:
        failure = error
        report = str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        with suppress(OSError):  # torch.save reports a full disk as "unexpected pos".
            if disk and shutil.disk_usage(disk).free < _NEARLY_FULL:
                report = f"the disk is full ({report})"
    reports = from_all_ranks(report)
    if any(reports):
        raise CheckpointError(f"{headline}\n{by_rank(reports)}") from failure


def _numpy_globals() -> list[Any]:
    """What unpickling needs for NumPy's random state, and for a learning rate that was worked out with NumPy."""
    array: Any = np.zeros(1)
    builders = [array.__reduce__()[0], array[0].__reduce__()[0], np.ndarray, np.dtype]
    return builders + [type(np.dtype(kind)) for kind in ("uint32", "int64", "float32", "float64")]


@dataclass
class Draft:
    """The hidden folder that a save writes into."""

    target: Path
    path: Path
    is_mine: bool = False
    """Whether this rank writes the common files here. One rank does on each disk."""
    is_shared: bool = True
    """Whether all ranks see this one folder."""

    def writing(self) -> AbstractContextManager[None]:
        return together(f"Saving to {self.target} failed. Any checkpoint that was there is untouched.", self.path)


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
        for key, size in (self._listed(name) if self.manifest else {}).items():
            path = self.path / key
            if not path.is_file() or path.stat().st_size != size:
                now = f"has {path.stat().st_size}" if path.is_file() else "is missing"
                raise CheckpointError(
                    f"{path} was saved with {size} bytes and now {now}. Copy the checkpoint again or, if you changed "
                    f"it on purpose, remove {atomic.MANIFEST} from it."
                )
        return self.path / name

    def read(self, name: str, **options: Any) -> Any:
        """Load a torch file onto the CPU. It may hold NumPy's numbers, but no code."""
        # safe_globals removes its entries at the end, even those that the script had added before.
        ours = [entry for entry in _numpy_globals() if entry not in torch.serialization.get_safe_globals()]
        options = {"map_location": "cpu", "weights_only": True, **options, **self.load_options}
        with torch.serialization.safe_globals(ours):
            return torch.load(self.file(name), **options)


def parameters_by_key(saved_groups: list[dict[str, Any]], parameters: list[Any]) -> dict[Any, Any]:
    """The keys are numbers, or names in Accelerate's FSDP checkpoints. torch pairs them by order too."""
    keys = [key for group in saved_groups for key in group["params"]]
    if len(keys) != len(parameters):
        raise CheckpointError(f"The saved optimizer has {len(keys)} parameters, and this one has {len(parameters)}.")
    return dict(zip(keys, parameters, strict=True))
