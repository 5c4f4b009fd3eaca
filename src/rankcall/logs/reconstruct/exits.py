"""How each rank's process ended, as its launcher or scheduler tells it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankcall.logs.model import Kind, Match, ParsedLog, Place
from rankcall.logs.reconstruct.topology import Row, Topology, tasks
from rankcall.model.failures import Ending

# Linux's numbers, wherever the log is read.
_NAMES = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM"
_SIGNALS = dict(enumerate(_NAMES.split(), 1))
# strsignal's words, as srun and bash print them.
_DESCRIPTIONS = {
    "Killed": "SIGKILL",
    "Out Of Memory": "SIGKILL",
    "Aborted": "SIGABRT",
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
}
_STOPPED = Ending(signal="SIGTERM", ours=True)


class Exit(NamedTuple):
    place: Place
    rank: int | None  # None where the launcher does not say, as DeepSpeed's does not.
    ending: Ending
    host: str = ""
    pid: int | None = None


def signal_name(signal: str) -> str:
    return f"SIG{_SIGNALS.get(int(signal), signal)}" if signal.isdecimal() else signal


def ending(status: int | None, ours: bool = False) -> Ending:
    """Python gives a signal as -N, and a shell in between as 128+N."""
    if status is not None and (status < 0 or status - 128 in (4, 6, 7, 9, 11, 15)):
        return Ending(signal=signal_name(str(-status if status < 0 else status - 128)), ours=ours)
    return Ending(status=1 if status is None else status, ours=ours)


def exits(parsed: ParsedLog, topology: Topology) -> list[Exit]:
    """The launchers' word where there is any, else that of srun or the shell above them."""
    found = [*_elastic(parsed, topology), *_deepspeed(parsed, topology), *_at_exit_barrier(parsed, topology)]
    return found if any(one.ending.failed for one in found) else [*found, *_outer(parsed, topology)]


def _elastic(parsed: ParsedLog, topology: Topology) -> Iterator[Exit]:
    stopped: dict[object, set[int]] = defaultdict(set)  # By launcher.
    for one in parsed.all(Kind.STOPPING):
        stopped[one.place.source, one.place.pid].add(int(one["pid"]))
    signalled = {(one.place.source, int(one["pid"])) for one in parsed.all(Kind.STOPPING)}
    rows = {(row.place.source, row.pid): row for row in topology.rows}
    # torchrun says so when it follows its SIGTERM with SIGKILL. Without that, what killed the first rank killed these.
    struck = {one.place.source for one in parsed.all(Kind.WORKER_FAILED) if one.number("status") == -9}
    struck -= {one.place.source for one in parsed.all(Kind.UNRESPONSIVE)}
    for row in topology.rows:
        # Where a paste lacks the launcher's own lines, SIGTERM beside another failure is still the launcher's.
        ours = (row.place.source, row.pid) in signalled or (
            row.status == -15 and not stopped and len(topology.rows) > 1
        )
        ours = ours and not (row.status == -9 and row.place.source in struck)
        if row.status is not None:
            yield Exit(row.place, row.rank, ending(row.status, ours), row.host, row.pid)
    by_host: dict[object, list[Row]] = defaultdict(list)
    for row in topology.rows:
        by_host[row.place.source, row.host].append(row)
    per_node = min((row.rank - row.local_rank for row in topology.rows if row.rank > row.local_rank), default=0)
    for one in parsed.all(Kind.WORKER_FAILED):
        source, local_rank = one.place.source, one.number("local_rank")
        listed = rows.get((source, one.number("pid")))
        first = listed.rank - listed.local_rank if listed else topology.first_rank(source, local_rank or 0)
        rank = one.number("rank") if local_rank is None or first is None else first + local_rank
        if not listed:
            how = Ending(signal=signal_name(one["signal"])) if one["signal"] else ending(one.number("status"))
            yield Exit(one.place, rank, how, pid=one.number("pid"))
        if first is not None and local_rank is not None and one["pid"]:
            own_rows = by_host[source, listed.host] if listed else []
            count = topology.setting(source, "ranks") or (per_node if first == 0 and len(by_host) == 2 else 0)
            yield from _unlisted(one, first, count, own_rows, stopped[source, one.place.pid])


