"""A stall that nothing proves to be a hang: who waits for whom, and what that rank is doing."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import structs

from rankcall.diagnose import remedies
from rankcall.diagnose.hang import call_names, doings, early_exit, gpu_waits
from rankcall.diagnose.hang.awaited import follow, is_in_background
from rankcall.diagnose.hang.wait_graph import Wait, Waits
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Location, Severity
from rankcall.model.ranks import JobSnapshot, RankView
from rankcall.model.stacks import is_in_debugger

_TIMEOUT_HINT = "To have such a wait end the job, set hang_timeout."
# What an awaited rank is said to be, with the code and the fix. The gravest comes first.
_STATES = {
    "stopped": (
        Code.RANK_FROZEN,
        "Resume it with `kill -CONT` and its pid, and find what stopped it: Ctrl-Z, a debugger, or the scheduler.",
    ),
    "in a debugger": (
        Code.RANK_STUCK,
        "Type `continue` at the debugger's prompt, or take the breakpoint out.",
    ),
    "idle": (
        Code.RANK_STUCK,
        "See what that line waits for. If it is only slow, such as a download, the job will go on by itself.",
    ),
    "working": (
        Code.RANK_BUSY,
        "If that work is meant to take so long, do it before the job or raise collective_timeout (and hang_timeout, if "
        "it is set). If not, look for an endless loop at that line.",
    ),
}


class Stall(NamedTuple):
    finding: Finding
    working: bool  # Someone is at work on it, so it is told later.
    guess: bool = False  # It looks like a hang, and is not proven to be one.


def stalls(waits: Waits, waiters: Sequence[int]) -> list[Stall]:
    """What holds up these waiting ranks, the gravest first. Each is a warning."""
    awaited = follow(waits, waiters)
    found = _culprits(waits, waiters, [view for view in awaited.free if not view.ending], awaited.sure)
    if waits.snapshot.absent and (awaited.unseen or not found):
        known = any(view.rank in awaited.sure or view.activity == "stopped" for view in awaited.free)
        found.insert(len(found) if known else 0, Stall(_lost(waits, waiters), False))
    elif not found and (leavers := [view for view in awaited.free if view.ending]):
        departure = early_exit.Departure(leavers, [(waits.views[rank], None) for rank in waiters], proven=False)
        left = early_exit.finding(departure)
        # A thread that listens for a rank that has finished is an ordinary wait.
        listening = all(is_in_background(waits, rank) for rank in waiters)
        told = structs.replace(left, code=Code.RANK_STUCK, ranks=(), nodes=()) if listening else left
        found.append(Stall(told, False))
    elif not found and awaited.unseen:
        found.append(Stall(_unseen(waits, waiters, awaited.unseen), False))
    elif not found:
        distracted = [view for view in awaited.waiting if doings.free_stacks(view) and not doings.runs_ahead(view)]
        found = _culprits(waits, waiters, distracted, set())
        found = found or [_gpu_stuck(waits, waiters) or _standstill(waits, waiters)]
    return [Stall(stall.finding.at(Severity.WARNING), stall.working) for stall in found]


def frozen(views: Sequence[RankView]) -> Finding:
    """For stopped ranks, where nothing shows who waits for them."""
    numbers = [view.rank for view in views]
    return Finding(
        code=Code.RANK_FROZEN,
        severity=Severity.WARNING,
        summary=f"{call_names.verb(numbers, 'is', 'are')} stopped",
        nodes=call_names.hosts(views),
        ranks=numbers,
        locations=doings.places(views),
        evidence=doings.details(views),
        fix=_STATES["stopped"][1],
    )


def lingering(snapshot: JobSnapshot, wedged: Collection[int]) -> Finding | None:
    """For ranks that native code keeps from ending after all others have, so that nobody waits for them."""
    views = [view for view in snapshot.ranks if view.rank in wedged]
    ended = sum(view.ending is not None for view in snapshot.ranks if view.rank not in wedged)
    is_at_end = ended > 0 or all(view.leaving for view in views)
    if not views or not is_at_end or ended + len(views) < snapshot.world or any(view.is_working for view in views):
        return None
    numbers = [view.rank for view in views]
    scripts = [f"Rank {view.rank}'s script has run to its end." for view in views[:2] if view.leaving]
    return Finding(
        code=Code.RANK_STUCK,
        severity=Severity.WARNING,
        certainty=Certainty.LIKELY,
        summary=f"{call_names.verb(numbers, 'is', 'are')} idle and not exiting, and no other rank is left",
        nodes=call_names.hosts(views),
        ranks=numbers,
        locations=doings.places(views),
        evidence=[*scripts, "Native code waits for a thread, and no Python runs.", *doings.details(views)],
        fix="If its results are saved, press Ctrl-C. One known cause is torch deadlocking as it frees a DDP model: "
        "delete the model before calling destroy_process_group.",
    )


def _state_of(view: RankView) -> str:
    if view.activity == "stopped":
        return "stopped"
    if view.is_working:
        return "working"
    return "in a debugger" if is_in_debugger(view.stack) else "idle"


def _culprits(waits: Waits, waiters: Sequence[int], views: Sequence[RankView], sure: set[int]) -> list[Stall]:
    by_state: dict[str, list[RankView]] = defaultdict(list)
    for view in views:
        by_state[_state_of(view)].append(view)
    found = []
    for state, (code, fix) in _STATES.items():
        if not (culprits := by_state.get(state)):
            continue
        numbers = [view.rank for view in culprits]
        victims = sorted(set(waiters).difference(numbers)) or waiters
        unknown = state == "idle" and all(view.activity == "unknown" for view in culprits)
        being = "" if unknown else f", which {'is' if len(numbers) == 1 else 'are'} {state}"
        finding = Finding(
            code=code,
            certainty=Certainty.PROVEN if code is Code.RANK_FROZEN or sure.issuperset(numbers) else Certainty.LIKELY,
            summary=f"{_who_waits(waits, victims)} for {words.ranks(numbers)}{being}",
            nodes=call_names.hosts(culprits),
            ranks=numbers,
            locations=[*doings.places(culprits), *_waiting_lines(waits, victims)],
            evidence=[*_awaited_call(waits, victims), *doings.details(culprits), *call_names.remarks(culprits)],
            fix=fix,
        )
        finding = remedies.advised(finding, remedies.for_stall(culprits) if state == "idle" else None)
        found.append(Stall(finding, code is Code.RANK_BUSY))
    return found


def _first(waits: Waits, rank: int) -> Wait | None:
    """The call that a rank is most likely waiting in."""
    its = waits.of[rank]
    if len(its) > 1:
        return next((wait for wait in its if any(wait.group.missing(rank, wait.call))), its[0])
    return its[0] if its else None


def _who_waits(waits: Waits, waiters: Sequence[int]) -> str:
    names = {}
    for rank in waiters:
        wait, view = _first(waits, rank), waits.views[rank]
        key = wait.call.op if wait else next((thread.inside for thread in view.threads if thread.inside), "")
        if key not in names:
            names[key] = call_names.name(view, wait.call if wait else None)
    return f"{call_names.verb(waiters, 'waits', 'wait')} in {words.listing(list(dict.fromkeys(names.values())), 3)}"


def _awaited_call(waits: Waits, waiters: Sequence[int]) -> list[str]:
    wait = _first(waits, waiters[0])
    return [f"Rank {waiters[0]} is in {call_names.which(wait)}."] if wait else []


def _waiting_lines(waits: Waits, waiters: Sequence[int]) -> list[Location]:
    firsts = ((rank, _first(waits, rank)) for rank in waiters)
    return call_names.places((waits.views[rank], wait.call if wait else None) for rank, wait in firsts)[:4]


def _blank(waits: Waits, waiters: Sequence[int], code: Code, ending: str, fix: str) -> Finding:
    return Finding(
        code=code,
        certainty=Certainty.LIKELY,
        summary=_who_waits(waits, waiters) + ending,
        locations=_waiting_lines(waits, waiters),
        evidence=_awaited_call(waits, waiters),
        fix=fix,
    )


def _lost(waits: Waits, waiters: Sequence[int]) -> Finding:
    absent = waits.snapshot.absent
    names = [node.host for node in absent]
    ending = f", and {words.listing(names, 3)} {'does' if len(names) == 1 else 'do'} not answer"
    fix = f"Check that {words.listing(names, 3)} and the launcher there are up, and the network between the nodes."
    lost = structs.replace(_blank(waits, waiters, Code.NODE_LOST, ending, fix), nodes=names)
    links = [
        f"The control link to {node.host} ({words.ranks(node.ranks)}) {'was closed' if node.closed else 'is silent'}."
        for node in absent[:3]
    ]
    return lost.noting(*links, "From here, a host that is down and a broken network look the same.")


def _unseen(waits: Waits, waiters: Sequence[int], unseen: Sequence[int]) -> Finding:
    ending = f", and nothing is known of {words.ranks(unseen)}"
    fix = "Look at those ranks' own node: they may not have started, or not yet have imported torch."
    return _blank(waits, waiters, Code.RANK_STUCK, ending, fix)


def _gpu_stuck(waits: Waits, waiters: Sequence[int]) -> Stall | None:
    """Every rank has issued the call. A long kernel is work, so this is told as late as a working rank is."""
    wait = _first(waits, waiters[0])
    if wait is None or not wait.group.backend.on_gpus or any(wait.group.missing(waiters[0], wait.call)):
        return None
    look_at = "Look for a kernel that does not end before that line, and for Xid lines in `dmesg -T`."
    if culprits := gpu_waits.behind(waits):
        numbers = [view.rank for view in culprits]
        victims = sorted(set(waiters).difference(numbers)) or waiters
        ending = f" for {words.ranks(numbers)}, which issued the call, and whose GPU has not got to it"
        finding = structs.replace(
            _blank(waits, victims, Code.GPU_STUCK, ending, look_at),
            ranks=numbers,
            nodes=call_names.hosts(culprits),
            locations=[*doings.places(culprits), *_waiting_lines(waits, victims)],
        )
        return Stall(finding, True)
    fix = (
        "Run again with TORCH_NCCL_ENABLE_TIMING=1, which shows whose GPU has not begun the call. If all have, run "
        f"`rankcall test` to try the network. {_TIMEOUT_HINT}"
    )
    finding = _blank(waits, waiters, Code.GPU_STUCK, ", which every rank has issued and which does not finish", fix)
    causes = "Either one GPU is still busy with earlier work, or the transfer itself has stalled."
    return Stall(finding.noting(causes, *call_names.remarks([waits.views[rank] for rank in waiters])), True)


def _standstill(waits: Waits, waiters: Sequence[int]) -> Stall:
    """Nobody is missing: the transfer itself is slow or stuck, or the calls differ in what is not recorded."""
    views = [waits.views[rank] for rank in waiters]
    calls = [wait.call for rank in waiters[:1] for wait in waits.of[rank]]
    fix = f"If it does not finish, run `rankcall test` to try the network and the GPUs. {_TIMEOUT_HINT}"
    if not calls:
        fix = f"Check that these lines make the same call on every rank. {fix}"
    elif call_names.plain(calls[0].op) in call_names.ROOTED:
        fix = f"Check that every rank names the same `src` or `dst`, which torch does not record. {fix}"
    working = any(view.activity == "working" for view in views)
    code = Code.RANK_BUSY if working else Code.RANK_STUCK
    finding = _blank(waits, waiters, code, ", and no rank is known to be missing", fix)
    return Stall(finding.noting(*call_names.remarks(views)), working)
