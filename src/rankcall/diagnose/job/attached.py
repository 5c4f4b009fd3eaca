"""The likely cause of a hang, from nothing but samples of the ranks' stacks. It can never be a proof."""

from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.hang import call_names
from rankcall.diagnose.job import stalled
from rankcall.diagnose.job.attached_network import broken_path, narrow_path
from rankcall.diagnose.locations import locations
from rankcall.model import words
from rankcall.model.attach import SampledJob, Search
from rankcall.model.calls import ThreadView
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.ranks import JobSnapshot, RankView

_IN_CALL = (call_names.C10D, "torch/distributed/rendezvous.py")
_IN_DDP = (call_names.DDP, "torch/distributed/utils.py")
_IN_BACKWARD = ("torch/autograd/graph.py", "torch/autograd/__init__.py")
_TRANSFERS = {"send", "recv", "isend", "irecv", "batch_isend_irecv", "send_object_list", "recv_object_list"}
_TO_PROVE = "For a proof, run the job with `rankcall` in front of its launch command."
_SPAWNED = "The script started these ranks itself, so they are numbered by host, in the order given, and by index."


def judge(parts: Sequence[SampledJob], search: Search) -> tuple[list[Finding], JobSnapshot]:
    """`parts` are one job's nodes. The finding about the job, if there is one, comes first."""
    parts = _numbered(parts) if parts[0].numbered_here else parts
    by_rank = {view.rank: _with_wait(view) for part in parts for view in part.views}
    snapshot = JobSnapshot(world=parts[0].world, ranks=[by_rank[rank] for rank in sorted(by_rank)])
    unseen = [rank for rank in range(snapshot.world) if rank not in by_rank]
    unread = [part for part in parts if not all(view.stack for view in part.views)]
    found = _hang(parts, snapshot.ranks, unseen, search)
    asides = [*([_not_seen(unseen)] if unseen else []), *([_not_traced(unread)] if unread else [])]
    if found:
        found = structs.replace(found, certainty=Certainty.LIKELY).noting(*call_names.remarks(snapshot.ranks))
        found = found.noting(_SPAWNED) if parts[0].numbered_here else found
    return [*filter(None, [found]), *asides], snapshot


def _numbered(parts: Sequence[SampledJob]) -> list[SampledJob]:
    """Numbers the ranks of each host on from those of the host before."""
    world, first, numbered = sum(part.world for part in parts), 0, []
    for part in parts:
        views = [structs.replace(view, rank=first + view.rank) for view in part.views]
        idleness = part.idleness and structs.replace(
            part.idleness, channels={first + rank: name for rank, name in part.idleness.channels.items()}
        )
        unanswered = [(first + rank, each) for rank, each in part.unanswered]
        numbered.append(structs.replace(part, world=world, views=views, idleness=idleness, unanswered=unanswered))
        first += part.world
    return numbered


def _with_wait(view: RankView) -> RankView:
    """Fills in the call of torch.distributed that the rank stands in."""
    file = view.stack[0].file if view.stack else ""
    if file.endswith(_IN_CALL):
        inside = [frame.function for frame in view.stack if frame.file.endswith(_IN_CALL)][-1]
    elif file.endswith(_IN_DDP):
        inside = "DistributedDataParallel"
    else:  # A backward pass that uses no CPU waits for DDP's all_reduce.
        inside = "the backward pass" if file.endswith(_IN_BACKWARD) and view.activity == "idle" else ""
    return structs.replace(view, threads=[ThreadView(name="main", stack=view.stack, inside=inside)])


def _call(view: RankView) -> str:
    return view.threads[0].inside


def _hang(
    parts: Sequence[SampledJob], views: Sequence[RankView], unseen: Sequence[int], search: Search
) -> Finding | None:
    waiting = [view for view in views if view.still and _call(view) and view.activity != "stopped"]
    if stopped := [view for view in views if view.activity == "stopped"]:
        fix = f"Resume it with `kill -CONT {stopped[0].pid}` on {stopped[0].host}, and find what stopped it."
        return _awaited(Code.RANK_FROZEN, "stopped", stopped, waiting, fix)
    if not all(view.stack for view in views) or any(_call(view) and not view.still for view in views):
        return None  # Nothing is known of some rank, or calls are coming to their end.
    free = [view for view in views if not _call(view)]
    if not waiting:
        return _all_in_own_code(parts, views, unseen) or _held_by_nccl(views)
    if idle := [view for view in free if view.still and not view.is_working]:
        fix = "See what that line waits for. If it is only slow, such as a download, the job will go on by itself."
        return _awaited(Code.RANK_STUCK, "idle", idle, waiting, fix)
    if free:
        fix = f"If it stays at that line, look for an endless loop, or for a wait for its GPU. {_TO_PROVE}"
        return _awaited(Code.RANK_BUSY, "working", free, waiting, fix).at(Severity.WARNING)
    return broken_path(parts, waiting, unseen, search) or _all_waiting(waiting, unseen, search)


def _sampled(views: Sequence[RankView]) -> str:
    return f"Their stacks did not change in {words.duration(min(view.still for view in views))}."


