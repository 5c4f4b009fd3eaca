"""Tells apart the runs that wrote to one file, one after another: restarts, a script's launches, appended output."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta

from msgspec import structs

from rankcall.logs.model import Kind, Match, ParsedLog, Place
from rankcall.logs.reconstruct.recovery import Life
from rankcall.logs.reconstruct.topology import RECORDED_AFTER, Row, summary_rows

MAX_RUNS = 8  # Of a file's runs, only the last ones are judged.
TOGETHER = 3  # Seconds. No launcher starts and fails again in less.
ONE_START = 120  # Seconds within which the nodes of one job usually start.

_RUN_ENDS = (Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED, Kind.COMMAND_FAILED, Kind.SIGNALLED)
# A script may print these once for all its launches.
_SHARED = (Kind.VARIABLE, Kind.HOST, Kind.SETTING)
_YEAR = timedelta(days=366)
_CLOCK = re.compile(r"\[?(?:[IWE]|\d{4}-)(\d\d)-?(\d\d) (\d\d):(\d\d):(\d\d)")  # How a launcher's line begins.


def runs(parsed: ParsedLog) -> Iterator[ParsedLog]:
    """The runs from the last to the first."""
    ends: dict[tuple[str, str], list[int]] = defaultdict(list)  # By file and source.
    for end in sorted(_boundaries(parsed), key=lambda place: place.line):
        ends[end.file, end.source].append(end.line)
    if not ends:
        yield parsed
        return
    for back in range(min(MAX_RUNS, 1 + max(map(len, ends.values())))):

        def within(place: Place, line: int, back: int = back) -> bool:
            later = sum(end >= line for end in ends.get((place.file, place.source), ())[-MAX_RUNS:])
            return later == back

        cut = {file: lines[-back] for (file, _), lines in ends.items() if 0 < back <= len(lines)}
        yield structs.replace(_only(within, parsed), ends={**parsed.ends, **cut})


def _only(within: Callable[[Place, int], bool], parsed: ParsedLog) -> ParsedLog:
    matches = {
        kind: [one for one in found if kind in _SHARED or within(one.place, one.place.line)]
        for kind, found in parsed.matches.items()
    }
    traces = [trace for trace in parsed.traces if within(trace.place, trace.start or trace.place.line)]
    return structs.replace(parsed, matches=matches, traces=traces)


def _boundaries(parsed: ParsedLog) -> list[Place]:
    """The last line of each run but the last. Where several signs mark one boundary, the latest is taken."""
    found = {*_ends_of_attempts(parsed), *_ends_of_reports(parsed), *_before_later_starts(parsed)}
    events = [one.place for one in parsed.all(*_RUN_ENDS, Kind.PROGRESS, Kind.FINISHED)]
    ordered = sorted([*((place, True) for place in found), *((place, False) for place in events)], key=_position)
    last: dict[object, Place | None] = {}
    kept: list[Place] = []
    for place, is_boundary in ordered:
        key = place.file, place.source
        if not is_boundary and (pending := last.get(key)):
            kept.append(pending)
        last[key] = place if is_boundary else None
    return [*kept, *filter(None, last.values())]


def _position(entry: tuple[Place, bool]) -> tuple[int, bool]:
    return entry[0].line, entry[1]


def _seconds_between(earlier: Match, later: Match) -> float | None:
    """None if a line has no time. torch's lines lack the year, so a leap year stands in for it."""
    times = [_CLOCK.match(one.text) for one in (earlier, later)]
    try:
        first, second = (datetime(2000, *map(int, time.groups())) for time in times if time)  # type: ignore[arg-type]
    except ValueError:  # No such date, or fewer than two times.
        return None
    return ((second - first + _YEAR / 2) % _YEAR - _YEAR / 2).total_seconds()  # January follows December.


