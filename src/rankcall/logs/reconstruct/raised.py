"""Gives each traceback in a log to the rank that printed it."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.crash.exceptions import gist
from rankcall.diagnose.remedies.signs import CHILD_DIED
from rankcall.diagnose.secondary_failures import is_bystanders_error
from rankcall.logs.model import Kind, Trace
from rankcall.logs.reconstruct.drafts import Draft, Drafts
from rankcall.logs.reconstruct.topology import RECORDED_AFTER
from rankcall.model.ranks import UNKNOWN_RANK
from rankcall.model.secrets import redact
from rankcall.model.stacks import passes_through

_LAUNCHER_ERROR = re.compile(
    r"ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|Rendezvous\w*Error|CalledProcessError"
)
_LAUNCHER_FILE = re.compile(
    r"torch/distributed/(?:launcher/api|run|launch)\.py|torch/distributed/elastic/(?:agent|rendezvous)/"
    r"|accelerate/commands/(?:launch|accelerate_cli)\.py|deepspeed/launcher/"
)
_IN_A_CHILD = re.compile(r"multiprocess(?:ing)?/(?:spawn\.py:spawn_main|process\.py:_bootstrap)")
# What a rank raises as the job is torn down around it.
_AFTERMATH = re.compile(
    r"CUDA error: (?!out of memory|uncorrectable)|killed by signal: (?:Terminated|Aborted)|\) exited unexpectedly"
    r"|^(?:BrokenPipe|ConnectionReset|ConnectionRefused|EOF)Error"
)
_OWN_DEVICE = re.compile(r"out of memory\..{0,60}?\bGPU (\d{1,2})[; ]")  # In the words of torch's allocator.
_OWN_RANK = re.compile(r"(?:did not receive grad for|communicator was aborted on) rank (\d{1,6})")


def is_launchers(trace: Trace) -> bool:
    """Whether a launcher raised this, and not a rank."""
    if trace.place.rank is not None:
        return False
    if any(_LAUNCHER_FILE.search(frame.file) for frame in trace.stack):
        return True
    name = trace.raised.type if trace.raised else ""
    return bool(_LAUNCHER_ERROR.search(name)) and ("CalledProcess" not in name or not trace.stack)


def add_traces(job: Drafts) -> None:
    recorded = {(row.place.file, row.place.line + RECORDED_AFTER): row.rank for row in job.topology.rows}
    for one in job.parsed.all(Kind.WORKER_FAILED):  # torch.multiprocessing.spawn quotes it on the next line.
        first = job.topology.first_rank(one.place.source)
        if one["spawned"] and first is not None:
            recorded[one.place.file, one.place.line + 1] = first + int(one["local_rank"])
    traces = [trace for trace in job.parsed.traces if not is_launchers(trace)]
    unprefixed = Counter(trace.place.source for trace in traces if trace.place.rank is None)
    killed = Counter(one.place.source for one in job.parsed.all(Kind.KILLING))  # DeepSpeed's ranks on a node.
    loose: dict[str, list[Trace]] = defaultdict(list)
    for trace in traces:
        rank = recorded.get((trace.place.file, trace.start), job.topology.rank(trace.place))
        if draft := job.of(_named_in(job, trace, unprefixed, killed) if rank is None else rank, trace.place):
            _take(job, draft, trace)
        else:
            loose[trace.place.source].append(trace)
    by_source = job.by_source()
    for source, unnamed in loose.items():
        _deal(job, unnamed, by_source.get(source, []))


def _named_in(job: Drafts, trace: Trace, unprefixed: Counter[str], killed: Counter[str]) -> int | None:
    """The rank behind a traceback without a prefix, if its message names that rank or its GPU."""
    message, source = trace.raised.message if trace.raised else "", trace.place.source
    if named := _OWN_RANK.search(message):  # It counts within a group, so the launcher must bear it out.
        draft = job.ranks.get(int(named[1]))
        return draft.rank if draft and draft.has_failed else None
    if not (named := _OWN_DEVICE.search(message)) or (first := job.topology.first_rank(source)) is None:
        return None
    device = int(named[1])
    if draft := job.ranks.get(first + device):
        # Every rank calls its GPU 0 if it sees only one, or if the script never chose a device.
        # The only traceback belongs to the rank that failed, whichever GPU it names.
        return draft.rank if draft.has_failed or (device and unprefixed[source] > 1) else None
    return first + device if 0 < device < killed[source] else None


def _take(job: Drafts, draft: Draft, trace: Trace) -> None:
    # After its watchdog has aborted the communicator, a rank raises whatever the unfinished data leads to.
    too_late = draft.timed_out and trace.place.follows(draft.timed_out)
    timeout = job.parsed.first(Kind.WORK)
    if timeout and "timeout" in timeout["what"] and trace.place.follows(timeout.place):
        too_late = too_late or bool(_AFTERMATH.search(str(trace.raised)))
        if too_late and not draft.timed_out and draft.ending and not draft.ending.ours:
            draft.ending = None
    # Libraries log exceptions that they catch. The one that nothing caught counts, unless it is a bystander's.
    fatal = trace.reaches_entry and not is_bystanders_error(trace.raised)
    if trace.raised and not too_late and (not draft.raised or (fatal and not draft.uncaught)):
        if fatal and draft.timed_out:  # It then hung as it shut down, and its own watchdog ended it.
            draft.timed_out, draft.last_words, draft.groups, draft.ending = None, [], [], None
            draft.hung_on_leaving = True
        draft.uncaught = trace.reaches_entry
        draft.raised = structs.replace(trace.raised, message=redact(trace.raised.message))
        job.order.append((trace.place.line, draft.rank))
    elif trace.kind == "collective":
        draft.stack = trace.stack
        draft.groups = [
            structs.replace(group, calls=[structs.replace(call, stack=trace.stack) for call in group.calls])
            for group in draft.groups
        ]
    else:
        draft.stack = draft.stack or trace.stack


def _deal(job: Drafts, traces: Sequence[Trace], drafts: Sequence[Draft]) -> None:
    """Gives tracebacks without a prefix to the ranks that failed, where that is no guess."""
    failed = [draft for draft in drafts if draft.own_ending]
    fatal = [trace for trace in traces if trace.kind == "fatal"]
    if len(signalled := [draft for draft in failed if draft.ending and draft.ending.signal]) == 1 and fatal:
        _take(job, signalled[0], fatal[0])
    # A rank says only that its worker process died. The worker has printed why.
    child = next((trace for trace in traces if trace.raised and passes_through(trace.stack, _IN_A_CHILD)), None)
    for draft in drafts:
        if child and child.raised and re.search(CHILD_DIED, str(draft.raised)):
            draft.raised = structs.replace(child.raised, message=redact(child.raised.message))
    timed_out = next((draft.timed_out for draft in drafts if draft.timed_out), None)
    known = {gist(draft.raised) for draft in drafts if draft.raised}
    raised = [
        trace
        for trace in traces
        if trace.raised and gist(trace.raised) not in known and not (timed_out and trace.place.follows(timed_out))
    ]
    takers = [draft for draft in failed if not draft.raised and draft.ending and draft.ending.status]
    if known and not takers:
        # The ranks' own errors are all accounted for. This one was caught, or is a child process's.
        raised = [trace for trace in raised if trace.kind == "traceback" and not _any_own_fault(drafts)]
    if len({gist(trace.raised) for trace in raised if trace.raised}) == 1 and 0 < len(takers) <= len(raised):
        for draft, trace in zip(takers, raised, strict=False):
            _take(job, draft, trace)
        # Others printed the same error before the launcher stopped them.
        stopped = [draft for draft in drafts if not draft.raised and draft.ending and draft.ending.ours]
        for draft in stopped if len(raised) == len(takers) + len(stopped) else ():
            _take(job, draft, raised[-1])
        return
    for trace in raised:
        job.unknown.append(Draft(UNKNOWN_RANK, trace.place))
        _take(job, job.unknown[-1], trace)
    for draft in takers if raised else ():
        draft.ending = None  # It raised one of them, and the log does not say which.


def _any_own_fault(drafts: Sequence[Draft]) -> bool:
    return any(not is_bystanders_error(draft.raised) for draft in drafts if draft.raised)