def _awaited(code: Code, state: str, culprits: Sequence[RankView], waiting: Sequence[RankView], fix: str) -> Finding:
    ranks, waiters = [view.rank for view in culprits], [view.rank for view in waiting]
    calls = words.listing(sorted({_call(view) for view in waiting}), 3)
    others = f", while {call_names.verb(waiters, 'waits', 'wait')} in {calls}" if waiting else ""
    return Finding(
        code=code,
        summary=f"{call_names.verb(ranks, 'is', 'are')} {state}{others}",
        nodes=call_names.hosts(culprits),
        ranks=ranks,
        locations=[*stalled.places(culprits), *locations((view, view.stack) for view in waiting)[:4]],
        fix=fix,
    )


def _all_waiting(views: Sequence[RankView], unseen: Sequence[int], search: Search) -> Finding:
    by_call: dict[str, list[RankView]] = {}
    for view in views:
        by_call.setdefault(_call(view), []).append(view)
    sides = sorted(by_call.values(), key=len)
    said = [f"{call_names.verb([view.rank for view in side], 'waits', 'wait')} in {_call(side[0])}" for side in sides]
    places = [place for side in sides for place in locations((view, view.stack) for view in side)[:4]]
    if len(sides) == 1 or by_call.keys() <= _TRANSFERS or unseen:
        fix = "Their shapes, groups or order may differ, which a stack does not show, or the network may be broken."
        return narrow_path(views, search) or Finding(
            code=Code.RANK_STUCK,
            severity=Severity.WARNING,
            summary=words.listing(said, 3) + ("" if unseen else ", and no rank is missing"),
            locations=places,
            evidence=[_sampled(views)],
            fix="Look at the other ranks too." if unseen else f"{fix} {_TO_PROVE}",
        )
    odd = [view for side in sides[:-1] for view in side] if len(sides[-1]) > len(sides[-2]) else []
    return Finding(
        code=Code.COLLECTIVE_MISMATCH,
        summary=f"{words.listing(said[:-1], 3)} while {said[-1]}",
        nodes=call_names.hosts(odd),
        ranks=sorted(view.rank for view in odd),
        locations=places,
        evidence=[_sampled(views), "A stack does not show a call's group, and calls on different groups may differ."],
        fix=f"Make every rank call the same collectives in the same order, and run as many batches. {_TO_PROVE}",
    )


def _all_in_own_code(parts: Sequence[SampledJob], views: Sequence[RankView], unseen: Sequence[int]) -> Finding | None:
    if unseen or not all(view.still for view in views) or not all(part.idleness for part in parts):
        return None
    channels = {rank: name for part in parts if part.idleness for rank, name in part.idleness.channels.items()}
    finding = stalled.job_stalled([structs.replace(view, notes=()) for view in views], channels)
    return finding.at(Severity.ERROR).noting(_sampled(views))


def _held_by_nccl(views: Sequence[RankView]) -> Finding | None:
    """On NCCL a rank waits at whichever line next needs its GPU, and keeps a core busy there. Its notes are RAS's."""
    if not all(view.still for view in views) or not any(view.notes for view in views):
        return None
    return Finding(
        code=Code.RANK_STUCK,
        severity=Severity.WARNING,
        summary="no rank has moved from its line, and NCCL reports trouble",
        locations=stalled.places(views),
        evidence=[_sampled(views), "These lines may only be waiting for a collective that was issued earlier."],
        fix=f"Look at the ranks that NCCL names. {_TO_PROVE}",
    )


def _not_seen(ranks: Sequence[int]) -> Finding:
    return Finding(
        code=Code.WATCH_DEGRADED,
        severity=Severity.WARNING,
        summary=f"{call_names.verb(ranks, 'was', 'were')} not found",
        evidence=["A rank that is on none of the hosts that were searched has ended, or runs on another host."],
        fix="Name all of the job's hosts with --hosts, or its Slurm job with --slurm_job.",
    )


def _not_traced(parts: Sequence[SampledJob]) -> Finding:
    views = [view for part in parts for view in part.views if not view.stack]
    channels = {rank: name for part in parts if part.idleness for rank, name in part.idleness.channels.items()}
    known = [
        f"Rank {view.rank} is pid {view.pid} on {view.host}, and is {'working' if view.is_working else view.activity}."
        + (f" It waits for {what}." if (what := stalled.awaited(channels.get(view.rank, ""))) else "")
        for view in views[:8]
    ]
    allow = (
        f'Tracing is probably forbidden. Run `sudo env PATH="$PATH" rankcall attach {parts[0].launcher}` on '
        f"{parts[0].host}, or allow it there with `sudo sysctl kernel.yama.ptrace_scope=0`. A container needs "
        "`--cap-add SYS_PTRACE`."
    )
    return Finding(
        code=Code.WATCH_DEGRADED,
        severity=Severity.WARNING,
        summary=f"the stack of {words.ranks(view.rank for view in views)} could not be read",
        evidence=[*known, *call_names.remarks(views)],
        fix=allow if all(part.has_spy for part in parts) else "Install py-spy: pip install 'rankcall[stacks]'",
    )
