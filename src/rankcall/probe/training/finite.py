"""For `not-finite`: notices when weights become NaN or infinite, or when the loss scaler skips every step.

A loss that is not finite proves nothing, since the script or its scaler may drop that step. It only shows where spoilt
weights came from.
"""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any, Sequence

from .device import Device, spread
from .outbox import Outbox
from .run import Run

MAX_LOSSES = 2048  # Kept between two samples.
MIN_LAST_LOSSES = 3  # Steps in a row whose loss is not finite, at the end of a job whose weights are gone.
SCALE_PERIOD = 16  # Updates between two reads of a loss scale.
MIN_SKIPS = 32
# A healthy scale halves until the gradients fit in fp16. At this one, they would have to exceed ten million.
HOPELESS_SCALE = 2.0**-8


def _is_bad(number: float | None) -> bool:
    return number is not None and not math.isfinite(number)


class Weights:
    """Watches one optimizer's parameters, and sends one sample at most."""

    def __init__(self, run: Run, device: Device, outbox: Outbox) -> None:
        self.run, self.device, self.outbox = run, device, outbox
        self.names: Sequence[str] = ()
        self.excused: set[int] = set()  # Parameters that were never finite, such as a mask with -inf in it.
        self.losses: collections.deque[tuple[int, Any]] = collections.deque(maxlen=MAX_LOSSES)  # With steps.
        self.seen_at = 0  # The step after which the weights were last read.
        self.told = False

    def arrange(self, parameters: Sequence[Any], names: Sequence[str]) -> None:
        """Called before a step, with parameters that are new or have changed."""
        self.names = spread(names)

        def excuse(totals: list[Any]) -> None:
            self.excused = {index for index, total in enumerate(totals) if _is_bad(total)}

        self.device.read([self.device.totals(spread(parameters))], excuse)

    def sample(self, parameters: Sequence[Any]) -> None:
        if not self.told:
            self._sample(spread(parameters))

    def finish(self, scaled: bool) -> None:
        """Covers the steps since the last sample."""
        if self.told or self.seen_at == self.run.step:
            return
        parameters = spread(self.run.parameters())
        if parameters and len(parameters) == len(self.names):
            self._sample(parameters)
        elif not scaled:
            self._sample(())

    def _sample(self, parameters: Sequence[Any]) -> None:
        after, step, names = self.seen_at, self.run.step, self.names
        steps, losses = [at for at, _ in self.losses], [loss for _, loss in self.losses]
        self.seen_at = step
        self.losses.clear()

        def judge(weights: list[Any], gradients: list[Any], values: list[Any]) -> None:
            if weights and math.isfinite(sum(filter(None, weights))):
                return
            spoilt = [index for index, total in enumerate(weights) if _is_bad(total) and index not in self.excused]
            bad_steps = {at for at, value in zip(steps, values) if _is_bad(value)}
            first = step + 1
            while first - 1 in bad_steps:
                first -= 1
            last = [value for at, value in zip(steps, values) if at > step - MIN_LAST_LOSSES]
            hopeless = not weights and first <= step + 1 - MIN_LAST_LOSSES and all(map(_is_bad, last))
            if self.told or not (spoilt or hopeless):
                return
            self.told = True
            self.outbox.put(
                "spoilt",
                after=after,
                step=step,
                has_loss=bool(values),
                loss_from=first if first <= step else None,
                gradients=any(map(_is_bad, gradients)),
                first=names[spoilt[0]] if spoilt else "",
                count=len(spoilt),
                of=len(weights),
            )

        # Between two distant samples, the gradients of the later one cannot show the cause.
        gradients = self.device.totals([each.grad for each in parameters]) if step == after + 1 else []
        self.device.read([self.device.totals(parameters), gradients, losses], judge)


class Scale:
    """Watches one GradScaler. Its scale shrinks at each skipped step, so two readings show whether all were skipped."""

    def __init__(self, scaler: Any, device: Device, outbox: Outbox) -> None:
        self.scaler = weakref.ref(scaler)
        self.device, self.outbox = device, outbox
        self.updates = 0
        self.scale: float | None = None
        self.skips = 0  # In a row, at least.
        self.last: dict[str, Any] = {}
        self.told = False

    def updating(self, scaler: Any, loss: Any) -> None:
        self.updates += 1
        if self.told or self.updates % SCALE_PERIOD != 1 or scaler._scale is None or not self.device.is_free():
            return
        step, shrink = self.updates - 1, scaler.get_backoff_factor() ** SCALE_PERIOD

        def judge(numbers: list[Any]) -> None:
            scale, value = numbers
            skipped = self.scale is not None and math.isclose(scale, self.scale * shrink, rel_tol=1e-3)
            self.scale, self.skips = scale, self.skips + SCALE_PERIOD if skipped else 0
            self.last = {"step": step, "skips": self.skips, "scale": scale, "loss": _is_bad(value)}
            if self.skips >= MIN_SKIPS and scale <= HOPELESS_SCALE:
                self._tell()

        self.device.read([[scaler._scale.reshape(()), loss]], judge)

    def finish(self, steps: int) -> None:
        """A short job that has not taken one step."""
        if self.skips and not steps:
            self._tell()

    def _tell(self) -> None:
        if not self.told:
            self.told = True
            self.outbox.put("skipping", **self.last)
