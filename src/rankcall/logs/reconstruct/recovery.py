"""Tells the messages that a job outlived from those that it died of."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import structs

from rankcall.logs.model import Kind, Match, ParsedLog, Place, Trace
from rankcall.logs.reconstruct.raised import is_launchers
from rankcall.model.stacks import passes_through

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
_WATCHDOG = (Kind.WORK, Kind.WORK_FAILED)
FAILURES = (*FINAL, *_WATCHDOG, Kind.WORKER_FAILED, Kind.WATCHDOG_STUCK, Kind.OOM_KILL, Kind.SHELL_SAW_SIGNAL)
# What healthy jobs print too, as they retry or fall back.
_PASSING = (
    Kind.SSH_FAILED,
    Kind.BAD_SETTING,
    Kind.NO_PROGRAM,
    Kind.SHELL_ERROR,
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
    Kind.STORE_LOST,
    Kind.WORK_FAILED,
    Kind.LAST_WORDS,
    Kind.SHELL_SAW_SIGNAL,
    Kind.OOM_KILL,
    Kind.KERNEL_KILL,
    Kind.GPU_FAULT,
    Kind.OWN_VERDICT,
)
# Their errors are printed and end nothing. torchrun logs a failed exit barrier and still succeeds.
_HARMLESS = re.compile(r":(?:_exit_barrier|__del__|_run_finalizers|_exitfunc)$|multiprocessing/resource_tracker\.py:")
_IN_A_THREAD = re.compile(r"/threading\.py:_bootstrap_inner")
ENOUGH_PROGRESS = 3  # Lines. The other ranks may print one or two before they feel a failure.


class Life:
    """Answers whether the job went on after a line."""

    def __init__(self, parsed: ParsedLog) -> None:
        succeeded = [] if parsed.first(Kind.SOME_WORKER_FAILED) else [Kind.WORKER_SUCCEEDED]
        self._progress = _last_lines(parsed.all(Kind.PROGRESS))
        self._finished = _last_lines(parsed.all(Kind.FINISHED, *succeeded))
        self.ever_finished = bool(self._finished)

    def began(self, place: Place) -> bool:
        """Whether there was progress before this line."""
        return self._progress.get(place.file, [place.line])[0] < place.line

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
    given_up = all(life.progressed(one.place) and life.finished(one.place) for one in parsed.all(*FINAL))
    restarted = [place for place in last.values() if life.went_on(place)]
    failed_again = any(not life.went_on(one.place) for one in parsed.all(Kind.WORK) if one.place.file in last)
    return bool(restarted) and given_up and not failed_again


def without_outlived(parsed: ParsedLog) -> ParsedLog:
    """Drops caught exceptions and retried connections."""
    life = Life(parsed)
    matches = {
        kind: [one for one in found if kind not in _PASSING or not life.went_on(one.place)]
        for kind, found in parsed.matches.items()
    }
    if _only_complained_at_exit(parsed):
        matches[Kind.WORK] = matches[Kind.WORK_FAILED] = []
    if end := _end_of_a_tidy_job(parsed, life):
        for kind in (Kind.CANCELLED, Kind.TASK_ENDED):
            matches[kind] = [one for one in parsed.all(kind) if not one.place.follows(end)]
    failed = any(matches.get(kind) for kind in FAILURES)
    if not failed:  # It may be a helper process's, as the job exits.
        matches[Kind.LAST_WORDS] = [one for one in matches.get(Kind.LAST_WORDS, []) if not one["at_exit"]]
    return structs.replace(parsed, matches=matches, traces=_fatal_traces(parsed, life, failed))


def _end_of_a_tidy_job(parsed: ParsedLog, life: Life) -> Place | None:
    """Where the training ended, if Slurm then cancelled only steps that ran beside it, such as a monitor or Ray."""
    cancelled = parsed.all(Kind.CANCELLED)
    if not cancelled or any(one["what"] != "STEP" or one["why"] for one in cancelled):
        return None
    if any(one["status"] for one in parsed.all(Kind.TASK_ENDED)):
        return None
    return next((one.place for one in parsed.all(Kind.FINISHED) if not life.progressed(one.place)), None)


def _only_complained_at_exit(parsed: ParsedLog) -> bool:
    """As ranks exit after their training, NCCL may report errors that end nothing."""
    finished, works = parsed.all(Kind.FINISHED), parsed.all(*_WATCHDOG)
    if not works or parsed.first(*(kind for kind in FAILURES if kind not in _WATCHDOG), Kind.LAST_WORDS):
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
        if (trace.is_ctrl_c or not passes_through(trace.stack, _HARMLESS))
        # A thread's error that the main thread raises again keeps the thread's frames.
        and (trace.is_ctrl_c or trace.reaches_entry or not passes_through(trace.stack, _IN_A_THREAD))
        and not _lost_its_parent(trace)
        and (trace.reaches_entry or not trace.stack or survived[speaker(trace), tuple(trace.stack)] < 2)
    ]
    if not failed:
        # An error that ends a job of Ray's is raised again in its driver.
        traces = [trace for trace in traces if not trace.place.actor]
        return [trace for trace in traces if _ends_the_log(trace, life, parsed.ends[trace.place.file])]
    fatal = [trace.kind in ("fatal", "collective", "dump") or not life.went_on(trace.place) for trace in traces]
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
    # An excerpt may begin at an error's last line.
    reach = 40 if trace.place.line < 20 else 8 if trace.kind == "bare" else 20 if life.began(trace.place) else 40
    return uncaught or trace.kind in ("fatal", "dump") or end - trace.place.line < reach
