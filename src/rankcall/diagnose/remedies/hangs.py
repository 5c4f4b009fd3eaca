"""Chooses a remedy for ranks that fell out of step or stalled, from their stacks and calls."""

import math
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from rankcall.diagnose.remedies.table import Advice, Remedy
from rankcall.model import words
from rankcall.model.calls import Call, Frame
from rankcall.model.ranks import Helper, RankView
from rankcall.model.stacks import passes_through, user_frame

# Each is matched against "file:function".
_SHARDING = re.compile(r"torch/distributed/(?:_composable/)?fsdp/|deepspeed/runtime/zero/(?:partition|parameter_off)")
_GENERATING = re.compile(r"transformers/generation/utils\.py:")
_BACKWARD = re.compile(r"torch/autograd/\w+\.py:\w*backward")
_FORWARD = re.compile(r"torch/nn/modules/module\.py:\w*_call_impl")
_DDP_FORWARD = re.compile(r"torch/nn/parallel/distributed\.py:(?:_pre_)?forward")
_FETCHING = re.compile(r"torch/utils/data/_utils/fetch\.py:")
_AWAITS_A_CHILD = re.compile(r"torch/utils/data/dataloader\.py:|/multiprocessing/")
_SAVES = re.compile(r"save(?:_\w+)?|async_save|(?:get_|full_)?(?:\w+_)?state_dict")
_TAKES_A_LOCK = re.compile(r"(?i)^with\b.*(?:\b|_)(?:r?lock|mutex)|\.acquire\(")


class _Side:
    """Ranks that made the same call. The first of them stands for all."""

    def __init__(self, calls: Sequence[tuple[RankView, Call | None]]) -> None:
        self.views = [view for view, _ in calls]
        self.view, self.call = calls[0]

    @cached_property
    def stack(self) -> Sequence[Frame]:
        # On a GPU, a call made by the autograd thread has no stack.
        return self.call.stack if self.call and user_frame(self.call.stack) else self.view.stack

    @cached_property
    def ranks(self) -> list[int]:
        return [view.rank for view in self.views]

    def is_in(self, functions: re.Pattern[str]) -> bool:
        return passes_through(self.stack, functions)

    @cached_property
    def is_in_a_step(self) -> bool:
        return any(map(self.is_in, (_BACKWARD, _FORWARD, _DDP_FORWARD)))

    @cached_property
    def has_been_here(self) -> bool:
        """Whether an earlier call that the rank still has on record came from the same lines."""
        earlier = (call for group in self.view.groups for call in group.calls if call.done and call is not self.call)
        return any(tuple(call.stack) == tuple(self.stack) for call in earlier)

    @cached_property
    def is_saving(self) -> bool:
        """Whether the user's own line called a library's function that saves, and did so through no training loop."""
        own = user_frame(self.stack)
        entered = self.stack[: self.stack.index(own) if own else 0][-3:]  # Decorators may stand in front of it.
        return any(_SAVES.fullmatch(name) for name in [self.view.label, *(frame.function for frame in entered)])


def for_mismatch(sides: Sequence[Sequence[tuple[RankView, Call | None]]]) -> Advice | None:
    """Each side holds the ranks that made one and the same call, each with that call where it is known."""
    known = [_Side(side) for side in sides if side]
    if len(known) < 2:
        return None
    if advice := unused_parameters(view for side in known for view in side.views):
        return advice
    signs = (_generation, _save, _skipped_module, _wrapper, _dtype, _steps)
    return next(filter(None, (sign(known) for sign in signs)), None)


def for_stall(awaited: Sequence[RankView]) -> Advice | None:
    """`awaited` are idle ranks that the others wait for, or else all ranks."""
    for view in awaited:
        if passes_through(view.stack, _AWAITS_A_CHILD) and (advice := main_guard(view)):
            return advice
        if worker := next(filter(_waits_for_a_lock, view.helpers), None):
            seen = (
                f"Rank {view.rank}'s loader worker (pid {worker.pid}) seems to wait for a lock. If another thread held "
                "that lock when the worker was forked, nothing in the worker will ever release it."
            )
            return Advice(Remedy.NO_FORK, [seen])
    return None


def main_guard(view: RankView) -> Advice | None:
    """For a rank that waits for a child process, or has lost one."""
    seen = f"Rank {view.rank} has spawned a process, which runs the whole script again: it has no main guard."
    return Advice(Remedy.MAIN_GUARD, [seen]) if view.unguarded else None


