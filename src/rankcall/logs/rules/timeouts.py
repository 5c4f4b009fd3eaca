"""Ranks that timed out, or a log that just stops. A log shows less than a live job, so most of this is likely."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose import candidates as usual
from rankcall.diagnose import fixes
from rankcall.diagnose.candidates import Candidate
from rankcall.diagnose.crash import out_of_step
from rankcall.diagnose.guesses import guessed, likely, proven
from rankcall.diagnose.secondary_failures import has_failed, is_timeout, said
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import EARLY, FIND_THE_RANK, RERUN, LoggedJob, blame, first_timeout, is_chore, places
from rankcall.logs.reconstruct.phase import Phase, phase
from rankcall.logs.rules import hang_causes
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.failures import Ending
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK

_NO_HINT = (Phase.TRAINING, Phase.UNKNOWN)
_HELD_THE_GIL = Candidate(
    Code.RANK_BUSY,
    "a long native call held the GIL, and the job had not hung at all",
    "Raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC, or set TORCH_NCCL_ENABLE_MONITORING=0.",
)


def build_lock(job: LoggedJob) -> Finding | None:
    wanted, moved = job.log.all(Kind.EXTENSION_WANTED), job.log.all(Kind.EXTENSION_MOVED)
    if not wanted or job.own_faults or not job.ends_on((one := wanted[-1]).place):
        return None
    if moved and not (one.place.follows(moved[-1].place) and "Loading" in moved[-1].text):
        return None  # A rank holds the lock and is building, or has loaded the extension since.
    causes = [
        usual.BUILD_LOCK._replace(fix=f"If nothing is building, delete what `find {one['folder']} -name lock` lists."),
        Candidate(Code.RANK_BUSY, "another job, or a node whose log is not here, is building in the same folder"),
    ]
    return likely(
        Code.STALE_STATE,
        "the ranks stopped at the lock of torch's extension cache",
        one,
        "No rank went on to build or load the extension.",
        job.log.first(Kind.CANCELLED, Kind.SIGNALLED),
        causes=causes,
        fix="",
    )


def monitor_fired(job: LoggedJob) -> Finding | None:
    """torch's heartbeat monitor ends a rank whose watchdog thread is itself stuck, so no collective is named."""
    if job.log.first(Kind.WORK, Kind.WORK_COUNTS) or not (one := job.log.first(Kind.WATCHDOG_STUCK)):
        return None
    hung = [view for view in job.snapshot.ranks if is_timeout(view)]
    who = words.ranks([view.rank for view in hung] or [UNKNOWN_RANK])
    seen = phase(job)
    causes = [usual.ONE_RANK_CALL, usual.UNMATCHED_SEND, usual.UNTIDY_EXIT, usual.LINK_STALLED, _HELD_THE_GIL]
    if seen.phase not in _NO_HINT:
        causes = list(dict.fromkeys([*hang_causes.of_a_wait(job, seen.phase)[:2], *causes]))
    summary = f"{who} hung in a call to CUDA or NCCL, until torch's monitor ended the job"
    found = guessed(proven(Code.RANK_STUCK, summary, seen.sign, one, fix=FIND_THE_RANK), causes, fixed=0)
    return structs.replace(found, locations=places(hung))


def stood_apart(job: LoggedJob) -> Finding | None:
    """The live rule, for a log in which only some ranks' watchdogs printed their calls."""
    return None if job.recorded else out_of_step.stood_apart(job.snapshot)


