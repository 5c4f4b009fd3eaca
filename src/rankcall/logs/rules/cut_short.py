"""Logs that end with no word of a failure: in a traceback, in a dump of the stacks, or in the middle of the work."""

import re

from msgspec import structs

from rankcall.diagnose import candidates as usual
from rankcall.diagnose.guesses import guessed, likely, proven
from rankcall.diagnose.locations import locations
from rankcall.logs.model import Kind
from rankcall.logs.reconstruct.job import RERUN, LoggedJob
from rankcall.logs.reconstruct.phase import Phase, phase
from rankcall.logs.rules import hang_causes, timeouts
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Severity
from rankcall.model.ranks import UNKNOWN_RANK, RankView
from rankcall.model.stacks import passes_through

_WAITS = re.compile(r"distributed_c10d\.py:|torch/cuda/\w+\.py:synchronize|torch/autograd/\w+\.py:\w*backward")
_KILLED = usual.Candidate(
    Code.RANK_KILLED,
    "the whole job was killed, by a time limit or for lack of memory",
    "The scheduler's record, or `dmesg -T`, shows which.",
)
_STILL_SAVING = usual.Candidate(
    Code.RANK_BUSY,
    "another node was still saving or uploading, which does no harm if it finished",
    "End the script with `dist.barrier()`, so that the nodes finish together.",
)
_MOVES = (Kind.PROGRESS, Kind.LOOP_BEGUN, Kind.JOINED, Kind.NCCL_RANK, Kind.NCCL_ROUTE, Kind.NCCL_ADDRESS, Kind.CHORE)


def in_a_traceback(job: LoggedJob) -> Finding | None:
    cut = [trace for trace in job.log.traces if trace.kind == "traceback" and not trace.raised and trace.reaches_entry]
    if not (trace := next((trace for trace in cut if trace.start and job.ends_on(trace.place, 100)), None)):
        return None
    rank = job.topology.rank(trace.place)
    view = RankView(rank=UNKNOWN_RANK if rank is None else rank, host="")
    fix = "Pass the rest of the output: the error is in the traceback's last line."
    found = likely(
        Code.RANK_CRASHED,
        "a rank raised an exception, and the log ends in its traceback",
        trace.place,
        causes=[],
        fix=fix,
    )
    return structs.replace(found, locations=locations([(view, trace.stack)]))


def in_a_shutdown(job: LoggedJob) -> Finding | None:
    """A launcher stops its ranks first, and only then says why."""
    one = next(reversed(job.log.all(Kind.STOPPING, Kind.KILLING)), None)
    if not one or job.life.ever_finished or not job.ends_on(one.place):
        return None
    stopped = usual.Candidate(
        Code.INTERRUPTED,
        "a user, a closed terminal or the scheduler stopped the job",
        "Run it under tmux or a scheduler.",
    )
    summary = "the launcher stopped its ranks, and the log ends before it says why"
    causes = [stopped, usual.PEER_DIED] if one.kind is Kind.KILLING else [usual.PEER_DIED, stopped]
    return likely(Code.CAUSE_UNKNOWN, summary, *job.log.all(Kind.LAST_OUTPUT)[:3], one, causes=causes, fix="")


def in_a_dump(job: LoggedJob) -> Finding | None:
    """People take stacks of a job that hangs. One moment's stacks do not prove that it does."""
    dumps = [trace for trace in job.log.traces if trace.kind == "dump" and not job.life.went_on(trace.place)]
    seen = phase(job)
    if not dumps or (seen.phase is Phase.UNKNOWN and not any(passes_through(one.stack, _WAITS) for one in dumps)):
        return None
    stands = {(frame.function, frame.file): trace.place for trace in dumps for frame in trace.stack[:1]}
    where = [f"{place}: a process stood in {function} ({file})." for (function, file), place in stands.items()]
    causes = hang_causes.of_a_wait(job, seen.phase)
    summary = f"the job seems to hang {seen.phase.value}".rstrip()
    return hang_causes.ranked(Code.JOB_STALLED, summary, where[:6], causes, not seen.phase.is_a_hint)


def at_work(job: LoggedJob) -> Finding | None:
    """A warning for a log that ends where a healthy job would soon have printed more."""
    if found := timeouts.first_transfer(job):
        doubt = "The log ends there. That is a fault only if the job printed nothing more."
        return found.noting(doubt).at(Severity.WARNING)
    if left := job.log.first(Kind.EXIT_BARRIER):
        summary = "this node's ranks had finished, and torchrun gave up waiting for the other nodes"
        causes = [_STILL_SAVING, usual.UNEVEN_STEPS, usual.SAVE_ON_ONE_RANK, usual.PEER_DIED]
        return likely(Code.RANK_BUSY, summary, left, causes=causes, fix="").at(Severity.WARNING)
    last = max(job.log.all(*_MOVES), key=lambda one: one.place.line, default=None)
    if not last or len(job.log.ends) > 1 or job.life.ever_finished or not job.ends_on(last.place, 1):
        return None
    if (last.kind is Kind.PROGRESS and last["done"] == last["total"]) or (not last["total"] and job.stepped):
        return None
    at = phase(job).phase if last.kind in (Kind.PROGRESS, Kind.LOOP_BEGUN, Kind.CHORE) else Phase.STARTING
    causes = [*hang_causes.of_a_wait(job, at)[:-1], _KILLED] if job.stepped else hang_causes.of_a_wait(job, at)
    summary = f"the log ends {at.value}, with no error. If the job is not still at work, it hangs or was killed"
    return guessed(proven(Code.JOB_STALLED, summary, last, fix=RERUN), causes, fixed=0).at(Severity.WARNING)
