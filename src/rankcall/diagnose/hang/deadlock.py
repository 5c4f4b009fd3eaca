"""Ranks that wait for each other in a cycle, across groups or across send and recv."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from rankcall.diagnose.hang import call_names, gpu_waits
from rankcall.diagnose.hang.wait_graph import FORMING, Missing, Wait, Waits
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import RankView

# A thread here waits only for calls that the recorder shows, or else computes.
_WAITS_OR_COMPUTES = ("backward", "wait", "DistributedDataParallel")


@dataclass(eq=False)
class _PendingCall:
    """A call that ranks wait in, and the ranks that it needs."""

    needs: Sequence[int]
    tolerance: int  # How many more of those may turn out free before the call might finish.
    waiters: list[int] = field(default_factory=list)


def is_pinned(view: RankView, waits: Sequence[Wait], free_threads: bool = False) -> bool:
    """Whether a rank can do nothing until one of these calls finishes. `free_threads` leaves those out of account."""
    if not view.threads or view.graphs or not all(wait.group.backend.gives_proofs for wait in waits):
        return False
    if any(group.issued is None and not group.forming and not group.closed for group in view.groups):
        return False
    if any(wait.group.backend.cpu_runs_ahead for wait in waits):
        return all(wait.group.backend.cpu_runs_ahead for wait in waits) and gpu_waits.is_pinned(view, waits)
    threads = [view.threads[0], *(thread for thread in view.threads[1:] if thread.inside or not free_threads)]
    at_rest = view.activity == "idle"
    if not at_rest and any(call_names.plain(wait.call.op) in call_names.ROOTED for wait in waits):
        return False  # Its data may be on the way.
    in_collective = any(wait.call.number or wait.call is FORMING for wait in waits)
    return all(
        (thread.blocked or (at_rest and thread.inside in _WAITS_OR_COMPUTES)) and (thread.transfer or in_collective)
        for thread in threads
    )


def deadlocked(waits: Waits, candidates: Iterable[int]) -> dict[int, Wait]:
    """The ranks on a cycle among the candidates, each with its call. Those that only queue behind it are left out."""
    blocked = {rank for rank in candidates if waits.of[rank]}
    calls: dict[Hashable, _PendingCall] = {}
    calls_of: dict[int, list[_PendingCall]] = defaultdict(list)
    needed_by: dict[int, list[_PendingCall]] = defaultdict(list)
    for rank in blocked:
        for group, call in waits.of[rank]:
            rooted = bool(call.number) and call_names.plain(call.op) in call_names.ROOTED
            key = (id(group), call.number, rooted) if call.number or call is FORMING else (rank, id(call))
            if key not in calls:
                missing = group.missing(rank, call)
                calls[key] = _PendingCall(missing.behind, _tolerance(missing, rooted))
                for other in missing.behind:
                    needed_by[other].append(calls[key])
            calls[key].waiters.append(rank)
            calls_of[rank].append(calls[key])
    _release(blocked, calls.values(), needed_by)
    _trim(blocked, calls_of, needed_by)
    return {rank: waits.of[rank][0] for rank in sorted(blocked)}


def _tolerance(missing: Missing, rooted: bool) -> int:
    """A rooted call might finish once any one rank comes, another only once all do. Below 0 it might already."""
    if not rooted:
        return len(missing.behind) - 1
    return 0 if missing.behind and not missing.unsure else -1


def _release(blocked: set[int], calls: Iterable[_PendingCall], needed_by: dict[int, list[_PendingCall]]) -> None:
    """Takes out each rank with a call that might finish, and then those that it might free in turn."""
    loose = [pending for pending in calls if pending.tolerance < 0]
    free = [rank for rank in needed_by if rank not in blocked]
    while loose or free:
        if loose:
            freed = blocked.intersection(loose.pop().waiters)
            blocked -= freed
            free += freed
            continue
        for pending in needed_by.get(free.pop(), ()):
            pending.tolerance -= 1
            if pending.tolerance == -1:
                loose.append(pending)


def _trim(blocked: set[int], calls_of: dict[int, list[_PendingCall]], needed_by: dict[int, list[_PendingCall]]) -> None:
    """Takes out each rank that no other blocked rank waits for."""
    waiters = Counter(pending for rank in blocked for pending in calls_of[rank])
    wanted = {rank: sum(waiters[pending] > 0 for pending in needed_by.get(rank, ())) for rank in blocked}
    unwanted = [rank for rank, count in wanted.items() if not count]
    for rank in unwanted:  # The list grows as it is read.
        blocked.remove(rank)
        for pending in calls_of[rank]:
            waiters[pending] -= 1
            for other in () if waiters[pending] else pending.needs:
                if other in wanted:
                    wanted[other] -= 1
                    if not wanted[other]:
                        unwanted.append(other)


def finding(cycle: dict[int, Wait], waits: Waits) -> Finding:
    by_call: dict[Hashable, list[int]] = defaultdict(list)
    for rank, (group, call) in cycle.items():
        by_call[id(group), call.number, call.op].append(rank)
    sides = sorted(by_call.values(), key=len)
    # Where most of the cycle is in one collective, the rest have gone astray. Otherwise each rank has its part in it.
    most = cycle[sides[-1][0]].call
    one_call_each = all(len(waits.of[rank]) == 1 for rank in cycle)
    agreed = one_call_each and len(sides) > 1 and 2 * len(sides[-1]) > len(cycle) and (most.number or most is FORMING)
    odd = sorted(rank for side in sides[:-1] for rank in side) if agreed else list(cycle)
    parts = [
        f"{words.ranks(side)} in {call_names.name(waits.views[side[0]], cycle[side[0]].call)}" for side in sides[:4]
    ]
    parts += ["others"] if len(sides) > 4 else []
    transfers = all(not wait.call.number and wait.call is not FORMING for wait in cycle.values())
    return Finding(
        code=Code.COLLECTIVE_MISMATCH,
        summary=f"ranks wait for each other in a cycle: {words.listing(parts)}",
        nodes=call_names.hosts(waits.views[rank] for rank in odd),
        ranks=odd,
        locations=call_names.places((waits.views[rank], cycle[rank].call) for side in sides for rank in side),
        evidence=[*_links(cycle, sides), *call_names.remarks([waits.views[rank] for rank in odd])],
        fix="Pair each send with a recv of the same tag, and have one side of each pair receive first, or post both "
        "with `batch_isend_irecv`."
        if transfers
        else "Make and use the groups in the same order on all ranks, and make each call on every member of its group.",
    )


def _links(cycle: dict[int, Wait], sides: Sequence[Sequence[int]]) -> list[str]:
    links = []
    for side in sides[:4]:
        wait = cycle[side[0]]
        for ranks in [side] if wait.call.number or wait.call is FORMING else [[rank] for rank in side[:2]]:
            wait = cycle[ranks[0]]
            needs = words.ranks(wait.group.missing(ranks[0], wait.call).behind)
            links.append(
                f"{call_names.verb(ranks, 'waits', 'wait').capitalize()} for {needs} in {call_names.which(wait)}."
            )
    return links
