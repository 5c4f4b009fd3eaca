"""Who waits for whom: a snapshot indexed by process group. The hang rules all start from here."""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from rankcall.diagnose.secondary_failures import has_failed, is_bystander, said
from rankcall.model import backends, words
from rankcall.model.calls import CHANNELS, Call, GroupView, Shapes
from rankcall.model.ranks import JobSnapshot, RankView

FORMING = Call(op="new_group")
DESTROY = "destroy_process_group"  # It may wait for the other ranks, but a rank that is in it needs nothing of them.
_OVERRUN = re.compile(r"op\.preamble\.length <= op\.nbytes")  # Gloo's own words (tcp/pair.cc).


class Missing(NamedTuple):
    """The ranks that a call is waiting for."""

    behind: Sequence[int] = ()  # Known not to have made their side of it.
    unsure: Sequence[int] = ()  # Not known either way.


class Group:
    """A process group as all its members see it."""

    def __init__(self, first: GroupView, views: dict[int, RankView]) -> None:
        self.first = first
        self.backend = backends.of(first.backend)
        self.views = views
        self.sides: dict[int, GroupView] = {}
        self._missing: dict[int, Missing] = {}

    @cached_property
    def members(self) -> list[int]:
        return list(self.first.ranks()) or sorted(self.sides)

    @cached_property
    def forms(self) -> set[tuple[int, str, Shapes, Shapes, str]]:
        """Each distinct collective that some member shows, with its number."""
        calls = (call for side in self.sides.values() for call in side.calls if call.number)
        return {(call.number, call.op, call.inputs, call.outputs, call.dtype) for call in calls}

    @cached_property
    def _anyone(self) -> Missing:
        return Missing(unsure=self.members)

    @property
    def is_default(self) -> bool:
        return self.first.purpose == "default_pg" or (self.first.name == "0" and not self.first.purpose)

    @property
    def title(self) -> str:
        if self.is_default:
            return "the default group"
        name = self.first.purpose if self.first.purpose not in ("", "undefined") else self.first.name[:8]
        return f"group {name} ({words.ranks(self.members)})"

    def missing(self, rank: int, call: Call) -> Missing:
        if call is not FORMING and not call.number:
            return self._missing_peer(rank, call)
        if call.number not in self._missing:
            reached = [(member, self._has_reached(member, call.number)) for member in self.members]
            behind = [member for member, answer in reached if answer is False]
            self._missing[call.number] = Missing(behind, [member for member, answer in reached if answer is None])
        return self._missing[call.number]

    def _has_reached(self, member: int, number: int) -> bool | None:
        """Whether a member has issued this collective or, for number 0, begun to make the group."""
        side, view = self.sides.get(member), self.views.get(member)
        if view is not None and view.activity == "stopped":  # Even a call that it has issued cannot go on.
            return None
        if side is not None and side.issued is not None and side.issued >= number:
            return True
        if view is None:
            return None
        if number == 0:
            # Ranks that have run different numbers of scripts count the default group's lives differently.
            if side is not None or (self.is_default and any(group.forming for group in view.groups)):
                return True
            return None if view.stale and not view.ending else False
        unknown = side is None or view.stale or view.graphs or (side.issued is None and not side.forming)
        return None if unknown else False

    def _missing_peer(self, rank: int, call: Call) -> Missing:
        if call.peer is None:
            return self._anyone
        mine, theirs = self.sides[rank], self.sides.get(call.peer)
        if theirs is None or self.views[call.peer].stale or (theirs.issued is None and not theirs.forming):
            return Missing(unsure=[call.peer])
        opposite = "recv" if call.op == "send" else "send"
        channel = call.tag % CHANNELS
        for other in theirs.calls:
            posted = other.op == opposite and not other.done and other.peer in (rank, None)
            if posted and other.tag % CHANNELS == channel:
                return Missing()
        # What the peer has finished is on its way, unless this rank has finished it too or an earlier call takes it.
        earlier = sum(other == call for other in takewhile(lambda other: other is not call, mine.calls))
        taken = _finished(mine, call.op, [call.peer], channel) + earlier
        is_counted = mine.traffic_known == theirs.traffic_known
        on_its_way = is_counted and _finished(theirs, opposite, (rank, None), channel) > taken
        return Missing(unsure=[call.peer]) if on_its_way else Missing(behind=[call.peer])


