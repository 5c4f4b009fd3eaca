"""Lays out the ranks for the page: a grid by node, timelines of collectives, and folded stacks."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from rankcall.model.calls import Call, Frame, GroupView
from rankcall.model.finding import Report
from rankcall.model.measurements import Measurements
from rankcall.model.plan import Plan
from rankcall.model.ranks import JobSnapshot, RankView

MAX_CELLS = 16_384
MAX_GROUPS = 6
MAX_ROWS = 12
BEFORE, AFTER = 5, 2  # Collectives shown on each side of the parting.

STATES = {
    "fault": "at fault",
    "failed": "failed",
    "stopped": "stopped by its launcher",
    "alive": "no failure seen",
    "done": "exited with status 0",
    "silent": "nothing known",
}
# Sizes differ between ranks by design in these.
_UNEVEN = ("all_to_all", "alltoall", "gather", "scatter", "coalesced")


class Node(NamedTuple):
    host: str
    at_fault: bool
    cells: list[tuple[int, str]]  # A rank and its state.


class Timeline(NamedTuple):
    title: str
    numbers: list[int]
    parted: int | None
    rows: list[tuple[list[int], list[tuple[str, str, str]]]]  # Ranks, and for each number: op, size, state.
    hidden: int


class Fold(NamedTuple):
    ranks: list[int]
    headline: str
    frames: Sequence[Frame]  # Outermost first, as Python prints them.


def grid(
    report: Report, snapshot: JobSnapshot | None, plan: Plan | None, measurements: Measurements | None
) -> list[Node]:
    cause = next((finding for finding in report.findings if finding.is_error), None)
    guilty, guilty_hosts = (set(cause.ranks), set(cause.nodes)) if cause else (set(), set())
    views = {view.rank: view for view in (snapshot.ranks if snapshot else ()) if view.rank >= 0}
    hosts = dict.fromkeys(range(min(snapshot.world, MAX_CELLS) if snapshot else 0), "")
    hosts |= {rank: view.host for rank, view in views.items()}
    hosts |= {rank: absence.host for absence in (snapshot.absent if snapshot else ()) for rank in absence.ranks}
    hosts |= {device.rank: device.node for device in (measurements.placement if measurements else ())}
    hosts |= {rank: member.host for member in (plan.members if plan else ()) for rank in member.ranks[:MAX_CELLS]}
    unseen = "done" if report.outcome == "ok" and (plan or measurements) else "alive" if measurements else "silent"
    by_host: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for rank in sorted(hosts)[:MAX_CELLS]:
        state = "fault" if rank in guilty else _state(views[rank]) if rank in views else unseen
        by_host[hosts[rank]].append((rank, state))
    return [Node(host, host in guilty_hosts, cells) for host, cells in by_host.items()]


def _state(view: RankView) -> str:
    if view.raised or (view.ending and view.ending.failed and not view.ending.ours):
        return "failed"
    if view.ending:
        return "stopped" if view.ending.ours else "done"
    return "alive"


def timelines(views: Sequence[RankView]) -> list[Timeline]:
    """One for each process group, those in which the ranks parted first."""
    sides: dict[object, dict[int, GroupView]] = defaultdict(dict)
    for view in views:
        for group in view.groups:
            sides[group.key][view.rank] = group
    found = [timeline for by_rank in sides.values() if (timeline := _timeline(by_rank))]
    return sorted(found, key=lambda timeline: timeline.parted is None)[:MAX_GROUPS]


def _timeline(by_rank: dict[int, GroupView]) -> Timeline | None:
    calls = {rank: {call.number: call for call in group.calls if call.number} for rank, group in by_rank.items()}
    numbers = sorted({number for own in calls.values() for number in own})
    if not numbers:
        return None
    lowest = min((group.issued for group in by_rank.values() if group.issued is not None), default=numbers[-1])
    issued: dict[int, set[object]] = defaultdict(set)
    for own in calls.values():
        for number, call in own.items():
            issued[number].add((call.op, "" if call.op.startswith(_UNEVEN) else _size(call)))
    parted = next((number for number in numbers if len(issued[number]) > 1 or number > lowest), None)
    centre = numbers.index(parted) if parted else len(numbers) - 1
    numbers = numbers[max(0, centre - BEFORE) : centre + AFTER + 1]
    alike: dict[tuple[tuple[str, str, str], ...], list[int]] = defaultdict(list)
    for rank, group in by_rank.items():
        alike[tuple(_cell(group, calls[rank].get(number), number) for number in numbers)].append(rank)
    rows = sorted(((ranks, list(cells)) for cells, ranks in alike.items()), key=lambda row: len(row[0]))
    group = next(iter(by_rank.values()))
    title = f"{'The default group' if group.name == '0' else f'Group {group.name}'} ({group.backend})"
    return Timeline(title, numbers, parted, rows[:MAX_ROWS], sum(len(ranks) for ranks, _ in rows[MAX_ROWS:]))


def _cell(group: GroupView, call: Call | None, number: int) -> tuple[str, str, str]:
    if call:
        return call.op, _size(call), "finished" if call.done else "waiting"
    return ("not issued", "", "absent") if group.issued is not None and number > group.issued else ("", "", "unknown")


def _size(call: Call) -> str:
    shapes = call.inputs or call.outputs
    return f"{sum(map(math.prod, shapes)):,} {call.dtype or 'elements'}" if shapes else ""


def folds(views: Sequence[RankView]) -> list[Fold]:
    """Ranks that stand at the same lines share a fold. The rarest come first, since the odd rank out is the clue."""
    alike: dict[object, Fold] = {}
    for view in views:
        waiting = next((call for group in view.groups for call in group.calls if not call.done and call.stack), None)
        if view.raised:
            stack, headline = view.raised.stack, f"{view.raised.type}: {view.raised.message}"
        elif waiting:
            stack, headline = waiting.stack, f"waits in {waiting.op}"
        else:
            stack, headline = view.stack, view.stack[0].function if view.stack else ""
        if stack:
            lines = tuple((frame.file.rpartition("/")[2], frame.line) for frame in stack)
            key = view.raised and view.raised.type, lines
            alike.setdefault(key, Fold([], headline, stack[::-1])).ranks.extend([view.rank] * (view.rank >= 0))
    return sorted(alike.values(), key=lambda fold: len(fold.ranks))[: 2 * MAX_ROWS]
