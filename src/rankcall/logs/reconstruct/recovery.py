"""Tells the messages that a job outlived from those that it died of."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from msgspec import structs

from rankcall.logs.model import Kind, Match, ParsedLog, Place, Trace
from rankcall.logs.reconstruct.snapshot import is_launchers
from rankcall.logs.reconstruct.topology import RECORDED_AFTER, Row, summary_rows

# After these the launcher or the scheduler has given up.
FINAL = (
    Kind.SUMMARY,
    Kind.SOME_WORKER_FAILED,
    Kind.COMMAND_FAILED,
    Kind.SIGNALLED,
    Kind.TASK_ENDED,
    Kind.CANCELLED,
    Kind.NODE_FAILED,
)
FAILURES = (*FINAL, Kind.WORKER_FAILED, Kind.WORK, Kind.WATCHDOG_STUCK, Kind.OOM_KILL, Kind.SHELL_SAW_SIGNAL)
# What healthy jobs print too, as they retry or fall back.
_PASSING = (
    Kind.SSH_FAILED,
    Kind.BAD_SETTING,
    Kind.PORT_TAKEN,
    Kind.NAME_UNKNOWN,
    Kind.DIAL_FAILED,
    Kind.RDMA_FAILED,
    Kind.RDMA_EVENT,
    Kind.NCCL_DIAL_FAILED,
    Kind.NCCL_GIBBERISH,
    Kind.GLOO_DIAL_FAILED,
    Kind.RENDEZVOUS_LOST,
    Kind.PEER_GONE,
    Kind.LAST_WORDS,
    Kind.SHELL_SAW_SIGNAL,
    Kind.OOM_KILL,
    Kind.KERNEL_KILL,
    Kind.GPU_FAULT,
    Kind.OWN_VERDICT,
)
_LASTING = (Kind.VARIABLE, Kind.PROGRESS, Kind.FINISHED, Kind.HOST, Kind.SETTING, Kind.NCCL_ADDRESS, Kind.NCCL_ROUTE)
_RUN_ENDS = (Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED, Kind.COMMAND_FAILED, Kind.SIGNALLED)
_HARMLESS = {"_exit_barrier", "__del__"}  # torchrun logs a failed exit barrier and still succeeds.
_CLOCK = re.compile(r"\[?[IWE]?(\d{4}(?:-\d\d-\d\d)? \d\d:\d\d:\d\d)")  # How a launcher's line begins.
ENOUGH_PROGRESS = 3  # Lines. The other ranks may print one or two before they feel a failure.


class Life:
    """Answers whether the job went on after a line."""

    def __init__(self, parsed: ParsedLog) -> None:
        succeeded = [] if parsed.first(Kind.SOME_WORKER_FAILED) else [Kind.WORKER_SUCCEEDED]
        self._progress = _last_lines(parsed.all(Kind.PROGRESS))
        self._finished = _last_lines(parsed.all(Kind.FINISHED, *succeeded))
        self.ever_finished = bool(self._finished)

    def progressed(self, place: Place, lines: int = ENOUGH_PROGRESS) -> bool:
        last = self._progress.get(place.file, [])
        return len(last) >= lines and last[-lines] > place.line

    def finished(self, place: Place) -> bool:
        return self._finished.get(place.file, [0])[-1] > place.line

    def went_on(self, place: Place) -> bool:
        return self.progressed(place) or self.finished(place)


def _last_lines(matches: Iterable[Match]) -> dict[str, list[int]]:
    lines: dict[str, list[int]] = defaultdict(list)
    for match in matches:
        lines[match.place.file].append(match.place.line)
    return lines


def recovered(parsed: ParsedLog) -> bool:
    """Whether every failure was followed by a restart, or by another run in the same file, that trained."""
    life = Life(parsed)
    failures = parsed.all(Kind.WORKER_FAILED, *FINAL)
    last = {one.place.file: one.place for one in sorted(failures, key=lambda one: one.place.line)}
    starts = [start for start in _later_starts(parsed) if life.progressed(start)]
    given_up = all(
        (life.progressed(one.place) and life.finished(one.place)) or any(start.follows(one.place) for start in starts)
        for one in parsed.all(*FINAL)
    )
    restarted = [place for place in last.values() if life.went_on(place)]
    failed_again = any(not life.went_on(one.place) for one in parsed.all(Kind.WORK) if one.place.file in last)
    return bool(restarted) and given_up and not failed_again


def without_outlived(parsed: ParsedLog) -> ParsedLog:
    """Drops caught exceptions, retried connections, and all but the last of the attempts and runs that failed."""
    parsed = _last_attempt(parsed)
    life = Life(parsed)
    matches = {
        kind: [one for one in found if kind not in _PASSING or not life.went_on(one.place)]
        for kind, found in parsed.matches.items()
    }
    if _only_complained_at_exit(parsed):
        matches[Kind.WORK] = []
    failed = any(matches.get(kind) for kind in FAILURES)
    return structs.replace(parsed, matches=matches, traces=_fatal_traces(parsed, life, failed))


def _only_complained_at_exit(parsed: ParsedLog) -> bool:
    """As ranks exit after their training, NCCL may report errors that end nothing."""
    finished, works = parsed.all(Kind.FINISHED), parsed.all(Kind.WORK)
    if not works or parsed.first(*(kind for kind in FAILURES if kind is not Kind.WORK), Kind.LAST_WORDS):
        return False
    return all("timeout" not in one["what"] and any(one.place.follows(end.place) for end in finished) for one in works)


def _fatal_traces(parsed: ParsedLog, life: Life, failed: bool) -> list[Trace]:
    def speaker(trace: Trace) -> object:
        return trace.place.source, trace.place.rank

    # What a job has caught and survived before, it catches again.
    survived = Counter((speaker(trace), tuple(trace.stack)) for trace in parsed.traces if life.went_on(trace.place))
    traces = [
        trace
        for trace in parsed.traces
        if (trace.is_ctrl_c or not _HARMLESS.intersection(frame.function for frame in trace.stack))
        and not _lost_its_parent(trace)
        and (trace.reaches_entry or not trace.stack or survived[speaker(trace), tuple(trace.stack)] < 2)
    ]
    if not failed:
        # An error that ends a job of Ray's is raised again in its driver.
        traces = [trace for trace in traces if not trace.place.actor]
        return [trace for trace in traces if _ends_the_log(trace, life, parsed.ends[trace.place.file])]
    fatal = [trace.kind in ("fatal", "collective") or not life.went_on(trace.place) for trace in traces]
    # Other ranks may print progress for a while after one has raised. Its last traceback is then why it exited.
    exits = parsed.all(Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED, Kind.TASK_ENDED)
    exited = {one.place.source for one in exits if (one.number("status") or 0) > 0}
    explained = {speaker(trace) for trace, yes in zip(traces, fatal, strict=True) if yes and not is_launchers(trace)}
    for index, trace in reversed(list(enumerate(traces))):
        hooked = trace.place.rank is not None and trace.reaches_entry
        if trace.kind == "traceback" and speaker(trace) not in explained and (hooked or trace.place.source in exited):
            fatal[index] = True
            explained.update([] if is_launchers(trace) else [speaker(trace)])
    return [trace for trace, yes in zip(traces, fatal, strict=True) if yes]


def _lost_its_parent(trace: Trace) -> bool:
    """A spawned process reads its task from its parent, and finds it cut short if the parent has died."""
    starting = any(frame.file.endswith("multiprocessing/spawn.py") for frame in trace.stack[:1])
    return starting and trace.raised is not None and trace.raised.type in ("_pickle.UnpicklingError", "EOFError")


def _ends_the_log(trace: Trace, life: Life, end: int) -> bool:
    """With no launcher's word for it, an exception is fatal only if the job shows no life after it."""
    uncaught = trace.reaches_entry or trace.is_ctrl_c
    if life.finished(trace.place) or life.progressed(trace.place, ENOUGH_PROGRESS if uncaught else 1):
        return False
    if not uncaught and trace.kind != "fatal" and trace.place.rank is None and life.ever_finished:
        return False
    return uncaught or trace.kind == "fatal" or end - trace.place.line < (8 if trace.kind == "bare" else 40)


