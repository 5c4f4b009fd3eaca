"""The errors and warnings of the training API."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Iterable
from types import CodeType

# Between a script and `warn` lie this package, and contextlib wherever a context manager decorates a function.
_OWN_FILES = (os.path.dirname(__file__), contextlib.__file__)


class UnsupportedError(NotImplementedError):
    """Something that Accelerate has and rankcall lacks, or that the device cannot do."""


class DistributedOperationException(Exception):
    """Debug mode found that the ranks gave a collective different inputs."""


class ModelMismatchError(RuntimeError):
    """The ranks gave `prepare` different models."""


class CheckpointError(RuntimeError, ValueError):
    """A save or a load failed. It has both bases because scripts catch either from Accelerate."""


class RankcallWarning(UserWarning):
    """The job goes on, but not quite as the script asked."""


def warn(message: str, *, every_rank: bool = False) -> None:
    """Warn at the script's own line; once per node, unless the matter is this rank's alone."""
    if not every_rank and os.environ.get("LOCAL_RANK", "0") not in ("0", "-1", ""):
        return
    frame, level = inspect.currentframe(), 1
    while frame and _is_ours(frame.f_code):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RankcallWarning, stacklevel=level)


def _is_ours(code: CodeType) -> bool:
    made_by_dataclass = code.co_name == "__init__" and code.co_filename == "<string>"
    return made_by_dataclass or code.co_filename.startswith(_OWN_FILES)


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 0`, or `ranks 1-3, 5`."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    noun = "rank" if sum(map(len, runs)) == 1 else "ranks"
    return f"{noun} " + ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def by_rank(descriptions: Iterable[str | None]) -> str:
    """One indented line for each distinct description, with the ranks that share it. None is left out."""
    ranks: dict[str, list[int]] = {}
    for rank, description in enumerate(descriptions):
        if description is not None:
            ranks.setdefault(description, []).append(rank)
    return "\n".join(f"  {name_ranks(members)}: {description}" for description, members in ranks.items())
