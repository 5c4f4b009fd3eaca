"""How a job might still go on although its calls cannot finish. While one of these remains, nothing is proven."""

from collections.abc import Iterable
from enum import Enum

from rankcall.diagnose.hang.wait_graph import Wait
from rankcall.model.ranks import RankView


class WayOn(Enum):
    CAUGHT = "The script catches errors there, so it may go on once the call has failed."
    BACKGROUND = "Only a background thread is known to wait for it, so the main thread may go on."
    THREAD = "Another thread is free, and may yet make the missing call."


def after_timeout(view: RankView, waits: Iterable[Wait]) -> bool:
    """Whether the script has set a short timeout for one of these calls, and would catch the error."""
    short = any(wait.group.sides[view.rank].timeout for wait in waits)
    return any(thread.catches and (short or thread.timed) for thread in view.threads)


def after_error(view: RankView) -> bool:
    """Whether the main thread waits in a call whose failure the script would catch."""
    return any(thread.catches and thread.inside for thread in view.threads[:1])
