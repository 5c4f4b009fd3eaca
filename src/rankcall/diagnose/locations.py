"""Turns ranks' stacks into the lines that a finding shows."""

from collections.abc import Iterable, Sequence

from rankcall.model.calls import Frame
from rankcall.model.finding import Location
from rankcall.model.ranks import RankView
from rankcall.model.stacks import user_frame as user_frame


def locations(stacks: Iterable[tuple[RankView, Sequence[Frame]]], role: str = "") -> list[Location]:
    """One Location for each distinct line, in the order of first appearance, with the ranks that stand there."""
    found: list[tuple[RankView, Frame]] = []
    known: dict[tuple[Frame, ...], Frame | None] = {}  # Thousands of ranks share a few stacks.
    for view, stack in stacks:
        if (key := tuple(stack)) not in known:
            known[key] = user_frame(stack)
        if frame := known[key]:
            found.append((view, frame))
    texts = {(frame.file, frame.line): frame for _, frame in found if frame.text}  # A log may lack it for some ranks.
    by_line: dict[tuple[str, int, str], list[tuple[RankView, Frame]]] = {}
    for view, frame in found:
        frame = frame if frame.text else texts.get((frame.file, frame.line), frame)
        # Nodes may keep the same script in different folders.
        by_line.setdefault((frame.file.rpartition("/")[2], frame.line, frame.text), []).append((view, frame))
    return [_location(group, role) for group in by_line.values()]


def _location(group: Sequence[tuple[RankView, Frame]], role: str) -> Location:
    first, frame = min(group, key=lambda pair: pair[0].rank)
    one_host = all(view.host == first.host for view, _ in group)
    ranks = sorted({view.rank for view, _ in group})
    return Location(first.rank, frame.file, frame.line, frame.text, first.host if one_host else "", ranks, role)