def _unlisted(failed: Match, first: int, count: int, rows: Sequence[Row], stopped: set[int]) -> Iterator[Exit]:
    """torchrun signals each worker that still runs and lists each that failed. The rest had exited with 0."""
    listed = {int(failed["local_rank"]), *(row.local_rank for row in rows)}
    others = stopped - {int(failed["pid"]), *(row.pid for row in rows)}
    count = min(1024, max(count, max(listed) + 1, len(listed) + len(others)))
    rest = [local_rank for local_rank in range(count) if local_rank not in listed]
    # Workers are started in order, so consecutive pids tell which of them were signalled.
    signalled = {pid - int(failed["pid"]) + int(failed["local_rank"]) for pid in others}
    for local_rank in rest:
        if len(others) >= len(rest) or (local_rank in signalled and signalled <= set(rest)):
            how = _STOPPED
        else:
            how = Ending(status=0) if rows and signalled <= set(rest) else Ending()
        yield Exit(failed.place, first + local_rank, how, rows[0].host if rows else "")


def _at_exit_barrier(parsed: ParsedLog, topology: Topology) -> Iterator[Exit]:
    """torchrun waits at that barrier only once all its workers have exited with 0."""
    failed = {one.place.source for one in parsed.all(Kind.WORKER_FAILED, Kind.SUMMARY, Kind.WORK)}
    for one in parsed.all(Kind.EXIT_BARRIER):
        if one.place.source not in failed:
            yield from (Exit(one.place, rank, Ending(status=0)) for rank in topology.ranks.get(one.place.source, ()))


def _deepspeed(parsed: ParsedLog, topology: Topology) -> Iterator[Exit]:
    pids: dict[str, set[int]] = defaultdict(set)
    for one in parsed.all(Kind.SPAWNED, Kind.KILLING, Kind.WORKER_SUCCEEDED):
        pids[one.place.source].add(int(one["pid"]))
    order = {source: {pid: index for index, pid in enumerate(sorted(own))} for source, own in pids.items()}
    for one in parsed.all(Kind.WORKER_SUCCEEDED):
        source = one.place.source
        if (first := topology.first_rank(source)) is not None and topology.setting(source, "ranks") == len(
            pids[source]
        ):
            yield Exit(one.place, first + order[source][int(one["pid"])], Ending(status=0))
    for one in parsed.all(Kind.SOME_WORKER_FAILED):
        alone = topology.first_rank(one.place.source) if topology.setting(one.place.source, "ranks") == 1 else None
        yield Exit(one.place, alone, ending(one.number("status")))


def _outer(parsed: ParsedLog, topology: Topology) -> Iterator[Exit]:
    cancelled = parsed.first(Kind.CANCELLED)
    ended = parsed.all(Kind.TASK_ENDED)
    for one in ended if topology.tasks_are_ranks else ():
        signal = _DESCRIPTIONS.get(one["how"].strip(), "")
        ours = not one["status"] and (not signal or bool(cancelled and one.place.follows(cancelled.place)))
        how = _STOPPED if ours else Ending(signal=signal) if signal else ending(one.number("status"))
        yield from (Exit(one.place, task, how, one["host"]) for task in tasks(one))
    # srun names every task that fails.
    if ended and topology.tasks_are_ranks and not cancelled and not parsed.first(Kind.NODE_FAILED):
        named = {task for one in ended for task in tasks(one)}
        silent = {place.task: place for place in parsed.speakers if place.task not in named}
        if parsed.first(Kind.PEER_GONE):
            yield from (Exit(place, task, Ending(status=0)) for task, place in silent.items() if task is not None)
    for one in () if ended else parsed.all(Kind.SHELL_SAW_SIGNAL, Kind.COMMAND_FAILED):
        signal = one["signal"] or _DESCRIPTIONS.get(one["how"], "")
        if not one["launcher"]:
            yield Exit(one.place, None, Ending(signal=signal) if signal else ending(one.number("status")))
