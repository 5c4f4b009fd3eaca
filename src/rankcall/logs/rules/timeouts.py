"""Ranks that timed out, or a log that just stops. A log shows less than a live job, so most of this is likely."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose import fixes
from rankcall.diagnose.crash import out_of_step
from rankcall.diagnose.guesses import LEFT, MISMATCH, STUCK, likely, proven
from rankcall.diagnose.remedies import Remedy
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, is_timeout, said
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import EARLY, RERUN, LoggedJob, blame, first_timeout, is_chore, places
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.failures import Ending
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK

ONE_PACKET = 2000  # Elements that cannot fit a 1500-byte frame.

_BUSY = (Code.RANK_BUSY, "a rank worked by itself for longer than the timeout")
_BLOCKED = (Code.DATA_PATH_BLOCKED, "a firewall, or the wrong interface, keeps the data from getting through")
_P2P = (Code.GPU_P2P_BROKEN, "PCI ACS or the IOMMU swallows transfers between the GPUs")


def build_lock(job: LoggedJob) -> Finding | None:
    wanted, moved = job.log.all(Kind.EXTENSION_WANTED), job.log.all(Kind.EXTENSION_MOVED)
    if not wanted or job.own_faults or not job.ends_on((one := wanted[-1]).place):
        return None
    if moved and not (one.place.follows(moved[-1].place) and "Loading" in moved[-1].text):
        return None  # A rank holds the lock and is building, or has loaded the extension since.
    causes = [
        (Code.STALE_STATE, "a build that was killed left its lock file, and every rank waits for it to go"),
        (Code.RANK_BUSY, "another job, or a node whose log is not here, is building in the same folder"),
    ]
    return likely(
        Code.STALE_STATE,
        "the ranks stopped at the lock of torch's extension cache",
        one,
        "No rank went on to build or load the extension.",
        job.log.first(Kind.CANCELLED, Kind.SIGNALLED),
        causes=causes,
        fix=f"Look for lock files with `find {one['folder']} -name lock`. If nothing is building, delete them.",
    )


def monitor_fired(job: LoggedJob) -> Finding | None:
    """torch's heartbeat monitor ends a rank whose watchdog thread is itself stuck, so no collective is named."""
    if job.log.first(Kind.WORK, Kind.WORK_COUNTS) or not (one := job.log.first(Kind.WATCHDOG_STUCK)):
        return None
    hung = [view for view in job.snapshot.ranks if is_timeout(view)]
    who = words.ranks([view.rank for view in hung] or [UNKNOWN_RANK])
    causes = [
        (Code.RANK_STUCK, "a thread held the GIL inside a CUDA call that never returned"),
        MISMATCH,
        (Code.GPU_FAULT, "a GPU hung: `dmesg -T` shows Xid lines"),
    ]
    summary = f"{who} hung in a call to CUDA or NCCL, until torch's monitor ended the job"
    return structs.replace(likely(Code.RANK_STUCK, summary, one, causes=causes, fix=RERUN), locations=places(hung))


def stood_apart(job: LoggedJob) -> Finding | None:
    """The live rule, for a log in which only some ranks' watchdogs printed their calls."""
    return None if job.recorded else out_of_step.stood_apart(job.snapshot)


def absent_ranks(job: LoggedJob) -> Finding | None:
    """Some ranks timed out, and a few never did."""
    waiters = [view for view in job.snapshot.ranks if has_failed(view) and is_timeout(view)]
    named = _named_absent(job)
    absent = named or ([] if job.log.thinned else _silent(job))
    if not waiters or not absent:
        return None
    who, timeout = words.ranks(absent), first_timeout(job)
    last = _last_line(job, absent)
    left = {view.rank for view in job.snapshot.ranks if view.ending == Ending(status=0)}
    work = _chore(job, absent, timeout)
    waited = f"{words.ranks(view.rank for view in waiters)} timed out"
    fix = "Do that work before the job or on every rank, or raise the timeout (--collective_timeout)."
    if work and work["elapsed"] and timeout and (named or len(absent) == 1) and _lasted(work, timeout):
        found = proven(Code.RANK_BUSY, f"{who} was still at work when {waited}", work, timeout, fix=fix)
    elif all(rank in left for rank in absent):
        summary = f"{who} had exited without an error when {waited}"
        found = likely(Code.RANK_LEFT_EARLY, summary, timeout, causes=[LEFT, MISMATCH], fix=Remedy.EQUAL_STEPS.value)
    elif work:
        causes = [_BUSY, MISMATCH, STUCK]
        summary = f"{who} seems to have been at work when {waited}"
        found = likely(Code.RANK_BUSY, summary, work, timeout, causes=causes, fix=f"{fix} {RERUN}")
    else:
        why = not named and f"No timeout was reported by {who}, though the launcher may just have been quicker."
        summary = f"{waited} waiting for {who}"
        fix = f"Look at what {who} does that the others do not: a save, an evaluation, a slow batch. {RERUN}"
        found = likely(Code.RANK_STUCK, summary, *last, timeout, why, causes=[STUCK, _BUSY, MISMATCH, LEFT], fix=fix)
    return blame(found, job, absent, waiters)


