"""Finds the cause in logs. The ranks that a log shows are weighed by the rules of a live job, in `diagnose.crash`.

The rules in this package are for what only a log shows: the messages of other launchers, of schedulers and of NCCL.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import structs

from rankcall.diagnose.host import env_typos
from rankcall.logs.model import Kind, ParsedLog
from rankcall.logs.reconstruct import recovery
from rankcall.logs.reconstruct.job import LoggedJob
from rankcall.logs.rules import interruptions, network, ranks, scheduler_and_kernel, startup, timeouts
from rankcall.model.calls import GroupView
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Report, Severity
from rankcall.model.ranks import JobSnapshot

Rule = Callable[[LoggedJob], Finding | None]

# Messages that name their own cause.
_OUTRIGHT: Sequence[Rule] = (
    startup.refused_flag,
    startup.port_taken,
    startup.ssh_failed,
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
    startup.nodes_never_met,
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
    timeouts.absent_ranks,
    network.rdma_event,
    timeouts.first_transfer,
    scheduler_and_kernel.failed_somehow,
)


def judge(parsed: ParsedLog, recorded: Mapping[int, Sequence[GroupView]]) -> tuple[Report, JobSnapshot]:
    """The report on one job's logs and recorder dumps, and the ranks as they showed them."""
    notes = [_unread(parsed.cuts)] if parsed.cuts else []
    recovered = recovery.recovered(parsed)
    # A later run may have trained, and then failed with no word from its launcher.
    if recovered and (latest := recovery.last_run(parsed)) and _cause(LoggedJob(latest, recorded)):
        parsed, recovered = latest, False
    job = LoggedJob(_until_last_failure(parsed) if recovered else parsed, recorded)
    cause = _cause(job)
    if (told := scheduler_and_kernel.own_verdict(job)) and not (cause and cause.code is told.code and cause.ranks):
        cause = told
    if cause and recovered:
        earlier = structs.replace(cause, summary=f"an earlier attempt failed, and the job recovered: {cause.summary}")
        snapshot = LoggedJob(parsed, recorded).snapshot
        return Report(outcome="ok", findings=[earlier.at(Severity.WARNING), *notes]), snapshot
    if cause:
        typos = env_typos.misspelt({one["name"] for one in parsed.all(Kind.VARIABLE)}).findings
        return Report(outcome="failed", findings=[cause, *typos, *notes]), job.snapshot
    if doubt := timeouts.first_transfer(job):
        doubt = doubt.noting("The log ends there. That is a fault only if the job printed nothing more.")
        return Report(outcome="running", findings=[doubt.at(Severity.WARNING), *notes]), job.snapshot
    return Report(outcome="ok", findings=notes), job.snapshot


def _cause(job: LoggedJob) -> Finding | None:
    if found := _first(job, _OUTRIGHT) or (None if job.own_faults else _first(job, _BETWEEN_RANKS)):
        return found
    if stopped := interruptions.interrupted(job):
        return timeouts.first_transfer(job) or interruptions.hung_before(job, stopped) or stopped
    if not job.failed:
        found = ranks.standstill(job) if job.recorded else None
        return found or _first(job, (scheduler_and_kernel.kernel_log, scheduler_and_kernel.ends_on_lost_peer))
    return ranks.failure(job) or _first(job, _GUESSES) or timeouts.undecided(job)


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
