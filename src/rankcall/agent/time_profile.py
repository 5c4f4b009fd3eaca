"""Counts at which of the user's lines the probes' samples find each rank."""

import functools
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from rankcall.model.calls import Frame
from rankcall.model.ranks import RankView
from rankcall.model.stacks import is_own, user_frame
from rankcall.model.status import TimeKind, TimeSpent

Stack = tuple[tuple[str, int], ...]  # Files and lines, the innermost first.

MAX_PLACES = 4096
_KINDS: dict[str, TimeKind] = {
    "/torch/serialization.py": "saving",
    "/torch/distributed/checkpoint/": "saving",
    "/safetensors/": "saving",
    "/torch/utils/data/": "data",
}
_INPUT = re.compile(r"/python[\d.t]+/(?:threading|selectors|socket|ssl|multiprocessing/\w+)\.py$|-packages/zmq/")


class Seen(NamedTuple):
    """Samples that found a rank's main thread in one place."""

    waiting: bool
    samples: int
    collecting: bool  # Python's garbage collector was running.
    stack: Stack


class Redactor(Protocol):
    def prepare(self, view: RankView, with_source: bool) -> RankView: ...


class TimeProfile:
    def __init__(self, redactor: Redactor) -> None:
        self._counts: Counter[tuple[int, TimeKind, Frame | None, int]] = Counter()
        self._redactor = redactor
        self._sources: dict[Frame, Frame] = {}

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, rank: int, seen: Iterable[Seen]) -> None:
        for each in seen if len(self._counts) < MAX_PLACES else ():
            kind, frame, route = _place(each.stack)
            kind = "gc" if each.collecting else "waiting" if each.waiting else kind
            self._counts[rank, kind, frame, route] += each.samples

    def has_new_lines(self) -> bool:
        """Whether `take` would read source files. That may block, so it is then called in a thread."""
        return any(frame and frame not in self._sources for _, _, frame, _ in self._counts)

    def take(self) -> list[TimeSpent]:
        """The counts since the last call."""
        counts, self._counts = self._counts, Counter()
        return [
            TimeSpent(rank, kind, frame and self._with_source(frame), samples, route)
            for (rank, kind, frame, route), samples in list(counts.items())
        ]

    def _with_source(self, frame: Frame) -> Frame:
        if frame not in self._sources:
            view = self._redactor.prepare(RankView(rank=0, host="", stack=[frame]), with_source=True)
            if len(self._sources) >= MAX_PLACES:
                return view.stack[0]
            self._sources[frame] = view.stack[0]
        return self._sources[frame]


@functools.lru_cache(maxsize=MAX_PLACES)
def _place(stack: Stack) -> tuple[TimeKind, Frame | None, int]:
    kinds = (kind for part, kind in _KINDS.items() if any(part in file for file, _ in stack))
    otherwise: TimeKind = "input" if stack and _INPUT.search(stack[0][0]) else "compute"
    route = zlib.crc32(repr([line for file, line in stack if is_own(file)]).encode())
    return next(kinds, otherwise), user_frame([Frame(file, line) for file, line in stack]), route