def unused_parameters(views: Iterable[RankView]) -> Advice | None:
    if not (view := next((view for view in views if view.unused), None)):
        return None
    names = words.listing([f"`{name}`" for name in view.unused])
    seen = f"On rank {view.rank}, {names} got no gradient in the last backward pass, so DDP never finished it."
    return Advice(Remedy.UNUSED_PARAMETERS, [seen])


def _generation(sides: Sequence[_Side]) -> Advice | None:
    inside = [rank for side in sides if side.is_in(_GENERATING) for rank in side.ranks]
    if not inside or all(side.is_in(_GENERATING) and side.is_in(_SHARDING) for side in sides):
        return None
    return Advice(Remedy.GENERATION, [f"`generate` was still running on {words.ranks(inside)}."])


def _save(sides: Sequence[_Side]) -> Advice | None:
    saving = [side for side in sides if side.is_saving]
    if len(saving) != 1:
        return None
    # Another rank that saves while the rest still train has more likely run out of data.
    if saving[0].ranks != [0] and any(side.is_in_a_step for side in sides):
        return None
    return Advice(Remedy.SAVE_ON_EVERY_RANK)


def _skipped_module(sides: Sequence[_Side]) -> Advice | None:
    if not all(side.is_in(_SHARDING) and side.is_in_a_step for side in sides):
        return None
    sharded = next((side.view.sharded for side in sides if side.view.sharded), ())
    modules = [f"{name} on {words.ranks(side.ranks)}" for side in sides if (name := _gathered(side.call, sharded))]
    which = f": {words.listing(modules)}" if modules else ""
    return Advice(Remedy.SKIPPED_MODULE, [f"The ranks are at different parts of a sharded model{which}."])


def _gathered(call: Call | None, sharded: Sequence[tuple[str, int]]) -> str:
    """The module whose weights a call gathers, going by their number. FSDP pads them a little."""
    gathered = sum(map(math.prod, call.outputs)) if call and "gather" in call.op else 0
    size = max((size for _, size in sharded if 0.8 * gathered <= size <= gathered), default=0)
    names = [f"`{name}`" if name else "the model's own weights" for name, its in sharded if size and its == size]
    return f"{names[-1]} or another of its size" if len(names) > 1 else "".join(names)


def _wrapper(sides: Sequence[_Side]) -> Advice | None:
    inside = [side for side in sides if side.is_in(_DDP_FORWARD)]
    if len(inside) != 1 or inside[0].ranks != [0] or any(side.is_in(_BACKWARD) for side in sides):
        return None
    if inside[0].has_been_here:
        return None  # All ranks have been through that line, so it is the training loop's.
    return Advice(Remedy.EVALUATE_UNWRAPPED, ["Rank 0 alone is in DDP's forward pass."])


def _dtype(sides: Sequence[_Side]) -> Advice | None:
    calls = [side.call for side in sides if side.call]
    alike = len({(call.op, call.inputs) for call in calls}) == 1
    one_line = len({(own.line, own.function) for side in sides if (own := user_frame(side.stack))}) <= 1
    differ = len({call.dtype for call in calls}) == len(sides)
    return Advice(Remedy.ONE_DTYPE) if alike and one_line and differ else None


def _steps(sides: Sequence[_Side]) -> Advice | None:
    training = [side for side in sides if side.is_in_a_step]
    others = [rank for side in sides if not side.is_in_a_step for rank in side.ranks]
    # A call that only rank 0 makes is more often under an `if` on the rank than after the end of its data.
    if len(training) != 1 or others == [0]:
        return None
    if any(side.has_been_here for side in sides if not side.is_in_a_step):
        return None  # That call is part of every step, so its ranks have not left the loop.
    seen = f"A training step was under way on {words.ranks(training[0].ranks)}, but not on {words.ranks(others)}."
    return Advice(Remedy.EQUAL_STEPS, [seen])


def _waits_for_a_lock(helper: Helper) -> bool:
    """An idle worker also takes a lock as it waits for work, but that is in the standard library."""
    if helper.activity != "idle" or not passes_through(helper.stack, _FETCHING):
        return False
    return bool(_TAKES_A_LOCK.search(helper.stack[0].text))