def last_run(parsed: ParsedLog) -> ParsedLog | None:
    """The last of several runs that have written to one file; None if there is only one."""
    return _after(starts, parsed) if (starts := list(_later_starts(parsed))) else None


def _last_attempt(parsed: ParsedLog) -> ParsedLog:
    ends = [*_ends_of_earlier_attempts(parsed), *_ends_of_earlier_runs(parsed), *_starts_of_last_runs(parsed)]
    return _after(ends, parsed) if ends else parsed


def _after(ends: Iterable[Place], parsed: ParsedLog) -> ParsedLog:
    since: dict[tuple[str, str], int] = defaultdict(int)  # By file and source.
    for end in ends:
        since[end.file, end.source] = max(end.line, since[end.file, end.source])

    def current(place: Place, line: int) -> bool:
        return line > since.get((place.file, place.source), 0)

    matches = {
        kind: [one for one in found if kind in _LASTING or current(one.place, one.place.line)]
        for kind, found in parsed.matches.items()
    }
    traces = [trace for trace in parsed.traces if current(trace.place, trace.start or trace.place.line)]
    return structs.replace(parsed, matches=matches, traces=traces)


def _ends_of_earlier_attempts(parsed: ParsedLog) -> list[Place]:
    """torchrun prints `failed (exitcode` once for each attempt."""
    failures: dict[object, list[Place]] = defaultdict(list)
    for one in parsed.all(Kind.WORKER_FAILED):
        if one.place.pid:
            failures[one.place.file, one.place.source, one.place.pid].append(one.place)
    return [places[-2] for places in failures.values() if len(places) > 1]