def _ends_of_attempts(parsed: ParsedLog) -> list[Place]:
    """torchrun prints `failed (exitcode` once for each attempt."""
    failures: dict[object, list[Place]] = defaultdict(list)
    for one in parsed.all(Kind.WORKER_FAILED):
        if one.place.pid:
            failures[one.place.file, one.place.source, one.place.pid].append(one.place)
    return [place for places in failures.values() for place in places[:-1]]


def _ends_of_reports(parsed: ParsedLog) -> Iterator[Place]:
    """torchrun's summary ends a run, so a node that fails after its own has run again."""
    failures: dict[object, list[Match]] = defaultdict(list)
    for one in parsed.all(Kind.WORKER_FAILED):
        failures[one.place.file, one.place.source, one.number("pid")].append(one)
    by_node: dict[tuple[str, str, str, int], list[Row]] = defaultdict(list)
    for row in summary_rows(parsed):
        if row.host and row.pid:
            by_node[row.place.file, row.place.source, row.host, row.rank - row.local_rank].append(row)
    for (file, source, _, _), rows in by_node.items():
        # Containers repeat each other's pids, so a failure after this node's last row is another node's.
        own = [one for pid in {row.pid for row in rows} for one in failures[file, source, pid]]
        own = sorted((one for one in own if one.place.line < rows[-1].place.line), key=lambda one: one.place.line)
        for earlier, later in zip(own[-MAX_RUNS:], own[-MAX_RUNS:][1:], strict=False):
            between = [row.place for row in rows if earlier.place.line < row.place.line < later.place.line]
            gap = _seconds_between(earlier, later)
            # Launchers that share a node fail together, after the ranks of all have printed their errors.
            if between and (gap is None or abs(gap) >= TOGETHER or _raised_between(parsed, between[-1], later.place)):
                yield structs.replace(between[-1], line=between[-1].line + RECORDED_AFTER)
    # With no second summary, only training after the first shows that a later signal ended another run.
    life, signals = Life(parsed), parsed.all(Kind.SIGNALLED, Kind.CANCELLED)
    alone = len(by_node) == 1 and not parsed.first(Kind.TASK_ENDED)  # Other nodes may go on for a while.
    for rows in (rows for (*_, first), rows in by_node.items() if alone and not first):
        if life.progressed(end := rows[-1].place) and any(one.place.follows(end) for one in signals):
            yield structs.replace(end, line=end.line + RECORDED_AFTER)


def _raised_between(parsed: ParsedLog, start: Place, end: Place) -> bool:
    return any(trace.place.follows(start) and end.follows(trace.place) for trace in parsed.traces)


def _before_later_starts(parsed: ParsedLog) -> Iterator[Place]:
    """The lines before those at which a launcher starts after an earlier run.

    The logs of two nodes, one after the other, look the same. Their times tell the cases apart. Where the launcher
    prints none, a later run is one that trains, in a file that shows one node only.
    """
    life = Life(parsed)
    one_node = all(row.rank == row.local_rank for row in summary_rows(parsed))
    ended: dict[object, Match] = {}  # By file and source, the latest end.
    started: dict[object, Match] = {}
    for one in _in_order(parsed.all(*_RUN_ENDS, Kind.RUN_START)):
        key = one.place.file, one.place.source
        if one.kind is not Kind.RUN_START:
            ended[key] = one if _CLOCK.match(one.text) else ended.get(key, one)
            continue
        if key in ended:
            gap = _seconds_between(ended[key], one)
            is_later = gap > 0 if gap is not None else one_node and life.progressed(one.place)
        else:  # The earlier run succeeded, or ended with no word from its launcher.
            gap = _seconds_between(started[key], one) if key in started else None
            is_later = one_node and (gap or 0) > ONE_START and life.began(one.place)
        if is_later or one["anew"]:
            yield structs.replace(one.place, line=one.place.line - 1)
        started[key] = one


def _in_order(matches: Iterable[Match]) -> list[Match]:
    return sorted(matches, key=lambda one: one.place.line)
