"""Compares the ranks' whole sequences of collectives: where they first differ, and where one rank fell out of step."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from rankcall.diagnose.hang import call_names
from rankcall.diagnose.hang.wait_graph import Group
from rankcall.diagnose.locations import user_frame
from rankcall.model.calls import FIRST_FORM, Call, Form, Frame, History

MAX_SHIFT = 4  # Extra calls in a row. A collective of objects is two.


class Shift(NamedTuple):
    """Since `extra`, one rank's calls have paired with later ones of the other's."""

    rank: int
    extra: Call


def differing_numbers(group: Group, signature: Callable[[Form], Hashable]) -> list[int]:
    """For each rank, the first collective whose signature is not that of the first rank's, in ascending order."""
    letters: dict[Hashable, str] = {}
    sequences = set()
    for history in filter(None, (side.history for side in group.sides.values())):
        own = (letters.setdefault(signature(form), chr(FIRST_FORM + len(letters))) for form in history.forms)
        sequences.add((history.first, history.order.translate(dict(enumerate(own, FIRST_FORM)))))
    (start, reference), *others = sorted(sequences) or [(0, "")]
    numbers = set()
    for first, order in others:
        pairs = enumerate(zip(reference[first - start :], order, strict=False), first)
        numbers.add(next((number for number, (one, two) in pairs if one != two and " " not in (one, two)), 0))
    return sorted(numbers - {0})


def shift(group: Group, ranks: tuple[int, int], number: int) -> Shift | None:
    """The extra call of one of two ranks, if their calls from there up to `number` are the same but for that shift."""
    histories = [side.history for rank in ranks if (side := group.sides.get(rank)) and side.history]
    if len(histories) < 2:
        return None
    first = max(history.first for history in histories)
    one, other = _sites(histories[0], histories[1], first, number), _sites(histories[1], histories[0], first, number)
    for by in range(1, MAX_SHIFT + 1):
        for which, (ahead, behind) in enumerate([(one, other), (other, one)]):
            if (index := _extra_at(ahead, behind, by)) is not None and (call := histories[which].call(first + index)):
                return Shift(ranks[which], call)
    return None


def never_called_from(group: Group, rank: int, line: Frame) -> bool:
    """Whether the rank has a history in the group, and none of its calls there came from this line of the user's."""
    history = (side := group.sides.get(rank)) and side.history
    place = (line.file.rpartition("/")[2], line.line)
    return bool(history and all(known[1] != place for known in _places(history) if known))


def _extra_at(ahead: Sequence[Hashable], behind: Sequence[Hashable], by: int) -> int | None:
    """Where `ahead` has `by` calls that `behind` lacks, followed by at least one that both make."""
    end = at = len(ahead) - 1
    while at >= by and ahead[at] is not None and ahead[at] == behind[at - by]:
        at -= 1
    start = at - by + 1
    if at == end or start < 0 or ahead[start] is None or behind[start] in (None, ahead[start]):
        return None
    # Up to the extra call the two must have been in step, or this is only the period of a loop.
    return start if start == 0 or ahead[start - 1] == behind[start - 1] else None


def _sites(history: History, others: History, first: int, last: int) -> list[Hashable]:
    """What stands for each call: its collective and its line. None is a call that is not known.

    `if rank == 0: broadcast(...) else: broadcast(...)` makes one call from two lines. So where each side has a line
    for a collective that the other never uses, the lines count as one.
    """
    own, theirs = _places(history), set(_places(others))
    their_own = {place[0] for place in theirs.difference(own) if place}
    keys = [place[0] if place and place not in theirs and place[0] in their_own else place for place in own]
    indexes = [ord(letter) - FIRST_FORM for letter in history.order[first - history.first : last - history.first + 1]]
    known: list[Hashable] = [keys[index] if 0 <= index < len(keys) else None for index in indexes]
    return known + [None] * (last - first + 1 - len(known))


def _places(history: History) -> list[tuple[str, Hashable] | None]:
    """For each form. Nodes may keep the script in different folders, and DDP's calls on a GPU have no line."""
    frames = [user_frame(stack) for stack in history.stacks]
    lines = dict(enumerate(frame and (frame.file.rpartition("/")[2], frame.line) for frame in frames))
    return [(call_names.plain(form.op), lines[form.site]) if form.site in lines else None for form in history.forms]