def _ends_of_earlier_runs(parsed: ParsedLog) -> Iterator[Place]:
    """nohup and `>>` append. torchrun's summary ends a run, so a node that fails after its own has run again."""
    failures: dict[object, list[int]] = defaultdict(list)
    for one in parsed.all(Kind.WORKER_FAILED):
        failures[one.place.file, one.place.source, one.number("pid")].append(one.place.line)
    by_node: dict[tuple[str, str, str, int], list[Row]] = defaultdict(list)
    for row in summary_rows(parsed):
        if row.host and row.pid:
            by_node[row.place.file, row.place.source, row.host, row.rank - row.local_rank].append(row)
    for (file, source, _, _), rows in by_node.items():
        # Containers repeat each other's pids, so a failure after this node's last row is another node's.
        own = [line for pid in {row.pid for row in rows} for line in failures[file, source, pid]]
        last = max((line for line in own if line < rows[-1].place.line), default=0)
        for row in rows:
            if row.place.line < last:
                yield structs.replace(row.place, line=row.place.line + RECORDED_AFTER)


def _starts_of_last_runs(parsed: ParsedLog) -> list[Place]:
    """Where the last run that failed begins, in a file that several runs have written to."""
    ends = _last_lines(parsed.all(*_RUN_ENDS))
    return [start for start in _later_starts(parsed) if max(ends[start.file]) > start.line]


def _later_starts(parsed: ParsedLog) -> Iterator[Place]:
    """The lines at which a launcher starts after an earlier run has ended.

    The logs of two nodes, one after the other, look the same. Their times tell the cases apart. Where the launcher
    prints none, a later run is one that trains, in a file that shows one node only.
    """
    life = Life(parsed)
    one_node = all(row.rank == row.local_rank for row in summary_rows(parsed))
    ended: dict[tuple[str, str], str] = {}  # By file and source: the time of the latest end, or "" if it has none.
    for one in sorted(parsed.all(*_RUN_ENDS, Kind.RUN_START), key=lambda one: one.place.line):
        time = found[1] if (found := _CLOCK.match(one.text)) else ""
        key = one.place.file, one.place.source
        if one.kind is not Kind.RUN_START:
            ended[key] = time or ended.get(key, "")
        elif key in ended:
            timed = time and len(time) == len(ended[key])
            if time > ended[key] if timed else one_node and life.progressed(one.place):
                yield one.place
