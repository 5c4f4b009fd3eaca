"""Follows the waits of some ranks to the ranks that they end at."""

from collections.abc import Iterable
from typing import NamedTuple

from rankcall.diagnose.hang.wait_graph import Waits, has_left
from rankcall.model.ranks import RankView


class Awaited(NamedTuple):
    """Where following the waits ends."""

    free: list[RankView]  # They wait for nobody.
    unseen: list[int]  # Nothing is known of them.
    waiting: list[RankView]  # Some other waiting rank needs them.
    sure: set[int]  # Those of all three that the recorder shows to be missing.


def follow(waits: Waits, waiters: Iterable[int]) -> Awaited:
    queue = list(waiters)
    seen, needed, sure = set(queue), set[int](), set[int]()
    followed: dict[int, object] = {}  # By id: thousands of waits share one list of missing ranks.
    blind = False
    for rank in queue:  # The list grows as it is read.
        blind = blind or not waits.of[rank]
        for group, call in waits.of[rank]:
            missing = group.missing(rank, call)
            if id(missing) not in followed:
                followed[id(missing)] = missing
                sure.update(missing.behind)
                needed.update(*missing)
                fresh = [other for part in missing for other in part if other in waits.of and other not in seen]
                seen.update(fresh)
                queue += fresh
    if blind and all(rank in waits.of for rank in needed):  # The recorder has no entry for what they are in.
        others = [rank for rank in range(waits.snapshot.world) if rank not in waits.of]
        needed.update([rank for rank in others if rank not in waits.views or not has_left(waits.views[rank])] or others)
    views = [waits.views[rank] for rank in sorted(needed) if rank in waits.views]
    free = [view for view in views if view.rank not in waits.of]
    # A rank that is known to be missing explains the wait. Of the rest, only one that cannot run is worth naming too.
    if any(view.rank in sure for view in free):
        free = [view for view in free if view.rank in sure or view.stale]
    unseen = sorted(rank for rank in needed if rank not in waits.views)
    return Awaited(free, unseen, [view for view in views if view.rank in waits.of], sure)


def is_in_background(waits: Waits, rank: int) -> bool:
    """Whether a rank's main thread is free, and only its other threads wait."""
    its, threads = waits.of.get(rank), waits.views[rank].threads
    return bool(its and all(wait.call.background for wait in its) and threads and not threads[0].inside)
