"""Whether a job that has become slower still does what it did before. If not, it has only reached another phase."""

from collections import Counter
from collections.abc import Mapping

from rankcall.model.calls import Frame, History
from rankcall.model.ranks import RankView

Route = tuple[Frame | None, int]  # A TimeSpent's frame and route.

MIN_EXPECTED = 30  # Samples that the earlier work should have got, in order to tell whether it goes on.
MIN_EXPECTED_AT_LINE = 6
COMMON = 0.05  # Of a group's collectives.


def is_same_loop(usual: Mapping[Route, int], latest: Mapping[Route, int]) -> bool:
    """Whether the ranks still run some line that mattered before."""
    least = max(usual.values(), default=0) / 4
    return any(usual.get(route, 0) > least for route in latest)


def runs_every_line(usual: Counter[Route], slow: Counter[Route], slowdown: float) -> bool:
    """Whether the earlier lines still take their time. A slowdown only adds time, while an evaluation drops lines."""
    old_work = slow.total() / slowdown
    if old_work < MIN_EXPECTED or sum(slow[route] for route in usual) < old_work / 2:
        return False
    expected = {route: count / usual.total() * old_work for route, count in usual.items()}
    return all(slow[route] >= count / 4 for route, count in expected.items() if count >= MIN_EXPECTED_AT_LINE)


def makes_other_calls(view: RankView, calls: float) -> bool:
    """Whether its last `calls` collectives differ from those before in their shapes or lines, as far as is recorded."""
    groups = [(group.history, group.issued) for group in view.groups if group.history and group.issued]
    total = sum(issued for _, issued in groups)
    return any(_has_changed(history, round(calls * issued / total)) for history, issued in groups)


def _has_changed(history: History, calls: int) -> bool:
    half = calls // 2  # The count is a little out of date, so the calls around the change are left out.
    before, after = history.order[-5 * half : -3 * half], history.order[-half:]
    if min(half, len(before)) < 1 / COMMON:
        return False
    return any(
        count >= COMMON * len(one) and form not in other
        for one, other in [(before, after), (after, before)]
        for form, count in Counter(one).items()
    )
