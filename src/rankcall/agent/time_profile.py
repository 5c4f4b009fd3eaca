"""Counts at which of the user's lines the probes' samples find each rank."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Literal, Protocol

from rankcall.model.calls import Frame
from rankcall.model.ranks import RankView
from rankcall.model.stacks import user_frame
from rankcall.model.status import TimeSpent

Kind = Literal["data", "saving", "waiting", "compute"]
Stack = tuple[tuple[str, int], ...]  # The innermost line in each file, the innermost file first.

MAX_PLACES = 4096
_KINDS: dict[str, Kind] = {
    "/torch/serialization.py": "saving",
    "/torch/distributed/checkpoint/": "saving",
    "/safetensors/": "saving",
    "/torch/utils/data/": "data",
}


class Redactor(Protocol):
    def prepare(self, view: RankView, with_source: bool) -> RankView: ...


class TimeProfile:
    def __init__(self, redactor: Redactor) -> None:
        self._counts: Counter[tuple[int, Kind, Frame | None]] = Counter()
        self._redactor = redactor
        self._with_source = functools.lru_cache(maxsize=MAX_PLACES)(self._read_source)

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, rank: int, samples: Iterable[tuple[bool, Stack]]) -> None:
        for waiting, stack in samples if len(self._counts) < MAX_PLACES else ():
            kind, frame = _place(stack)
            self._counts[rank, "waiting" if waiting else kind, frame] += 1

    def take(self) -> list[TimeSpent]:
        """The counts since the last call. It reads source files, which may block, so it is called in a thread."""
        counts, self._counts = self._counts, Counter()
        return [
            TimeSpent(rank, kind, frame and self._with_source(frame), samples)
            for (rank, kind, frame), samples in list(counts.items())
        ]

    def _read_source(self, frame: Frame) -> Frame:
        return self._redactor.prepare(RankView(rank=0, host="", stack=[frame]), with_source=True).stack[0]


@functools.lru_cache(maxsize=MAX_PLACES)
def _place(stack: Stack) -> tuple[Kind, Frame | None]:
    kinds = (kind for part, kind in _KINDS.items() if any(part in file for file, _ in stack))
    return next(kinds, "compute"), user_frame([Frame(file, line) for file, line in stack])
