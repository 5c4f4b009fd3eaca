"""Builds from a log the JobSnapshot that a live job would have shown."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from rankcall.logs.model import ParsedLog, Place
from rankcall.logs.reconstruct import last_words, raised, watchdogs
from rankcall.logs.reconstruct.drafts import Draft, Drafts
from rankcall.logs.reconstruct.exits import Exit, exits
from rankcall.logs.reconstruct.topology import LARGEST_WORLD, Topology
from rankcall.model.calls import GroupView
from rankcall.model.failures import Ending
from rankcall.model.ranks import UNKNOWN_RANK, JobSnapshot, RankView


def build(
    parsed: ParsedLog, topology: Topology, recorded: Mapping[int, Sequence[GroupView]]
) -> tuple[JobSnapshot, list[int]]:
    """The snapshot, and the ranks in the order in which they failed."""
    job = Drafts(parsed, topology)
    for place in parsed.speakers:
        job.of(topology.rank(place), place)
    for launch in topology.launches:
        if (node := launch.number("node_rank")) is not None and (count := launch.number("ranks")):
            job.of(node * count, launch.values["ranks"][1].place)
    found = exits(parsed, topology)
    for one in found:
        if draft := job.of(one.rank, one.place):
            draft.host, draft.pid, draft.ending = one.host or draft.host, one.pid, draft.ending or one.ending
    watchdogs.add_watchdogs(job)
    raised.add_traces(job)
    _add_unknown_exits(job, [one for one in found if one.rank is None])
    watchdogs.add_unheard_watchdogs(job, found)
    last_words.add_last_words(job)
    last_words.add_oom_kills(job)
    for rank, groups in recorded.items():
        if draft := job.of(rank, Place("", 0, "")):
            draft.groups = list(groups)
    views = [_view(job, draft) for draft in [*job.unknown, *(job.ranks[rank] for rank in sorted(job.ranks))]]
    members = [run[1] for groups in recorded.values() for group in groups for run in group.members[-1:]]
    world = min(LARGEST_WORLD, max(topology.world(), max(job.ranks, default=-1) + 1, *members))
    order = [rank for _, rank in sorted(job.order)]
    return JobSnapshot(world=world, ranks=views), list(dict.fromkeys([*order, *(one.rank or 0 for one in found)]))


def _view(job: Drafts, draft: Draft) -> RankView:
    ending = draft.ending
    # A rank that has reported its failure may be signalled before it gets to exit.
    if (draft.raised or draft.timed_out) and not draft.own_ending:
        ending = Ending(status=1) if draft.raised else Ending(signal="SIGABRT")
    if ending and draft.clues:
        ending = structs.replace(ending, clues=draft.clues)
    return RankView(
        rank=draft.rank,
        host=draft.host or job.topology.host(draft.place.source),
        ending=None if ending == Ending() else ending,
        raised=draft.raised,
        stack=draft.raised.stack if draft.raised else draft.stack,
        last_words=draft.last_words,
        groups=draft.groups,
        backends=sorted({group.backend for group in draft.groups}),
    )


def _add_unknown_exits(job: Drafts, found: Sequence[Exit]) -> None:
    """An exit that the errors of the same source do not account for is that of a rank that said nothing."""
    by_source = job.by_source()
    anyone_raised = any(draft.raised for drafts in by_source.values() for draft in drafts)
    for one in found:
        aborted = any(draft.timed_out for draft in by_source.get(one.place.source, []))
        if not (aborted and one.ending.signal in (*watchdogs.ABORTS, "")) and (one.ending.signal or not anyone_raised):
            job.unknown.append(Draft(UNKNOWN_RANK, one.place, ending=one.ending))
