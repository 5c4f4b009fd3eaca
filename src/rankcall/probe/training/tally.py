"""What the hooks write down at an ordinary step, for the checks to catch up with at their next sample.

A step's own work empties the CPU's caches, so each object that a hook touches costs about half a microsecond, and each
call of a Python function several. That is why this is one small object, and why it has flags in place
of counters, each of which would be an object too.
"""

from __future__ import annotations

from typing import Any, Callable

MAX_ENTRIES = 256


def nobody() -> None:
    return None


class Tally:
    __slots__ = (
        "awaits_forward",
        "entries",
        "has_wrapper",
        "iterator",
        "last",
        "learnt",
        "left",
        "loss_type",
        "optimizer",
        "steps",
        "wrapper",
    )

    def __init__(self) -> None:
        self.steps = 0  # Of the process. Optimizers that take turns count as one.
        self.optimizer: Callable[[], Any] = nobody  # Gives a lone optimizer, between two of its samples.
        self.left = 0  # Its steps that need only be written down.
        self.entries: list[float | None] = []  # Losses, and None for each such step.
        self.loss_type: Any = None  # torch.Tensor, while a check wants the losses.
        self.wrapper: Callable[[], Any] = nobody  # Gives the DDP that must reduce each of those steps.
        self.has_wrapper = False
        self.awaits_forward = False  # Whether it has yet to run the forward pass that makes it reduce this one.
        self.iterator: Callable[[], Any] = nobody  # Gives a pass over a loader that has nothing more to teach.
        self.learnt = self.last = 0  # Its batches between these two numbers are passed over.

    def pause(self) -> None:
        """Has the checks hear of every forward pass, backward pass and step."""
        self.left, self.loss_type, self.wrapper = 0, None, nobody
