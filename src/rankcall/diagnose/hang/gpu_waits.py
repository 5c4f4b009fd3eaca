"""Waits on a GPU, where a call only queues work and the CPU stands at some later line."""

import re
from collections.abc import Sequence

from rankcall.diagnose.hang import call_names
from rankcall.diagnose.hang.wait_graph import Wait, Waits
from rankcall.model.calls import MAX_UNFINISHED, Call, Frame
from rankcall.model.ranks import RankView

_SYNCHRONISES = re.compile(r"\.(?:item|tolist|cpu|synchronize)\(\)")
_CUDA = ("torch/cuda/__init__.py", "torch/cuda/streams.py", "torch/accelerator/__init__.py")
# These cannot finish on one rank before the others have come. A send or a broadcast may, into a buffer.
_NEED_THE_OTHERS = ("all_reduce", "all_gather", "reduce_scatter", "barrier", "recv")


def waits_for_gpu(stack: Sequence[Frame]) -> bool:
    """Whether a thread stands where the CPU waits until the GPU has caught up. It spins there, and does no work."""
    if not stack:
        return False
    in_torch = stack[0].function == "synchronize" and stack[0].file.endswith(_CUDA)
    return in_torch or _SYNCHRONISES.search(stack[0].text) is not None


def is_pinned(view: RankView, waits: Sequence[Wait]) -> bool:
    """Whether a rank can issue nothing that its GPU would run before one of these calls has finished."""
    if len(view.threads) != 1 or len(waits) >= MAX_UNFINISHED:
        return False
    for group, call in waits:
        if call_names.plain(call.op) not in _NEED_THE_OTHERS or call.background:
            return False
        # Without both counts, a send that has finished may be the very one that this recv is about to take.
        if not call.number and not all(side.traffic_known for side in group.sides.values()):
            return False
    stack = view.threads[0].stack
    in_a_call = bool(stack) and stack[0].file.endswith(call_names.C10D) and not stack[0].function.startswith("_")
    return in_a_call or (waits_for_gpu(stack) and all(_is_synchronous(wait.call) for wait in waits))


def _is_synchronous(call: Call) -> bool:
    """Whether the rank's stream waits for the call. No entry says so, so the line that made it must leave no doubt."""
    inside = [frame.function for frame in call.stack if frame.file.endswith(call_names.C10D)]
    if not call.number:
        return inside[-1:] == ["recv"]
    outer = (frame for frame in call.stack if not frame.file.endswith((call_names.C10D, "c10d_logger.py")))
    text = next(outer, Frame("", 0)).text if inside else ""
    return text.count("(") == text.count(")") > 0 and not re.search(r"async_op|True|[(,] *\*", text)


def behind(waits: Waits) -> list[RankView]:
    """The ranks that have issued a collective which their GPUs have not got to, while the others' have.

    One sign is that the others have begun it. Another is that they have finished calls well after it; a root may be
    ahead by one.
    """
    found: set[int] = set()
    for group in waits.groups.values():
        unfinished = {
            rank: next((call for call in side.calls if call.number and not call.done), None)
            for rank, side in group.sides.items()
            if group.backend.on_gpus
        }
        oldest = {rank: call for rank, call in unfinished.items() if call}
        ahead = max((call.number for call in oldest.values()), default=0)
        begun = {call.number for call in oldest.values() if call.started}
        late = (rank for rank, call in oldest.items() if call.number in begun and not call.started)
        found.update(late, (rank for rank, call in oldest.items() if call.number < ahead - 1))
    return [waits.views[rank] for rank in sorted(found)]
