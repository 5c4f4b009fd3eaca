"""One optimizer's steps, and which of them are sampled."""

from __future__ import annotations

import time
import weakref
from typing import Any, Callable

from .outbox import stack_of

DENSE_STEPS = 64  # Each of these is sampled: most such bugs show at once, and local SGD shows that its replicas meet.
PERIOD = 29  # Of later samples. Two fit into 64 steps, and a prime does not keep time with a script's own periods.


def next_sample(step: int) -> int:
    """The first sampled step after this one. Ranks do not confer, so it follows from the count alone."""
    return step + 1 if step < DENSE_STEPS else (step // PERIOD + 1) * PERIOD


class Run:
    """It holds neither the optimizer nor its parameters, so the script can free them."""

    def __init__(self, optimizer: Any, engine: Any) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.engine: Callable[[], Any] = weakref.ref(engine) if engine is not None else lambda: None  # DeepSpeed's.
        self.engine_step = -1
        self.began_ns = time.time_ns()
        self.stack = stack_of()
        self.step = 0  # The step under way, or else the latest. The first is 1.
        self.next = 1
        self.sampled = False
        self.turns = 0  # Steps that came right after another optimizer's.
        self.split_batches = 0  # Batches that it has trained on from a sampler that splits the data between all ranks.

    def advance(self) -> bool:
        """Counts a step, unless it is the same one again: DeepSpeed calls `step` once for each group of parameters."""
        engine = self.engine()
        if engine is not None:
            if engine.global_steps == self.engine_step:
                return False
            self.engine_step = engine.global_steps
        self.step += 1
        self.sampled = self.step == self.next
        if self.sampled:
            self.next = next_sample(self.step)
        return True

    @property
    def reads_weights(self) -> bool:
        """Whether this sample looks for NaN in the weights. After the dense steps, every second one does."""
        return self.step <= DENSE_STEPS or self.step // PERIOD % 2 == 0

    @property
    def reads_gradients(self) -> bool:
        """Whether this sample takes the gradients' fingerprint."""
        return self.step <= DENSE_STEPS or not self.reads_weights

    def parameters(self) -> list[Any]:
        """Those that are being trained."""
        return [
            parameter
            for group in getattr(self.optimizer(), "param_groups", ())
            for parameter in group["params"]
            if parameter.requires_grad and type(parameter).__name__ != "UninitializedParameter"
        ]
