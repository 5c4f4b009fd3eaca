"""Finds the call at which two sides of a mismatch most likely fell out of step, and puts it first in the finding."""

from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.hang import call_names, history, stack_parting
from rankcall.diagnose.hang.stack_parting import who
from rankcall.diagnose.hang.wait_graph import Group
from rankcall.diagnose.locations import locations
from rankcall.model.calls import Call
from rankcall.model.finding import Finding, Location
from rankcall.model.ranks import RankView
from rankcall.model.stacks import callback, user_frame

Side = Sequence[tuple[RankView, Call]]


def leading(found: Finding, group: Group, number: int, fewest: Side, most: Side) -> Finding:
    """`fewest` and `most` are the smallest and the largest side at collective `number`."""
    return (
        _earlier_call(found, group, number, fewest, most)
        or _callback(found, group, fewest, most)
        or _callback(found, group, most, fewest)
        or found
    )


def _earlier_call(found: Finding, group: Group, number: int, fewest: Side, most: Side) -> Finding | None:
    """An earlier call that one side made and the other did not."""
    shift = history.shift(group, (fewest[0][0].rank, most[0][0].rank), number)
    if shift is None:
        return None
    makers, others = (fewest, most) if shift.rank == fewest[0][0].rank else (most, fewest)
    places = locations(((view, shift.extra.stack) for view, _ in makers), "out of step since")
    if not places:
        return None
    name = call_names.name(makers[0][0], shift.extra)
    seen = (
        f"The ranks most likely fell out of step at collective #{shift.extra.number:,}: {who(makers)} called {name} "
        f"there and {who(others)} did not, so each later call has paired with the wrong one."
    )
    evidence = [seen, *found.evidence]
    return structs.replace(found, locations=[*places, *found.locations], evidence=evidence, fix=_fix(places[0]))


def _callback(found: Finding, group: Group, makers: Side, others: Side) -> Finding | None:
    """A call that one side makes from a trainer's callback, and that the other has never made."""
    stack = call_names.stack_of(*makers[0])
    method, line = callback(stack), user_frame(stack)
    if not method or not line or len(makers) > len(others) or callback(call_names.stack_of(*others[0])):
        return None
    if not history.never_called_from(group, others[0][0].rank, line):
        return None
    places = call_names.places(makers)
    seen = (
        f"The call of {who(makers)} comes from a callback's `{method.function}`{stack_parting.stage(makers[0][0])}. "
        f"No call from that line is known of {who(others)}."
    )
    return structs.replace(
        found,
        locations=sorted(found.locations, key=lambda place: place.rank != places[0].rank),
        evidence=[seen, *found.evidence],
        fix=f"{_fix(places[0])} If there is no such `if`, look for what takes one rank to that callback before the "
        "others, such as an early stop or the end of its data.",
    )


def _fix(place: Location) -> str:
    line = f"{place.file.rpartition('/')[2]}:{place.line}"
    return f"Have every rank make the call at {line}, or none of them: move it out of any `if` on the rank or its data."
