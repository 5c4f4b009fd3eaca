"""Ranks the usual causes of a hang that a log cannot decide, by where the job stood and what it waited in."""

import re
from collections.abc import Sequence

from rankcall.diagnose import candidates as usual
from rankcall.diagnose.candidates import Candidate
from rankcall.diagnose.guesses import guessed, likely, proven
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import EARLY, FIND_THE_RANK, LoggedJob
from rankcall.logs.reconstruct.phase import Phase, is_sharded
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.stacks import passes_through

MAX_CAUSES = 6
ONE_PACKET = 2000  # Elements that cannot fit a 1500-byte frame.
CONSTRUCTOR_CALLS = 3  # The collectives of DDP's constructor.
FEW = 16  # Elements of a barrier, a flag or a metric, as opposed to gradients or weights.

_BY_PHASE = {
    Phase.AFTER_AN_ERROR: [usual.OTHER_PATH],
    Phase.BUILDING: [usual.BUILD_LOCK],
    Phase.FETCHING: [usual.LOADER, usual.UNEVEN_STEPS],
    Phase.PREPARING: [usual.PREPARING],
    Phase.COPYING: [usual.PREPARING, usual.PEER_DIED, usual.MODELS_DIFFER, usual.ONE_RANK_CALL, usual.UNEVEN_STEPS],
    Phase.ROUND_STEP: [usual.SAVE_ON_ONE_RANK, usual.WORKING_ALONE, usual.ONE_RANK_CALL],
    Phase.EPOCH_END: [usual.UNEVEN_STEPS, usual.ONE_RANK_CALL, usual.WORKING_ALONE],
    Phase.GENERATING: [usual.GENERATION, usual.ONE_RANK_CALL, usual.UNEVEN_STEPS],
    Phase.GATHERING: [usual.UNEQUAL_TENSORS, usual.ONE_RANK_CALL, usual.UNEVEN_STEPS],
    Phase.EVALUATING: [usual.ONE_RANK_CALL, usual.WORKING_ALONE, usual.UNEQUAL_TENSORS, usual.UNEVEN_STEPS],
    Phase.SAVING: [usual.SAVE_ON_ONE_RANK, usual.WORKING_ALONE, usual.UNEVEN_STEPS],
    Phase.FINISHING: [usual.SAVE_ON_ONE_RANK, usual.WORKING_ALONE, usual.ONE_RANK_CALL, usual.UNTIDY_EXIT],
}
_MTU = Candidate(
    Code.MTU_MISMATCH,
    "small packets pass and large ones vanish",
    "Give every node's interface the same MTU, no larger than the network between them carries.",
)
_DDPS_FIRST_CALL = re.compile(r":_verify_param_shape_across_processes|parallel/distributed\.py:__init__")
_OUT_OF_STEP = (Code.COLLECTIVE_MISMATCH, Code.RANK_LEFT_EARLY, Code.MODEL_MISMATCH)


def ranked(
    code: Code, summary: str, evidence: Sequence[object], causes: Sequence[Candidate], unclear: bool = True
) -> Finding:
    """If it is `unclear`, nothing points to one cause, and the fix is the way to find it."""
    if unclear:
        return guessed(proven(code, summary, *evidence, fix=FIND_THE_RANK), causes, fixed=0)
    return likely(code, summary, *evidence, causes=causes, fix=f"If that is not the cause: {FIND_THE_RANK}")


def of_a_wait(job: LoggedJob, phase: Phase, absent: Sequence[int] = (), everyone: bool = False) -> list[Candidate]:
    """`absent` are ranks that never came. With `everyone`, all ranks are known to have waited."""
    causes = list(_BY_PHASE.get(phase, []))
    if phase in (Phase.STARTING, Phase.PREPARING):
        path = of_the_path(job)[:3]
        causes += [usual.PREPARING, usual.ONE_RANK_CALL, *path[:1], usual.PEER_DIED] if absent else path
        if job.waited_for_one_peer:
            causes.insert(1, usual.UNMATCHED_SEND)
        if any((one.number("seq") or 0) > CONSTRUCTOR_CALLS for one in job.log.all(Kind.WORK)) and absent:
            causes.append(usual.UNEVEN_STEPS)
        causes += [usual.PREPARING, usual.ONE_RANK_CALL, usual.SAME_GPU, usual.PEER_DIED, *path]
    elif phase is Phase.FIRST_STEP:
        causes += [*of_the_path(job)[:2], *_in_a_step(job)[:1], usual.ONE_RANK_CALL, usual.LOADER, usual.SAME_GPU]
    else:
        causes += _by_the_call(job, absent)
        causes += [usual.LINK_STALLED] if everyone and not causes else []
        causes += [*_in_a_step(job)[:1], usual.UNEVEN_STEPS, usual.ONE_RANK_CALL, usual.LOADER, usual.WORKING_ALONE]
    if everyone:  # Then no rank was busy or stuck somewhere else.
        causes.sort(key=lambda cause: cause.code in (Code.RANK_BUSY, Code.RANK_STUCK, Code.RANK_CRASHED))
    first = list(dict.fromkeys(causes))[: MAX_CAUSES - 1]
    if first[0] is usual.P2P and not _points_to_p2p(job, everyone):
        first.insert(1, first.pop(0))
    # Nothing in a log rules the hardware out.
    return first if usual.LINK_STALLED in first else [*first, usual.LINK_STALLED]


