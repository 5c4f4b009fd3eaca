"""What the hooks write down at an ordinary step, for the checks to catch up with at their next sample.

A step's own work empties the CPU's caches, so each object that a hook touches costs about a microsecond. That is why
this is one small object, which knows nothing of the checks.
"""

from __future__ import annotations

from typing import Any, Callable

from .wrappers import Ddp


def nobody() -> None:
    return None


class Tally:
    __slots__ = (
        "counted",
        "ddp",
        "forwards",
        "iterator",
        "last",
        "learnt",
        "losses",
        "losses_used",
        "optimizer",
        "steps",
        "synced_forwards",
        "until",
    )

    def __init__(self) -> None:
        self.steps = 0  # Of the process. Optimizers that take turns count as one.
        self.losses: list[Any] = []  # Since the last step, or else those that led to it.
        self.losses_used = False
        self.optimizer: Callable[[], Any] = nobody  # Gives a lone optimizer, between two of its samples.
        self.until = 0  # The last of the steps that need only be counted.
        self.counted: list[list[Any]] = []  # The losses of each such step since the checks last caught up.
        self.ddp: Ddp | None = None  # The wrapper that must have reduced each of them.
        self.forwards = self.synced_forwards = 0  # Its counts at the latest.
        self.iterator: Callable[[], Any] = nobody  # Gives a pass over a loader that has nothing more to teach.
        self.learnt = self.last = 0  # Its batches between these two numbers are passed over.

    def count_step(self) -> bool:
        """Counts a step of the lone optimizer, unless the checks must hear of it."""
        if self.steps >= self.until:
            return False
        ddp = self.ddp
        if ddp is not None:
            if not ddp.synced or ddp.forwards == self.forwards:
                return False
            self.forwards, self.synced_forwards = ddp.forwards, ddp.synced_forwards
        self.steps += 1
        self.losses_used = True
        self.counted.append(self.losses)
        return True
