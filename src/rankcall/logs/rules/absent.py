"""Ranks that the others timed out waiting for, and what they were last seen doing."""

import re
from collections.abc import Sequence

from rankcall.diagnose import candidates as usual
from rankcall.diagnose.guesses import likely, proven
from rankcall.diagnose.secondary_failures import has_failed, is_timeout
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import RERUN, LoggedJob, blame, first_timeout, is_chore
from rankcall.logs.reconstruct.phase import phase
from rankcall.logs.rules import hang_causes
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.failures import Ending
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK


def absent_ranks(job: LoggedJob) -> Finding | None:
    """Some ranks timed out, and a few never did."""
    waiters = job.waiters
    named = _named_absent(job)
    absent = named or (_silent(job) if job.shows_every_rank and not job.log.thinned else [])
    if not waiters or not absent:
        return None
    who, timeout = words.ranks(absent), first_timeout(job)
    last = _last_line(job, absent)
    left = {view.rank for view in job.snapshot.ranks if view.ending == Ending(status=0)}
    work = _chore(job, absent, timeout)
    timed_out = {view.rank for view in waiters} - only_stuck(job)
    waited = f"{words.ranks(timed_out)} timed out" if timed_out else "the others hung"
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
        causes = list(dict.fromkeys([busy, *causes]))[:4]
        found = likely(Code.RANK_BUSY, summary, work, timeout, causes=causes, fix=RERUN)
    else:
        why = not named and f"No timeout was reported by {who}, though the launcher may just have been quicker."
        summary = f"{waited} waiting for {who}, {seen.phase.value}".rstrip(", ")
        found = hang_causes.ranked(
            Code.RANK_STUCK, summary, [seen.sign, *last, timeout, why], causes, not seen.phase.is_a_hint
        )
    return blame(found, job, absent, waiters)


def heard_timing_out(job: LoggedJob) -> set[int]:
    """The ranks whose own word of a timeout is in the log."""
    lines = [*job.log.all(Kind.WORK), *(one for one in job.log.all(Kind.WORK_COUNTS) if one["seq"])]
    raised = {view.rank for view in job.snapshot.ranks if view.raised and is_timeout(view)}
    return (_speakers(job, lines) | raised) - {UNKNOWN_RANK}


def only_stuck(job: LoggedJob) -> set[int]:
    """The ranks that reported a stuck watchdog, and no timeout."""
    return _speakers(job, job.log.all(Kind.WATCHDOG_STUCK)) - heard_timing_out(job)


def stuck_watchdogs(ranks: set[int]) -> str:
    return f"The watchdog was stuck on {words.ranks(ranks)}, and named no collective." if ranks else ""


def _speakers(job: LoggedJob, lines: Sequence[Match]) -> set[int]:
    return {rank for rank in map(job.topology.speaker, lines) if rank is not None}


def not_heard_timing_out(job: LoggedJob, heard: set[int]) -> list[int]:
    """The other ranks, where the log shows who they are. Of an excerpt, only a few gaps among those heard count."""
    in_a_subgroup = any(one.in_a_subgroup for one in job.log.all(Kind.WORK))
    if not heard or in_a_subgroup or job.log.thinned or job.waited_for_one_peer:
        return []
    if any(view.rank == UNKNOWN_RANK for view in job.snapshot.ranks) and not job.log.first(Kind.WORK):
        return []
    others = [rank for rank in range(job.snapshot.world if job.shows_every_rank else max(heard)) if rank not in heard]
    return others if job.shows_every_rank or len(others) <= len(heard) else []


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
    if awaited is None or job.waited_for_one_peer:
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
    if UNKNOWN_RANK in failed or len(awaited) > 1 or any(one.in_a_subgroup for one in counts):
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
