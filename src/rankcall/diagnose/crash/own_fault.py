"""The cause when ranks have failed by themselves, or are still unwinding from an exception."""

from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.crash import exceptions, host_causes, out_of_step, wording
from rankcall.diagnose.guesses import guessed
from rankcall.diagnose.secondary_failures import is_bystander
from rankcall.model import words
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK, JobSnapshot, RankView


def cause(culprits: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    """The finding for the first of these ranks, and for all that failed as it did."""
    if not culprits:
        return None
    alike = [view for view in culprits if exceptions.failed_alike(view, culprits[0])]
    if exceptions.got_garbage(alike[0]):  # A garbled length looks like a lack of memory, so this comes first.
        return exceptions.garbage(alike, snapshot)
    found = (
        host_causes.host_cause(culprits, snapshot)
        or out_of_step.loader_timed_out(alike, snapshot)
        or exceptions.own_failure(alike, snapshot)
    )
    named = {UNKNOWN_RANK, *found.ranks, *(view.rank for view in alike)}
    if not (rest := [view for view in culprits if view.rank not in named]):
        return found
    errors = [f"Rank {view.rank} raised {wording.headline(view.raised)}" for view in rest if view.raised]
    return found.noting(f"Failed later, in another way: {words.ranks(view.rank for view in rest)}.", *errors[:1])


def on_its_way_out(views: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    """The cause if all these ranks are handling an exception, in a job that has failed or timed out for lack of them.

    A `finally` block, a teardown that blocks or a slow clean-up keeps the exception from reaching any hook. The script
    may also have meant to carry on after it, so it is proof only once the rank has destroyed its process groups.
    """
    unwinding = [structs.replace(view, raised=view.handling, ending=None) for view in views if view.handling]
    # Ranks that lost a failed one run the same `finally` block.
    own = [view for view in unwinding if not is_bystander(view)]
    if len(unwinding) < len(views) or not (found := cause(own, snapshot)):
        return None
    found = found.noting(
        "The exception had not yet ended the process: an `except` or `finally` block was still running."
    )
    closed = all(view.groups and all(group.closed for group in view.groups) for view in views)
    return found if closed else guessed(found)
