"""Ranks that left without an error while others still needed them."""

from collections.abc import Sequence
from typing import NamedTuple

from rankcall.diagnose.hang import call_names
from rankcall.diagnose.hang.wait_graph import FORMING, Wait, Waits, has_left
from rankcall.diagnose.locations import locations
from rankcall.diagnose.remedies import Remedy
from rankcall.diagnose.secondary_failures import status_may_yet_come
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Location
from rankcall.model.ranks import RankView


class Departure(NamedTuple):
    leavers: Sequence[RankView]
    waiters: Sequence[tuple[RankView, Wait | None]]
    proven: bool


def needed(waits: Waits, destroyed_counts: bool = False) -> Departure | None:
    """The ranks that have gone without making their side of a call that another is in.

    A group that was destroyed can still be used through a model that holds it, so that counts only after a failure.
    """
    gone = {rank for rank, view in waits.views.items() if has_left(view)}
    if not (gone or destroyed_counts or any(side.closing for view in waits.views.values() for side in view.groups)):
        return None
    leavers: set[int] = set()
    waiters = []
    known: dict[int, list[int]] = {}  # By the id of a list of missing ranks, which thousands of waits may share.
    kept = []
    for rank, its_waits in waits.of.items():
        for wait in sorted(its_waits, key=lambda wait: wait.call.background):
            behind = wait.group.missing(rank, wait.call).behind
            if id(behind) not in known:
                kept.append(behind)
                known[id(behind)] = [other for other in behind if _is_gone(waits, other, wait, gone, destroyed_counts)]
                leavers.update(known[id(behind)])
            if known[id(behind)]:
                waiters.append((waits.views[rank], wait))
                break
    if not leavers:
        return None
    stuck = any(_depends(view, wait) for view, wait in waiters)
    return Departure([waits.views[rank] for rank in sorted(leavers)], waiters, stuck)


def _is_gone(waits: Waits, rank: int, wait: Wait, gone: set[int], destroyed_counts: bool) -> bool:
    view, side = waits.views[rank], wait.group.sides.get(rank)
    if wait.call is FORMING:  # Until its launcher says that it has ended, a wrapper may start another script.
        return rank in gone and view.ending is not None
    if side is not None and side.closing:
        return True
    return rank in gone or (destroyed_counts and side is not None and side.closed and rank not in waits.of)


def _depends(view: RankView, wait: Wait) -> bool:
    """Whether a rank is known to be unable to go on without the side of this call that seems to be missing."""
    if view.raised or view.ending:
        return True
    if wait.group.backend.cpu_runs_ahead:
        # A send can finish before its recv has begun, and NCCL's entries do not show which of them pair.
        return wait.group.backend.gives_proofs and (bool(wait.call.number) or wait.call is FORMING)
    return any(thread.inside for thread in view.threads)  # Else the call is asynchronous, and may never be waited for.


def finding(departure: Departure) -> Finding:
    leavers, waiters = departure.leavers, departure.waiters
    numbers = [view.rank for view in leavers]
    view, wait = waiters[0]
    name = call_names.name(view, wait.call if wait else None)
    exited = all(map(has_left, leavers))
    them = "it" if len(leavers) == 1 else "them"
    evidence = [f"The call that {words.ranks(numbers)} never made is {call_names.which(wait)}."] if wait else []
    settled = not exited or not any(map(status_may_yet_come, leavers))
    if exited:
        known = "is not known" if any(leaver.status_unseen for leaver in leavers) else "is 0"
        status = f"its exit status {known}" if settled else "its process has not yet exited"
        evidence.append(f"The script ended there without an exception, and {status}.")
    exits = locations((leaver, leaver.stack) for leaver in leavers if not leaver.status_unseen)[:4]
    lasts = [] if exits or not wait else _last_calls(leavers, wait)
    if len(leavers) > len(waiters):
        fix = f"Call {name} on every rank or on none: most finished without it, so move it out of an `if` on the rank."
    else:
        fix = Remedy.EQUAL_STEPS.value
    return Finding(
        code=Code.RANK_LEFT_EARLY,
        certainty=Certainty.PROVEN if departure.proven and settled else Certainty.LIKELY,
        summary=f"{words.ranks(numbers)} {'exited' if exited else 'called destroy_process_group'} while "
        f"{words.ranks(view.rank for view, _ in waiters)} still needed {them} in {name}",
        nodes=call_names.hosts(leavers),
        ranks=numbers,
        locations=[*exits, *lasts, *call_names.places((view, wait.call if wait else None) for view, wait in waiters)],
        evidence=[*evidence, *call_names.remarks(leavers)],
        fix=fix,
    )


def _last_calls(leavers: Sequence[RankView], wait: Wait) -> list[Location]:
    sides = ((view, wait.group.sides.get(view.rank)) for view in leavers)
    return locations(((view, side.calls[-1].stack) for view, side in sides if side and side.calls), "last call")[:4]
