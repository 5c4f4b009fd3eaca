"""Finds the cause in logs. The ranks that a log shows are weighed by the rules of a live job, in `diagnose.crash`.

The rules in this package are for what only a log shows: the messages of other launchers, of schedulers and of NCCL.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from rankcall.diagnose.host import env_typos
from rankcall.logs.model import Kind, ParsedLog
from rankcall.logs.reconstruct import recovery
from rankcall.logs.reconstruct.job import LoggedJob, places_in_cut_tracebacks
from rankcall.logs.reconstruct.runs import runs
from rankcall.logs.rules import (
    absent,
    cut_short,
    interruptions,
    last_output,
    meeting,
    network,
    ranks,
    scheduler_and_kernel,
    startup,
    timeouts,
    unexplained,
)
from rankcall.model.calls import GroupView
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Report, Severity
from rankcall.model.ranks import JobSnapshot

MAX_EARLIER = 3  # Failures of earlier runs that are shown.

Rule = Callable[[LoggedJob], Finding | None]

# Messages that name their own cause.
_OUTRIGHT: Sequence[Rule] = (
    startup.refused_flag,
    startup.no_launcher,
    startup.port_taken,
    startup.ssh_failed,
    last_output.shell_error,
    network.families_differ,
    scheduler_and_kernel.out_of_memory,
    scheduler_and_kernel.node_failed,
    scheduler_and_kernel.gpu_fault,
    scheduler_and_kernel.launcher_killed,
)
# Errors in communication follow from any rank's crash, so these count only where no rank has a fault of its own.
_BETWEEN_RANKS: Sequence[Rule] = (
    startup.unusable_address,
    startup.nodes_disagree,
    timeouts.build_lock,
    meeting.nodes_never_met,
    network.versions_differ,
    network.nccl_head_count,
    network.rdma_fault,
    network.gloo_cannot_connect,
    network.nccl_cannot_connect,
    network.sizes_clash,
    timeouts.monitor_fired,
    scheduler_and_kernel.launcher_raised,
)
# What is left when the live rules find no cause.
_GUESSES: Sequence[Rule] = (
    scheduler_and_kernel.kernel_log,
    timeouts.stood_apart,
    scheduler_and_kernel.peer_vanished,
    absent.absent_ranks,
    network.rdma_event,
    timeouts.first_transfer,
    timeouts.timed_out,
    unexplained.failed_somehow,
)
# For logs in which nothing reports a failure.
_UNREPORTED: Sequence[Rule] = (
    scheduler_and_kernel.kernel_log,
    scheduler_and_kernel.ends_on_lost_peer,
    last_output.mpi_abort,
    cut_short.in_a_traceback,
    cut_short.in_a_shutdown,
    cut_short.in_a_dump,
    unexplained.store_lost,
)


class _Run(NamedTuple):
    job: LoggedJob
    cause: Finding | None
    recovered: bool  # The job went on to train after that failure.


def judge(parsed: ParsedLog, recorded: Mapping[int, Sequence[GroupView]]) -> tuple[Report, JobSnapshot]:
    """The report on one job's logs and recorder dumps, and the ranks as they showed them."""
    notes = [_unread(parsed.cuts)] if parsed.cuts else []
    latest, *earlier = (_judged(run, recorded) for run in runs(parsed))
    failures = [run for run in (latest, *earlier) if run.cause]
    if not failures:
        if doubt := cut_short.at_work(latest.job):
            return Report(outcome="running", findings=[doubt, *notes]), latest.job.snapshot
        return Report(outcome="ok", findings=notes), latest.job.snapshot
    last = failures[0]
    assert last.cause
    since = takewhile(lambda run: run is not last, (latest, *earlier))
    if last.recovered or any(_shows_life(run.job) for run in since):
        warning = _as_warning(last.cause, "an earlier attempt failed, and the job recovered")
        return Report(outcome="ok", findings=[warning, *notes]), latest.job.snapshot
    # In a script of several launches, one may fail for lack of what an earlier one should have made.
    before = {
        _gist(run.cause): run.cause for run in failures[1:] if run.cause and _gist(run.cause) != _gist(last.cause)
    }
    warnings = [_as_warning(cause, "an earlier run in this log failed too") for cause in reversed(before.values())]
    typos = env_typos.misspelt({one["name"] for one in parsed.all(Kind.VARIABLE)}).findings
    return Report(outcome="failed", findings=[last.cause, *warnings[:MAX_EARLIER], *typos, *notes]), last.job.snapshot


def _judged(run: ParsedLog, recorded: Mapping[int, Sequence[GroupView]]) -> _Run:
    recovered = recovery.recovered(run)
    job = LoggedJob(_until_last_failure(run) if recovered else run, recorded)
    cause = _cause(job)
    if cause:
        cause = structs.replace(cause, locations=cause.locations or places_in_cut_tracebacks(job))
        cause = last_output.with_error_before_a_hang(cause, job)
    if (told := scheduler_and_kernel.own_verdict(job)) and not (cause and cause.code is told.code and cause.ranks):
        cause = told
    return _Run(job, cause, recovered)


def _shows_life(job: LoggedJob) -> bool:
    return job.life.ever_finished or len(job.log.all(Kind.PROGRESS)) >= recovery.ENOUGH_PROGRESS


def _gist(cause: Finding) -> object:
    return cause.code, *((place.file, place.line) for place in cause.locations[:1])


def _as_warning(cause: Finding, lead: str) -> Finding:
    return structs.replace(cause, summary=f"{lead}: {cause.summary}", severity=Severity.WARNING)


def _cause(job: LoggedJob) -> Finding | None:
    if found := _first(job, _OUTRIGHT) or (None if job.own_faults else _first(job, _BETWEEN_RANKS)):
        return found
    if stopped := interruptions.interrupted(job):
        hang = timeouts.first_transfer(job) or interruptions.hung_before(job, stopped)
        return hang or interruptions.in_case_it_hung(job, stopped)
    if not job.failed:
        found = ranks.standstill(job) if job.recorded else None
        return found or _first(job, _UNREPORTED)
    return ranks.failure(job) or _first(job, _GUESSES) or unexplained.in_communication(job)


def _first(job: LoggedJob, rules: Iterable[Rule]) -> Finding | None:
    return next(filter(None, (rule(job) for rule in rules)), None)


def _until_last_failure(parsed: ParsedLog) -> ParsedLog:
    failures = sorted(parsed.all(Kind.WORKER_FAILED, *recovery.FINAL), key=lambda one: one.place.line)
    last = {one.place.file: one.place.line for one in failures}
    for trace in parsed.traces:  # torch.multiprocessing.spawn prints the traceback after its word of the failure.
        if trace.start - 1 == last.get(trace.place.file):
            last[trace.place.file] = trace.place.line
    matches = {
        kind: [one for one in found if kind is Kind.SUMMARY_ROW or one.place.line <= last.get(one.place.file, 0)]
        for kind, found in parsed.matches.items()
    }
    traces = [trace for trace in parsed.traces if trace.place.line <= last.get(trace.place.file, 0)]
    return structs.replace(parsed, matches=matches, traces=traces)


def _unread(cuts: Sequence[str]) -> Finding:
    summary = "part of the input was not read"
    return Finding(code=Code.WATCH_DEGRADED, severity=Severity.NOTE, summary=summary, evidence=cuts, fix="")