def absent_ranks(job: LoggedJob) -> Finding | None:
    """Some ranks timed out, and a few never did."""
    waiters = [view for view in job.snapshot.ranks if has_failed(view) and is_timeout(view)]
    named = _named_absent(job)
    absent = named or (_silent(job) if job.shows_every_rank and not job.log.thinned else [])
    if not waiters or not absent:
        return None
    who, timeout = words.ranks(absent), first_timeout(job)
    last = _last_line(job, absent)
    left = {view.rank for view in job.snapshot.ranks if view.ending == Ending(status=0)}
    work = _chore(job, absent, timeout)
    waited = f"{words.ranks(view.rank for view in waiters)} timed out"
    seen = phase(job)
    causes = hang_causes.of_a_wait(job, seen.phase, absent)
    busy = usual.WORKING_ALONE if job.stepped else usual.PREPARING
    if work and work["elapsed"] and timeout and (named or len(absent) == 1) and _lasted(work, timeout):
        found = proven(Code.RANK_BUSY, f"{who} was still at work when {waited}", work, timeout, fix=busy.fix)
    elif all(rank in left for rank in absent):
        summary = f"{who} had exited without an error when {waited}"
        causes = [usual.UNEVEN_STEPS, usual.ONE_RANK_CALL]
        found = likely(Code.RANK_LEFT_EARLY, summary, timeout, causes=causes, fix="")
    elif work:
        summary = f"{who} seems to have been at work when {waited}"
        causes = list(dict.fromkeys([busy, *causes]))[:3]
        found = likely(Code.RANK_BUSY, summary, work, timeout, causes=causes, fix=RERUN)
    else:
        why = not named and f"No timeout was reported by {who}, though the launcher may just have been quicker."
        summary = f"{waited} waiting for {who}, {seen.phase.value}".rstrip(", ")
        found = _ranked(Code.RANK_STUCK, summary, [seen.sign, *last, timeout, why], causes, seen.phase in _NO_HINT)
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
    if (
        job.trained
        or phase(job).phase is Phase.PREPARING
        or not (works or (ready and routes and job.ends_on(ready[-1].place)))
    ):
        return None
    if works and not 0 < min(one.number("seq") or 0 for one in works) <= (EARLY if routes else 3):
        return None
    one_node = not routes.keys() & {"NET/IB"} and not job.topology.several_nodes
    if one_node and not ("P2P" in routes or (not routes and _all_waited(job))):
        return None
    stuck = min(works, key=lambda one: one.number("seq") or 0) if works else ready[-1]
    route = next((routes[name] for name in ("NET/IB", "NET/Socket", "P2P") if name in routes), None)
    causes = hang_causes.of_a_wait(job, Phase.STARTING, everyone=_all_waited(job))
    where = "between the GPUs" if one_node else "over RDMA" if "NET/IB" in routes else "between the nodes"
    summary = f"NCCL started, but its first transfers {where} never finished"
    found = likely(causes[0].code, summary, route, stuck, causes=causes, fix=fixes.TRY_THE_LINKS)
    return structs.replace(found, locations=places(job.snapshot.ranks))


def _all_waited(job: LoggedJob) -> bool:
    ranks = {view.rank for view in job.snapshot.ranks if has_failed(view) and is_timeout(view)}
    return job.shows_every_rank and len(ranks) == job.snapshot.world > 1 and UNKNOWN_RANK not in ranks


def timed_out(job: LoggedJob) -> Finding | None:
    """Ranks gave up waiting, and the log does not show for whom."""
    waiters = [view for view in job.snapshot.ranks if has_failed(view) and is_timeout(view)]
    timeout, works = first_timeout(job), job.log.all(Kind.WORK)
    if not (waiters or job.log.first(Kind.WORK_FAILED) or any("timeout" in one["what"] for one in works)):
        return None
    if not waiters and job.log.first(Kind.NCCL_FAILED):
        return None
    seen, everyone = phase(job), _all_waited(job)
    ranks = {view.rank for view in waiters} - {UNKNOWN_RANK}
    who = "every rank" if everyone else words.ranks(ranks) if ranks else "ranks"
    calls = list(dict.fromkeys(one["op"] + f" #{one['seq']}" * bool(one["seq"]) for one in works))
    if _in_different_calls(job):
        code, causes = Code.COLLECTIVE_MISMATCH, hang_causes.of_a_mismatch(job, seen.phase, ())
        what = "the ranks timed out in different calls"
    else:
        causes = hang_causes.of_a_wait(job, seen.phase, everyone=everyone)
        code = Code.CAUSE_UNKNOWN if seen.phase in _NO_HINT else causes[0].code
        what = f"{who} timed out " + (f"in {words.listing(calls, 3)}" if calls else "waiting for the others")
    summary = f"the job hung {seen.phase.value}".rstrip() + f": {what}"
    quotes: list[object] = [*list({one["op"]: one for one in works}.values())[:2], job.log.first(Kind.GLOO_TIMEOUT)]
    quotes = quotes if works else [timeout or said(waiters[0])[:400]]
    unclear = code is Code.CAUSE_UNKNOWN and not everyone
    return structs.replace(_ranked(code, summary, [seen.sign, *quotes], causes, unclear), locations=places(waiters))


def _in_different_calls(job: LoggedJob) -> bool:
    """Sends and receives rightly differ, and so do the calls of groups that have different members."""
    works = job.log.all(Kind.WORK)
    if any(
        one["op"] in ("SEND", "RECV", "COALESCED") or one.place.rank not in (None, one.number("rank")) for one in works
    ):
        return False
    first_ops = {one["rank"]: one["op"] for one in reversed(works)}
    return len(set(first_ops.values())) > 1 or bool(works and job.log.first(Kind.GLOO_TIMEOUT))


def _ranked(
    code: Code, summary: str, evidence: Sequence[object], causes: Sequence[Candidate], unclear: bool
) -> Finding:
    """Where nothing points to one cause, the fix is the way to find it."""
    if unclear:
        return guessed(proven(code, summary, *evidence, fix=FIND_THE_RANK), causes, fixed=0)
    return likely(code, summary, *evidence, causes=causes, fix=RERUN)
