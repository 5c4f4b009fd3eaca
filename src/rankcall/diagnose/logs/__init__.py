"""Finds the cause in logs. The ranks that a log shows are weighed by the rules of a live job, in `diagnose.verdict`.

The rules in this package are for what only a log shows: the messages of other launchers, of schedulers and of NCCL.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import structs

from rankcall.diagnose import variables
from rankcall.diagnose.logs import live, mismatches, network, outcome, outside, stalls, starts
from rankcall.diagnose.logs.case import Case
from rankcall.model.calls import GroupView
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Report, Severity
from rankcall.model.logs import Kind, Transcript
from rankcall.model.ranks import Scene

Rule = Callable[[Case], Finding | None]

# Messages that name their own cause.
_OUTRIGHT: Sequence[Rule] = (
    starts.refused_setting,
    starts.port_taken,
    starts.ssh_failed,
    network.no_interface,
    network.p2p_refused,
    mismatches.impossible_count,
    mismatches.checked_mismatch,
    stalls.loader_timed_out,
    outside.out_of_memory,
    outside.node_failed,
    outside.gpu_fault,
)
# Errors in communication follow from any rank's crash, so these count only where no rank has a fault of its own.
_BETWEEN_RANKS: Sequence[Rule] = (
    starts.unusable_address,
    starts.nodes_disagree,
    stalls.build_lock,
    starts.nodes_never_met,
    network.versions_differ,
    network.nccl_head_count,
    network.rdma_fault,
    network.gloo_cannot_connect,
    network.nccl_cannot_connect,
    mismatches.sizes_clash,
)
# What is left when the live rules find no cause.
_GUESSES: Sequence[Rule] = (
    outside.kernel_log,
    mismatches.stood_apart,
    outside.peer_vanished,
    stalls.absent_ranks,
    network.rdma_event,
    stalls.first_transfer,
    outside.launcher_failed,
)


def judge(transcript: Transcript, recorded: Mapping[int, Sequence[GroupView]]) -> tuple[Report, Scene]:
    """The report on one job's logs and recorder dumps, and the ranks as they showed them."""
    notes = [_unread(transcript.cuts)] if transcript.cuts else []
    recovered = outcome.recovered(transcript)
    case = Case(_until_last_failure(transcript) if recovered else transcript, recorded)
    cause = _cause(case)
    if (told := outside.own_verdict(case)) and not (cause and cause.code is told.code and cause.ranks):
        cause = told
    if cause and recovered:
        earlier = structs.replace(cause, summary=f"an earlier attempt failed, and the job recovered: {cause.summary}")
        return Report(outcome="ok", findings=[earlier.at(Severity.WARNING), *notes]), Case(transcript, recorded).scene
    if cause:
        typos = variables.misspelt({one["name"] for one in transcript.all(Kind.VARIABLE)}).findings
        return Report(outcome="failed", findings=[cause, *typos, *notes]), case.scene
    if doubt := stalls.first_transfer(case):
        doubt = doubt.noting("The log ends there. That is a fault only if the job printed nothing more.")
        return Report(outcome="running", findings=[doubt.at(Severity.WARNING), *notes]), case.scene
    return Report(outcome="ok", findings=notes), case.scene


def _cause(case: Case) -> Finding | None:
    if found := _first(case, _OUTRIGHT) or (None if case.own_faults else _first(case, _BETWEEN_RANKS)):
        return found
    if stopped := outside.interrupted(case):
        return stalls.first_transfer(case) or stopped  # Users end a job that hangs.
    if not case.failed:
        return (live.standstill(case) if case.recorded else None) or outside.kernel_log(case)
    return live.failure(case) or _first(case, _GUESSES) or stalls.undecided(case)


def _first(case: Case, rules: Iterable[Rule]) -> Finding | None:
    return next(filter(None, (rule(case) for rule in rules)), None)


def _until_last_failure(transcript: Transcript) -> Transcript:
    failures = sorted(transcript.all(Kind.WORKER_FAILED, *outcome.FINAL), key=lambda one: one.place.line)
    last = {one.place.file: one.place.line for one in failures}
    sightings = {
        kind: [one for one in found if kind is Kind.SUMMARY_ROW or one.place.line <= last.get(one.place.file, 0)]
        for kind, found in transcript.sightings.items()
    }
    traces = [trace for trace in transcript.traces if trace.place.line <= last.get(trace.place.file, 0)]
    return structs.replace(transcript, sightings=sightings, traces=traces)


def _unread(cuts: Sequence[str]) -> Finding:
    summary = "part of the input was not read"
    return Finding(code=Code.WATCH_DEGRADED, severity=Severity.NOTE, summary=summary, evidence=cuts, fix="")
