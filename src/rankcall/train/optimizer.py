"""The optimizer and the scheduler that `prepare` returns. Both stand still while gradients accumulate."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch

from rankcall.train.accumulation import GradientState
from rankcall.train.forwarding import Forwarded
from rankcall.train.state import PartialState


class AcceleratedOptimizer(torch.optim.Optimizer):
    """Wraps `optimizer`, and is an Optimizer itself so that schedulers accept it. Hooks go to the wrapped one."""

    state: Any = Forwarded[Any]("optimizer")
    param_groups: Any = Forwarded[Any]("optimizer")
    defaults: Any = Forwarded[Any]("optimizer")

    def __init__(self, optimizer: Any, scaler: Any = None) -> None:
        self.optimizer = optimizer
        self.steps_taken = 0
        self.scaler = scaler
        self.gradient_state = GradientState()
        self._skipped = False

    @property
    def step_was_skipped(self) -> bool:
        """Whether the last step was left out because fp16 gradients overflowed."""
        return self._skipped

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.gradient_state.sync_gradients:
            return None
        self.steps_taken += 1
        if self.scaler is None:
            return self.optimizer.step() if closure is None else self.optimizer.step(closure)
        return self._step_unless_overflowed(*([closure] if closure else []))

    def _step_unless_overflowed(self, *closure: Callable[[], Any]) -> Any:
        """The scaler does not say whether it stepped, and comparing its scales would wait for the device.

        A step hook cannot tell either: it never fires in wrappers that skip `Optimizer.__init__`, such as Lookahead.
        """
        own_step = self.optimizer.step

        @wraps(own_step)
        def noted_step(*args: Any, **kwargs: Any) -> Any:
            self._skipped = False
            return own_step(*args, **kwargs)

        self._skipped, self.optimizer.step = True, noted_step
        try:
            result = self.scaler.step(self.optimizer, *closure)
        finally:
            self.optimizer.step = own_step
        self.scaler.update()
        return result

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.optimizer.zero_grad(**({} if set_to_none is None else {"set_to_none": set_to_none}))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> Any:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def train(self) -> None:
        """For schedule-free optimizers, which keep two sets of weights."""
        self._switch("train")

    def eval(self) -> None:
        self._switch("eval")

    def _switch(self, mode: str) -> None:
        innermost = getattr(self.optimizer, "optimizer", self.optimizer)  # DeepSpeed adds a wrapper of its own.
        switch = getattr(self.optimizer, mode, None) or getattr(innermost, mode, None)
        if switch:
            switch()

    def __getattr__(self, name: str) -> Any:
        if name == "optimizer":  # Not there yet while unpickling.
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler built on this object puts a `step` that cannot be pickled in its dictionary.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class AcceleratedScheduler:
    """One `step` advances `scheduler` once for each batch that the ranks took together."""

    def __init__(
        self,
        scheduler: Any,
        optimizers: Sequence[AcceleratedOptimizer],
        step_with_optimizer: bool = True,
        split_batches: bool = False,
    ) -> None:
        self.scheduler = scheduler
        self.optimizers = optimizers
        self.step_with_optimizer = step_with_optimizer
        self.advances = 1 if split_batches else PartialState().data_parallel_size
        self.gradient_state = GradientState()

    def step(self, *args: Any, **kwargs: Any) -> None:
        if not self.step_with_optimizer:
            self.scheduler.step(*args, **kwargs)
            return
        if not self.gradient_state.sync_gradients:
            return
        for optimizer in self.optimizers:
            if optimizer.step_was_skipped:
                return
        # OneCycleLR raises past its last step, which a padded last round of batches can reach.
        limit = getattr(self.scheduler, "total_steps", None)
        for _ in range(self.advances):
            if limit is None or getattr(self.scheduler, "_step_count", 0) <= limit:
                self.scheduler.step(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "scheduler":  # Not there yet while unpickling.
            raise AttributeError(name)
        return getattr(self.scheduler, name)