def _points_to_p2p(job: LoggedJob, everyone: bool) -> bool:
    """Whether the very first transfer stalled, or an early one did with every rank there or on a direct route."""
    stalled = min(filter(None, (one.number("seq") for one in job.log.all(Kind.WORK))), default=0)
    direct = any(one["route"] == "P2P" for one in job.log.all(Kind.NCCL_ROUTE))
    in_first_call = any(passes_through(trace.stack, _DDPS_FIRST_CALL) for trace in job.log.traces)
    return stalled == 1 or (stalled <= EARLY and (everyone or direct or in_first_call))


def _by_the_call(job: LoggedJob, absent: Sequence[int]) -> list[Candidate]:
    if job.waited_for_one_peer and not is_sharded(job):
        return [usual.UNMATCHED_SEND, usual.LOADER]
    if list(absent) == [0] or (_waits_with_few(job) and not absent):
        return [usual.WORKING_ALONE, usual.ONE_RANK_CALL, usual.UNEVEN_STEPS]
    if absent:
        return [usual.LOADER, usual.UNEVEN_STEPS, *_in_a_step(job)[:1], usual.PEER_DIED]
    if _gathers_results(job):
        return [usual.ONE_RANK_CALL, usual.UNEQUAL_TENSORS]
    return [usual.SKIPPED_MODULE] if is_sharded(job) else []


def of_a_mismatch(job: LoggedJob, phase: Phase, odd: Sequence[int]) -> list[Candidate]:
    """For ranks whose watchdogs name different calls. `odd` are those outside the majority."""
    works = job.log.all(Kind.WORK)
    one_op, sharded = len({one["op"] for one in works}) == 1, is_sharded(job)
    causes = [cause for cause in _BY_PHASE.get(phase, []) if cause.code in _OUT_OF_STEP]
    if _gathers_results(job) and len({one["inputs"] for one in works}) > 1:
        causes.insert(0, usual.UNEQUAL_TENSORS)
    elif len({(one["op"], one["inputs"]) for one in works}) == 1:  # The other side waited in another backend.
        causes.append(usual.ONE_RANK_CALL)
    elif not any(map(_is_small, works)):
        causes += [usual.MODELS_DIFFER] if phase is Phase.STARTING else _in_a_step(job)[:1] if one_op or sharded else []
    causes += [usual.ONE_RANK_CALL] if list(odd) == [0] or phase is Phase.STARTING else []
    causes += [usual.UNEVEN_STEPS, usual.ONE_RANK_CALL, *_in_a_step(job)]
    return list(dict.fromkeys(causes))[: MAX_CAUSES - 2]


def of_the_path(job: LoggedJob) -> list[Candidate]:
    """What keeps the first transfers from getting through, going by the routes that NCCL has listed."""
    routes = {one["route"] for one in job.log.all(Kind.NCCL_ROUTE)}
    if "NET/IB" in routes:
        return [usual.RDMA, usual.P2P]
    if not job.topology.several_nodes:
        return [usual.P2P] if job.on_nccl else [usual.WRONG_INTERFACE]
    causes = [usual.FIREWALL, usual.WRONG_INTERFACE, *([_MTU] if "NET/Socket" in routes else [usual.RDMA]), usual.P2P]
    later = [one for one in job.log.all(Kind.WORK) if (one.number("seq") or 0) > 1]
    if "NET/Socket" in routes and later and all((one.number("inputs") or 0) > ONE_PACKET for one in later):
        causes.insert(0, _MTU)
    return list(dict.fromkeys(causes))


def _in_a_step(job: LoggedJob) -> list[Candidate]:
    return [usual.SKIPPED_MODULE, usual.OTHER_PATH] if is_sharded(job) else [usual.OTHER_PATH]


def _is_small(work: Match) -> bool:
    return (elements := work.number("inputs")) is not None and elements <= FEW


def _waits_with_few(job: LoggedJob) -> bool:
    works = job.log.all(Kind.WORK)
    return bool(works) and all(map(_is_small, works))


def _gathers_results(job: LoggedJob) -> bool:
    works = job.log.all(Kind.WORK)
    return bool(works) and all(map(_is_a_gather, works)) and not is_sharded(job)


def _is_a_gather(work: Match) -> bool:
    grows = 0 < (work.number("inputs") or 0) < (work.number("outputs") or 0)
    return "ALLGATHER" in work["op"] or (work["op"] == "COALESCED" and grows)
