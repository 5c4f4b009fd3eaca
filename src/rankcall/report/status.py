"""The table of `rankcall status`: what each rank is doing, with equal ranks folded."""

from collections.abc import Sequence
from functools import cache

from rankcall.model import words
from rankcall.model.ranks import JobSnapshot, RankView
from rankcall.model.stacks import is_in_debugger, user_frame
from rankcall.report.checks import aligned

HEADINGS = ("ranks", "node", "state", "since last call", "phase", "line", "code")
MAX_ROWS = 20
LONGEST_CODE = 60


def table(snapshot: JobSnapshot) -> str:
    """The rows, ending in a newline. Where there are too many, those with the fewest ranks are the ones shown."""
    line_of = cache(user_frame)
    alike: dict[tuple[str, ...], list[RankView]] = {}
    for view in snapshot.ranks:
        frame = line_of(tuple(view.stack))
        where = (f"{frame.file.rpartition('/')[2]}:{frame.line}", frame.text[:LONGEST_CODE]) if frame else ("", "")
        alike.setdefault((_state(view), _phase(view), *where), []).append(view)
    shown = sorted(sorted(alike.items(), key=lambda item: len(item[1]))[:MAX_ROWS], key=lambda item: item[1][0].rank)
    rows = [(*_who(views), state, _since(views), *rest) for (state, *rest), views in shown]
    for node in snapshot.absent[:MAX_ROWS]:
        state = "out of reach: its link " + ("is closed" if node.closed else "is silent")
        rows.append((words.spans(node.ranks), node.host, state, "", "", "", ""))
    if not rows:
        return "No rank has started yet.\n"
    used = [any(column) for column in zip(*rows, strict=True)]
    text = aligned([[cell for cell, keep in zip(row, used, strict=True) if keep] for row in [HEADINGS, *rows]])
    listed = sum(len(views) for _, views in shown) + sum(len(node.ranks) for node in snapshot.absent[:MAX_ROWS])
    return text + (
        f"... and {words.counted(snapshot.world - listed, 'more rank')}\n" if listed < snapshot.world else ""
    )


def _who(views: Sequence[RankView]) -> tuple[str, str]:
    hosts = list(dict.fromkeys(view.host for view in views))
    return words.spans(view.rank for view in views), hosts[0] if len(hosts) == 1 else words.counted(len(hosts), "node")


def _state(view: RankView) -> str:
    if view.raised:
        return f"raised {view.raised.type}"
    if ending := view.ending:
        if ending.signal:
            return f"ended by {ending.signal}"
        if ending.status is None:
            return "ended"
        return f"exited with {ending.status}" if ending.status else "finished"
    if view.activity == "stopped":
        return "stopped"
    if view.activity == "idle" and is_in_debugger(view.stack):
        return "in a debugger"
    unfinished = [call for group in view.groups for call in group.calls if not call.done]
    inside = view.threads[0].inside if view.threads else ""
    if inside and (inside != "backward" or unfinished):
        return f"waiting in {view.label or inside}"
    if queued := [call for group in view.groups if group.backend == "nccl" for call in group.calls if not call.done]:
        return f"{queued[0].op} is on the GPU"
    state = "working" if view.is_working else "idle" if view.activity == "idle" else "running"
    return f"{state} in {view.label}" if view.label else state


def _phase(view: RankView) -> str:
    return f"{view.phase}, step {view.step:,}" if view.phase and view.step is not None else view.phase


def _since(views: Sequence[RankView]) -> str:
    seconds = min(view.still for view in views)
    return words.duration(seconds) if seconds >= 1 and not views[0].ending else ""
