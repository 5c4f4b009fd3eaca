"""Errors that show ranks out of step without the Flight Recorder, and a loader that gave up on its workers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import structs

from rankcall.diagnose import remedies
from rankcall.diagnose.candidates import (
    ALTERED,
    ONE_RANK_CALL,
    OTHER_PATH,
    P2P,
    PREPARING,
    SAME_GPU,
    UNEVEN_STEPS,
    Candidate,
)
from rankcall.diagnose.crash import wording
from rankcall.diagnose.guesses import likely, proven
from rankcall.diagnose.locations import locations
from rankcall.diagnose.remedies import Remedy
from rankcall.diagnose.secondary_failures import is_bystander, is_timeout, said
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK, JobSnapshot, RankView

Sides = Sequence[tuple[str, Sequence[int]]]  # Each call with the ranks that made it, the largest side first.

VARIABLES_DIFFER = Candidate(
    Code.ENV_MISMATCH, "an NCCL_ variable differs between the nodes", "Set each alike on every node."
)
_SAME_CALLS = "Have every rank make the same collective calls in the same order, with tensors of one shape."
# TORCH_DISTRIBUTED_DEBUG=DETAIL (ProcessGroupWrapper.cpp), and the checks of ZeRO-3 (runtime/zero/utils.py).
_COMPARED = re.compile(
    r"Detected mismatch between collectives on ranks|disagreement between rank0 and rank"
    r"|Detected a disagreement on list"
)
_FINGERPRINT = re.compile(
    r"Rank (\d{1,6}) is running (?:inconsistent )?collective: CollectiveFingerPrint\((.{0,600}?)(?=, but Rank|$)", re.M
)
_TRUNCATED = re.compile(r"message truncated : receiving|collective mismatch error")  # NCCL's socket and IB transports.
_IMPOSSIBLE_COUNT = re.compile(r"DDP expects same model.{0,100}? (?:-\d+|0|\d{7,}) params.{0,100}")
_C10D = "torch/distributed/distributed_c10d.py"
_BACKWARD = "backward"


def reported(failed: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    """A mismatch that a debug mode or NCCL itself has noticed. The rank that raises it need not be the odd one."""
    for view in failed:  # A rank that crashed before may have taken the others out of step as it left.
        if _COMPARED.search(said(view)) or _TRUNCATED.search(said(view)):
            break
        if not is_bystander(view):
            return None
    if views := [view for view in failed if _COMPARED.search(said(view))]:
        prints = (pair for view in views for pair in _FINGERPRINT.findall(said(view)))
        calls = {
            int(rank): " ".join(re.findall(r"(?:OpType|TensorShape)=(\w+|\[[^\]]*\])", own)) for rank, own in prints
        }
        sides = _sides(calls)
        found = proven(
            Code.COLLECTIVE_MISMATCH,
            "the ranks called different collectives, or passed tensors of different shapes",
            *(f"{words.ranks(ranks).capitalize()}: {call}" for call, ranks in sides[: words.MAX_ITEMS]),
            *wording.quoted(views[0]),
            fix=_SAME_CALLS,
        )
        return _between(found, sides, views, snapshot, unheard=snapshot.world - len(calls))
    if views := [view for view in failed if _TRUNCATED.search(said(view))]:
        return _between(sizes_clash(*wording.quoted(views[0])), [], views, snapshot)
    return None


def sizes_clash(*evidence: object) -> Finding:
    causes = [
        Candidate(Code.COLLECTIVE_MISMATCH, "the ranks' tensors or calls differ", _SAME_CALLS),
        VARIABLES_DIFFER,
    ]
    summary = "a rank received more data than it expected"
    return likely(Code.COLLECTIVE_MISMATCH, summary, *evidence, causes=causes, fix="")


def impossible_count(failed: Sequence[RankView]) -> Finding | None:
    """DDP gathers each rank's number of parameter tensors. No model has millions, and DDP accepts none that has 0."""
    if not (found := next(filter(None, (_IMPOSSIBLE_COUNT.search(said(view)) for view in failed)), None)):
        return None
    # A gather that was aborted at its timeout leaves its zeros in place.
    causes = [P2P, PREPARING, SAME_GPU] if " 0 params" in found[0] else [ONE_RANK_CALL, ALTERED, SAME_GPU]
    summary = "DDP received a number of parameters that no model has, so the exchange of the numbers had failed"
    return likely(Code.CAUSE_UNKNOWN, summary, found[0], causes=causes, fix="")