def _last_line(job: LoggedJob, ranks: Sequence[int]) -> list[Match]:
    """The script's last line that names one of these ranks, if there is one."""
    wanted = set(ranks)
    return [one for one in job.log.all(Kind.MENTION) if one.number("rank") in wanted][-1:]


def _named_absent(job: LoggedJob) -> list[int]:
    """Ranks that torch itself names, or whose own counters show that they never issued the awaited collective."""
    for one in job.log.all(Kind.RANKS_ABSENT):
        # In a subgroup, the message counts from the group's own first rank.
        if one.number("waiter") in (None, job.topology.rank(one.place)) or job.topology.rank(one.place) is None:
            return [int(rank) for rank in re.findall(r"\d{1,6}", one["ranks"])]
    counts = job.log.all(Kind.WORK_COUNTS)
    awaited = min((seq for one in counts if one["group"] == "0" and (seq := one.number("seq"))), default=None)
    if awaited is None or any(one["op"] in ("SEND", "RECV", "COALESCED") for one in job.log.all(Kind.WORK)):
        return []
    return sorted({int(one["rank"]) for one in counts if one["group"] == "0" and int(one["enqueued"]) < awaited})


def _silent(job: LoggedJob) -> list[int]:
    """The ranks that reported nothing, if they are few and their output is here. A launcher stops the slower ones."""
    failed = {view.rank for view in job.snapshot.ranks if has_failed(view)}
    heard = {view.rank for view in job.snapshot.ranks}
    counts = job.log.all(Kind.WORK_COUNTS)
    awaited = {one["group"] for one in counts if one["seq"]}
    enqueued = {job.topology.rank(one.place) for one in counts if one["group"] in awaited}
    rest = [rank for rank in range(job.snapshot.world) if rank not in failed and rank not in enqueued]
    if (
        UNKNOWN_RANK in failed
        or len(awaited) > 1
        or any(one.place.rank not in (None, one.number("rank")) for one in counts)
    ):
        return []  # Who spoke, or who belongs to the group, is unknown.
    if job.topology.several_nodes:
        # A rank between two that are heard on one node is on that node too.
        heard |= {rank for ranks in job.topology.ranks.values() for rank in range(min(ranks), max(ranks))[:64]}
        if not heard >= set(rest) and len(rest) > 1:
            return []
    return rest if len(rest) == 1 or 4 * len(rest) <= job.snapshot.world else []


def _chore(job: LoggedJob, absent: Sequence[int], timeout: Match | None) -> Match | None:
    """Their last output, if it is an unfinished bar or a library's word of a save. Unlabelled, it is rank 0's."""
    ranks = set(absent)
    seen = [one for one in job.log.all(Kind.PROGRESS, Kind.CHORE) if (job.topology.rank(one.place) or 0) in ranks]
    seen = [one for one in seen if not timeout or one.place.file == timeout.place.file] or seen
    if not seen:
        return None
    last = sorted(seen, key=lambda one: one.place.line)[-1]
    return last if last.kind is Kind.CHORE or (is_chore(last) and "100%" not in last.text) else None


def _lasted(bar: Match, timeout: Match) -> bool:
    """Whether the bar had been running for about as long as the others waited."""
    parts = [int(part or 0) for part in reversed(bar["elapsed"].split(":"))]
    elapsed = sum(part * 60**power for power, part in enumerate(parts))
    return bar.place.follows(timeout.place) or elapsed * 1000 >= 0.9 * (timeout.number("ms") or 600_000)


