"""Names a call of torch.distributed as its user knows it."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from rankcall.diagnose.hang.wait_graph import FORMING, Wait
from rankcall.diagnose.locations import locations, user_frame
from rankcall.model import words
from rankcall.model.calls import Call, Frame
from rankcall.model.finding import Location
from rankcall.model.ranks import RankView

C10D = "torch/distributed/distributed_c10d.py"
DDP = "torch/nn/parallel/distributed.py"
# These can finish on one rank before all others have come, and the recorder does not say which rank is the root.
ROOTED = ("broadcast", "reduce", "gather", "scatter")

_DECORATOR = re.compile(r"^[_<]|wrap|^inner|^decorate|^new_f|^execute_on")
_VARIANT = re.compile(r"^_|_(?:coalesced|base|into_tensor|tensor|oop|single)")
_SPELLINGS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "all_to_allv": "all_to_all",
    "all_reduce_barrier": "barrier",
    "sparse_all_reduce": "all_reduce",
}


@lru_cache(maxsize=256)
def plain(op: str) -> str:
    """The collective behind one of the recorder's names: `_all_gather_base` and `all_gather` pair with each other."""
    bare = _VARIANT.sub("", op).lower()
    return _SPELLINGS.get(bare, bare)


def stack_of(view: RankView, call: Call | None = None) -> Sequence[Frame]:
    """Where a call was issued or, failing that, where its rank waits."""
    # On a GPU the autograd thread issues DDP's all-reduces, and has no line of the user's.
    if call is not None and call.stack and user_frame(call.stack):
        return call.stack
    inside = next((thread.stack for thread in view.threads if thread.inside), ())
    return inside if inside and not view.raised else view.stack


def method(view: RankView, call: Call | None = None) -> str:
    """The library's function that the user's line called, such as `save_state`, unless it is torch.distributed's."""
    is_current = call is None or not call.done or view.raised
    return (view.label if is_current else "") or entered(stack_of(view, call))


def entered(stack: Sequence[Frame]) -> str:
    return _entered(tuple(stack))


@lru_cache(maxsize=256)  # Thousands of ranks share a few stacks.
def _entered(stack: tuple[Frame, ...]) -> str:
    own = user_frame(stack)
    for frame in reversed(stack[: stack.index(own) if own else 0]):
        if frame.file.endswith(C10D):
            break
        if frame.file.endswith(DDP) and frame.function == "__init__":
            return "DistributedDataParallel"
        if not is_wrapper(frame) and "/lib/python" not in _within(frame.file):
            return frame.function
    return ""


def is_wrapper(frame: Frame) -> bool:
    """Whether a function's name would tell the user nothing, as a decorator's or a private one."""
    return not frame.function or _DECORATOR.search(frame.function) is not None


def _within(file: str) -> str:
    return file.rpartition("-packages/")[2]


def function(view: RankView, call: Call | None = None) -> str:
    """The function of torch.distributed: `all_gather_object`, where the recorder says `all_gather`."""
    stack = call.stack if call is not None and (call.stack or call.done) else stack_of(view, call)
    public = [frame.function for frame in stack if frame.file.endswith(C10D) and not frame.function.startswith("_")]
    if public and (call is None or call is FORMING or "object" in public[-1]):
        return public[-1]
    return plain(call.op) if call else next((thread.inside for thread in view.threads if thread.inside), "")


def name(view: RankView, call: Call | None = None) -> str:
    """`barrier`, or "`save_state` (all_gather)"."""
    outer, inner = method(view, call), function(view, call)
    if outer and inner and outer != inner:
        return f"`{outer}` ({inner})"
    return f"`{outer}`" if outer else inner or "torch.distributed"


def places(calls: Iterable[tuple[RankView, Call | None]]) -> list[Location]:
    """The user's line behind each call, with equal lines folded."""
    known: dict[tuple[Frame, ...], bool] = {}
    stacks = []
    for view, call in calls:
        stack = tuple(call.stack) if call else ()
        if stack not in known:
            known[stack] = user_frame(stack) is not None
        stacks.append((view, stack if known[stack] else stack_of(view)))
    return locations(stacks)[: words.MAX_ITEMS]


def which(wait: Wait) -> str:
    """`collective #12 of the default group`."""
    group, call = wait
    if call is FORMING:
        return f"the making of {group.title}"
    if call.number:
        return f"collective #{call.number:,} of {group.title}"
    peer = "any rank" if call.peer is None else f"rank {call.peer}"
    tag = f" with tag {call.tag}" if call.tag else ""
    return f"a {call.op} {'to' if call.op == 'send' else 'from'} {peer}{tag} in {group.title}"


def hosts(views: Iterable[RankView]) -> list[str]:
    return list(dict.fromkeys(view.host for view in views if view.host))


def verb(ranks: Sequence[int], one: str, several: str) -> str:
    """`rank 0 waits` or `ranks 0-2 wait`."""
    return f"{words.ranks(ranks)} {one if len(ranks) == 1 else several}"


def remarks(views: Sequence[RankView]) -> list[str]:
    """What else is known of some ranks, each sentence once."""
    said: dict[str, list[int]] = {}
    for view in views:
        handling = [f"It is handling {str(view.handling).splitlines()[0][:200]}"] if view.handling else []
        for note in [*(() if view.raised else handling), *view.notes]:
            said.setdefault(note.rstrip("."), []).append(view.rank)
    return [f"{words.ranks(ranks).capitalize()}: {re.sub('^It', 'it', note)}." for note, ranks in said.items()][:4]