def loader_timed_out(views: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    if "DataLoader timed out after" not in said(views[0]):
        return None
    found = proven(
        Code.RANK_STUCK,
        f"{wording.who(views)} got no batch from the loader's workers in time",
        *wording.quoted(views[0]),
        fix=Remedy.NO_WORKERS.value,
    )
    return wording.blaming(found, views, snapshot)


def stood_apart(snapshot: JobSnapshot) -> Finding | None:
    """Ranks gave up in different calls. Their tracebacks show that, where nothing has recorded the calls' numbers."""
    views = [view for view in snapshot.ranks if view.rank != UNKNOWN_RANK and is_bystander(view)]
    traced = {view.rank: call for view in views if not _unfinished(view) and (call := _call_in(view))}
    recorded = {view.rank: call for view in views if (call := _unfinished(view))}
    if recorded:  # A backward pass makes any kind of call, and so do the calls that are made of others.
        kinds = {call.strip("_").removesuffix("_base") for call in recorded.values()}
        traced = {rank: call for rank, call in traced.items() if _is_none_of(call, kinds)}
    sides = _sides(recorded | traced)
    if not traced or len(sides) < 2 or not any(map(is_timeout, views)):
        return None
    found = likely(
        Code.COLLECTIVE_MISMATCH,
        " while ".join(f"{words.ranks(ranks)} waited in {call}" for call, ranks in reversed(sides[:3])),
        *wording.quoted(next(filter(is_timeout, views)))[:1],
        causes=[ONE_RANK_CALL, UNEVEN_STEPS, OTHER_PATH],
        fix="",
    )
    return _between(found, sides, views, snapshot)


def _unfinished(view: RankView) -> str:
    return next((call.op for group in view.groups for call in group.calls if not call.done), "")


def _is_none_of(call: str, kinds: set[str]) -> bool:
    if call == _BACKWARD or (call == "barrier" and "all_reduce" in kinds):
        return False
    return not any(call.strip("_").startswith(kind) for kind in kinds)


def _call_in(view: RankView) -> str:
    stack = view.raised.stack if view.raised else ()
    if any(frame.function in (_BACKWARD, "_engine_run_backward") for frame in stack[:3]):
        return _BACKWARD
    name = next((frame.function for frame in stack if frame.file.endswith(_C10D)), "")
    return (
        "" if name.endswith(("send", "recv")) else name
    )  # A sender and its receiver rightly stand in different calls.


def _sides(calls: Mapping[int, str]) -> Sides:
    sides: dict[str, list[int]] = defaultdict(list)
    for rank, call in sorted(calls.items()):
        sides[call].append(rank)
    return sorted(sides.items(), key=lambda side: -len(side[1]))


def _between(
    found: Finding, sides: Sides, shown: Sequence[RankView], snapshot: JobSnapshot, unheard: int = 0
) -> Finding:
    """Blames the ranks outside the largest side, if it is the largest whichever side the `unheard` ranks are on."""
    clear = len(sides) > 1 and len(sides[0][1]) > len(sides[1][1]) + max(unheard, 0)
    odd = sorted(rank for _, ranks in sides[1:] for rank in ranks) if clear else []
    views = {view.rank: view for view in snapshot.ranks}
    found = structs.replace(
        found,
        ranks=odd,
        nodes=list(dict.fromkeys(views[rank].host for rank in odd if rank in views and views[rank].host)),
        locations=locations((view, view.raised.stack if view.raised else view.stack) for view in shown),
    )
    seen = [[(views[rank], None) for rank in ranks if rank in views and views[rank].stack] for _, ranks in sides]
    return remedies.advised(found, remedies.for_mismatch(seen))
