"""The schedule on which the probe's thread wakes up, and where each sample finds the main thread."""

from __future__ import annotations

import gc
import sys
import time

from . import stacks

PERIOD = 0.2  # Mean seconds between samples.
LATE = 0.01  # Twice the time for which Python lets a thread wait for the GIL.
MAX_MISSED = 300
_GOLDEN = 0.6180339887  # Spreads the samples, so that they cannot keep step with the job, and leaves `random` alone.
_FRESH = 200  # Objects made since a collection that has only just ended. Python collects again at 700 or more.


class TimeSampler:
    def __init__(self, main: int) -> None:
        self._main = main
        self._number = 0
        self._due = time.monotonic() + PERIOD
        self._collections = gc.get_stats()[-1]["collections"]

    def due_in(self) -> float:
        return self._due - time.monotonic()

    def take(self, wanted: bool) -> tuple[int, bool, list[tuple[str, int]]] | None:
        """How many samples have come due, whether they fell in a garbage collection, and the stack.

        Call it first thing after waking. A full collection holds the GIL, so it shows as a late wake-up that finds the
        collector's counts just reset. `gc.callbacks` would be exact, but it runs Python in the training thread, and
        drops the exception of a signal handler that fires there, such as KeyboardInterrupt.
        """
        (young, *older), now = gc.get_count(), time.monotonic()
        if now < self._due:
            return None
        collected = False
        if not any(older):  # Else the latest collection was not a full one.
            earlier, self._collections = self._collections, gc.get_stats()[-1]["collections"]
            collected = now - self._due >= LATE and self._collections > earlier and young < _FRESH
        first, self._due = self._number, max(self._due, now - MAX_MISSED * PERIOD)
        while self._due <= now:  # A delay must not shift the schedule, or what caused it would be sampled too often.
            self._number += 1
            self._due += PERIOD * (0.5 + self._number * _GOLDEN % 1)
        if not wanted:
            return None
        return self._number - first, collected, stacks.lines(sys._current_frames().get(self._main))
