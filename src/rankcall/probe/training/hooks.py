"""Where the training checks hear from torch: optimizers, backward passes, loaders, DDP and the loss scaler."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from typing import Any, Callable

from .. import state
from .checks import CODES, Checks
from .loaders import FIRST_BATCHES
from .tally import MAX_ENTRIES, Tally, nobody
from .traffic import Recorded

Wrap = Callable[[Any], Any]

_tally = Tally()
_checks: Checks | None = None
# A forked child keeps its parent's checks for good: freeing their CUDA tensors and events there would abort it.
_inherited: list[Checks] = []


def install(torch: Any, replace: Callable[[Any, str, Wrap], None], hide: Callable[[Any], None], log: Recorded) -> None:
    """`replace` wraps an attribute of torch, and `hide` keeps torch.compile from taking up a code object."""
    compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    if compiling is None:  # Before torch 2.3 a hook cannot tell that it is being traced.
        return
    tally, isfinite = _tally, math.isfinite
    is_grad_enabled, dispatch_modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack

    def start() -> Checks | None:
        global _checks
        if state.process.rank is not None:
            with contextlib.suppress(Exception):
                _checks = Checks(torch, tally, log, hide)
        return _checks

    def hear(event: Callable[[Checks, Any, Any], None], subject: Any, detail: Any) -> None:
        checks = _checks or start()
        if checks is not None:
            try:
                event(checks, subject, detail)
            except Exception as error:
                checks.end(CODES, error)

    # torch.compile traces into each of these. It must find nothing there, or it would guard on our counters.

    def before_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
        if not compiling() and tally.optimizer() is not optimizer:
            hear(Checks.before_step, optimizer, sys._getframe(1))

    def after_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
        if compiling():
            return
        if tally.optimizer() is not optimizer:
            hear(Checks.after_step, optimizer, sys._getframe(1))
        elif tally.awaits_forward or not tally.left:
            hear(Checks.lone_step, None, None)
        else:
            tally.entries.append(None)
            tally.awaits_forward = tally.has_wrapper
            tally.steps += 1
            tally.left -= 1
            if not tally.left:
                tally.optimizer = nobody

    def forward(original: Any) -> Any:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if not compiling() and is_grad_enabled():
                if tally.wrapper() is arguments[0] and arguments[0].require_backward_grad_sync:
                    tally.awaits_forward = False
                else:
                    hear(Checks.forward, arguments, keywords)
            return original(*arguments, **keywords)

        return wrapper

    def backward(original: Any) -> Any:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if not compiling():
                try:
                    (output,) = arguments[0]
                    is_plain = type(output) is tally.loss_type and output.is_cpu and not output.ndim
                    # A finite number accuses nobody, so it need not be asked whether this is really the loss.
                    is_finite = is_plain and not dispatch_modes() and isfinite(loss := output.item())
                except Exception:  # There are several outputs, or this one has no real value.
                    is_finite = False
                if is_finite and len(tally.entries) < MAX_ENTRIES:
                    tally.entries.append(loss)
                else:
                    hear(Checks.backward, arguments, sys._getframe(1))
            return original(*arguments, **keywords)

        return wrapper

    def before(event: Callable[..., None]) -> Wrap:
        def wrap(original: Any) -> Any:
            def wrapper(*arguments: Any, **keywords: Any) -> Any:
                if not compiling():
                    hear(event, arguments, sys._getframe(1))
                return original(*arguments, **keywords)

            return wrapper

        return wrap

    def after(event: Callable[..., None], first: int = sys.maxsize) -> Wrap:
        """`first` limits the event to the start of each pass."""

        def wrap(original: Any) -> Any:
            def wrapper(iterator: Any) -> Any:
                if compiling():
                    return original(iterator)
                try:
                    item = original(iterator)
                except StopIteration:
                    hear(Checks.exhausted, iterator, None)
                    raise
                try:
                    number = iterator._num_yielded
                except AttributeError:
                    return item
                if number < first and not (tally.learnt < number < tally.last and tally.iterator() is iterator):
                    hear(event, iterator, item)
                return item

            return wrapper

        return wrap

    os.register_at_fork(after_in_child=_start_afresh)
    optimizers, iterator = sys.modules["torch.optim.optimizer"], torch.utils.data.dataloader._BaseDataLoaderIter
    ddp = torch.nn.parallel.DistributedDataParallel
    # These return before the long work begins, so no frame of ours stands below a model's forward or backward pass.
    replace(torch.autograd, "_make_grads", backward)
    replace(ddp, "_pre_forward", forward)
    replace(ddp, "_ddp_init_helper", before(Checks.wrapping))
    replace(torch.nn.Module, "load_state_dict", before(Checks.loading))
    replace(torch.optim.Optimizer, "load_state_dict", before(Checks.loading))
    replace(torch.optim.lr_scheduler.LRScheduler, "step", before(Checks.scheduling))
    replace(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", before(Checks.scheduling))
    replace(torch.amp.GradScaler, "update", before(Checks.scaling))
    replace(iterator, "_next_index", after(Checks.dealt, first=FIRST_BATCHES))
    replace(iterator, "__next__", after(Checks.fetched))
    hide(before_step.__code__)
    hide(after_step.__code__)
    optimizers.register_optimizer_step_pre_hook(before_step)
    optimizers.register_optimizer_step_post_hook(after_step)


def _start_afresh() -> None:
    global _checks
    if _checks is not None:
        _inherited.append(_checks)
    _checks = None
    Tally.__init__(_tally)


def steps() -> int:
    """How many training steps this process has taken. Optimizers that take turns count as one."""
    return _tally.steps


def take() -> list[dict[str, Any]]:
    """The samples that are ready. It touches neither torch nor a GPU, so any thread may call it."""
    return _checks.outbox.take() if _checks else []


def flush(failed: bool) -> list[dict[str, Any]]:
    """The last samples, as the process ends. After a failure it starts no new work on a GPU."""
    if _checks is not None:
        state.contained(_checks.finish, failed)
    return take()