def _finished(side: GroupView, op: str, peers: Sequence[int | None], channel: int) -> int:
    rows = (row for row in side.traffic if row.peer in peers and row.channel == channel)
    return sum(row.sent if op == "send" else row.received for row in rows)


class Wait(NamedTuple):
    group: Group
    call: Call


class Waits:
    def __init__(self, snapshot: JobSnapshot) -> None:
        self.snapshot = snapshot
        self.views = {view.rank: view for view in snapshot.ranks}
        self.groups: dict[tuple[str, str, str], Group] = {}
        self.of: dict[int, list[Wait]] = {}  # Each waiting rank, and the calls that it may be waiting for.
        for view in snapshot.ranks:
            for group in view.groups:
                if group.name:
                    if (key := group.key) not in self.groups:
                        self.groups[key] = Group(group, self.views)
                    self.groups[key].sides[view.rank] = group
            if has_failed(view):
                if is_bystander(view) or is_overrun(view):
                    self.of[view.rank] = self.given_up(view)
            elif not view.ending and not view.leaving and view.activity != "stopped":
                waits = list(self._under_way(view))
                if _is_waiting(view, waits):
                    self.of[view.rank] = waits

    def _under_way(self, view: RankView) -> Iterator[Wait]:
        transfers = [thread.transfer for thread in view.threads if thread.transfer]
        inside = sum(bool(thread.inside) for thread in view.threads)
        for place, side in enumerate(view.groups):
            if not (group := self.groups.get(side.key)):
                continue
            if side.forming and (inside > len(transfers) or not view.threads):
                yield Wait(group, FORMING)
            every = group.backend.cpu_runs_ahead or not view.threads
            in_collective = every or not transfers or inside > len(transfers)
            for index, call in enumerate(side.calls):
                # Gloo does not tell when a send or recv is done, so only one that a thread waits for counts.
                if not call.done and (in_collective if call.number else (place, index) in transfers or every):
                    yield Wait(group, call)

    def given_up(self, view: RankView) -> list[Wait]:
        """Gloo counts a collective that failed as done, so a failed rank's latest one in each group is a candidate."""
        waits: list[Wait] = []
        for side in view.groups:
            if group := self.groups.get(side.key):
                finished = [call for call in side.calls if call.number and call.done]
                latest = finished[-1:] if group.backend.failed_call_counts_as_done or view.raised else []
                calls = [FORMING] if side.forming else [call for call in side.calls if not call.done] or latest
                waits += (Wait(group, call) for call in calls)
        return waits


def _is_waiting(view: RankView, waits: Sequence[Wait]) -> bool:
    if view.stale:
        return False
    if any(thread.inside and (waits or thread.inside not in ("backward", DESTROY)) for thread in view.threads):
        return True
    if not waits and any(
        thread.inside == "backward" for thread in view.threads
    ):  # With no recorder, only rest tells a wait.
        return view.activity == "idle" and all(group.issued is None for group in view.groups)
    # On a GPU the CPU runs ahead, and spins at the next synchronisation.
    return any(wait.group.backend.cpu_runs_ahead or view.activity != "working" for wait in waits)


def is_overrun(view: RankView) -> bool:
    """Whether Gloo aborted a rank that received more than its call had room for."""
    return bool(view.abort and view.abort.overrun) or _OVERRUN.search(said(view)) is not None


def has_left(view: RankView) -> bool:
    """Whether a rank has ended, or is about to, with no sign of a failure."""
    if view.raised or view.last_words or view.abort:
        return False
    return view.ending.status == 0 and not view.ending.signal and not view.ending.ours if view.ending else view.leaving