def first_transfer(job: LoggedJob) -> Finding | None:
    """NCCL started, and then its first collectives never finished."""
    works = [one for one in job.log.all(Kind.WORK) if "timeout" in one["what"]]
    ready = [one for one in job.log.all(Kind.NCCL_RANK) if one["stage"] == "COMPLETE"]
    routes = {one["route"]: one for one in job.log.all(Kind.NCCL_ROUTE)}
    if job.trained or not (works or (ready and routes and job.ends_on(ready[-1].place))):
        return None
    if works and not 0 < min(one.number("seq") or 0 for one in works) <= (EARLY if routes else 3):
        return None
    stuck = min(works, key=lambda one: one.number("seq") or 0) if works else ready[-1]
    if "NET/IB" in routes:
        where, route = "over RDMA", routes.get("NET/IB")
        causes = [(Code.RDMA_FAULT, "the adapter, the GID or the fabric is wrong"), _P2P]
    elif job.topology.several_nodes:
        where, route = "between the nodes", routes.get("NET/Socket")
        causes = [_BLOCKED, (Code.MTU_MISMATCH, "small packets pass and large ones vanish"), _P2P]
        if (stuck.number("seq") or 0) > 1 and (stuck.number("inputs") or 0) > ONE_PACKET:
            causes[:2] = causes[1::-1]
    elif "P2P" in routes or (not routes and len({one["rank"] for one in works}) == job.snapshot.world > 1):
        where, route, causes = "between the GPUs", routes.get("P2P"), [_P2P, STUCK]
    else:
        return None
    found = likely(
        causes[0][0],
        f"NCCL started, but its first transfers {where} never finished",
        route,
        stuck,
        causes=[*causes, MISMATCH],
        fix=fixes.NO_P2P if causes[0] is _P2P else fixes.TRY_THE_LINKS,
    )
    return structs.replace(found, locations=places(job.snapshot.ranks))


def undecided(job: LoggedJob) -> Finding:
    """Ranks failed in communication, and nothing in the log shows why."""
    failed = [view for view in job.snapshot.ranks if has_failed(view)]
    timeout = first_timeout(job)
    lost = (Code.NODE_LOST, "a node, or the network between two, went away")
    if timeout and (ranks := {view.rank for view in failed if is_timeout(view)}):
        everyone = len(ranks) == job.snapshot.world > 1 and UNKNOWN_RANK not in ranks
        same = len({(one["seq"], one["op"], one["inputs"]) for one in job.log.all(Kind.WORK)}) == 1
        who = "every rank" if everyone else words.ranks(ranks)
        summary = f"{who} timed out{' in the same collective' * (same and len(ranks) > 1)}; the log does not show why"
        hardware = (Code.GPU_FAULT, "a GPU hung, or fell off the bus: `dmesg -T` shows Xid lines")
        link = lost if job.topology.several_nodes else (Code.GPU_P2P_BROKEN, "a link between two GPUs failed")
        causes = [STUCK, MISMATCH, _BUSY, link]
        if everyone:
            causes = [hardware, link, MISMATCH] if timeout.kind is Kind.WORK else [link, MISMATCH]
    elif any("NCCL error" in said(view) and not is_bystander(view) for view in failed):
        summary = "NCCL failed, and its reason is not in the log (NCCL_DEBUG=WARN prints it)"
        causes = [(Code.SHM_TOO_SMALL, "/dev/shm is too small, as in a container"), _BLOCKED]
        causes = causes[::-1] if job.topology.several_nodes else [causes[0], _P2P]
    else:
        summary = "ranks failed while communicating, and these logs do not show who failed first"
        causes = [(Code.RANK_CRASHED, "a rank failed whose output is not here: pass every node's log"), lost]
        causes += [LEFT, MISMATCH]
    quote = timeout or job.log.first(Kind.PEER_GONE, Kind.NCCL_FAILED) or "".join(map(said, failed[:1]))[:400]
    found = likely(Code.CAUSE_UNKNOWN, summary, quote, causes=causes, fix=RERUN)
    return structs.replace(found, locations=places(failed))
