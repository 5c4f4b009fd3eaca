"""Finds the one cause of a failed job, however many ranks fell with it."""

from collections.abc import Sequence

from rankcall.diagnose import fixes
from rankcall.diagnose.crash import out_of_step, own_fault, transport
from rankcall.diagnose.hang import rules
from rankcall.diagnose.host import hardware_faults
from rankcall.diagnose.locations import locations
from rankcall.diagnose.network import in_use
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, said, status_may_yet_come
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.failures import Ending
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.ranks import UNKNOWN_RANK, JobSnapshot, RankView

_WENT_MISSING = (Code.RANK_LEFT_EARLY, Code.RANK_STUCK, Code.RANK_BUSY)


def root_cause(snapshot: JobSnapshot, order: Sequence[int] = ()) -> Finding:
    """The root cause of a job in which a rank has failed. `order` lists ranks as their failures became known."""
    position = {rank: index for index, rank in enumerate(order)}
    failed = sorted(filter(has_failed, snapshot.ranks), key=lambda view: position.get(view.rank, len(position)))
    bystanders = [view for view in failed if is_bystander(view)]
    culprits = [view for view in failed if not is_bystander(view)]
    cause = (
        _between_ranks(snapshot, failed)
        or own_fault.cause(culprits, snapshot)
        or _broken_path(bystanders, snapshot)
        or _lost_node(snapshot)
        or _vanished(bystanders, snapshot)
        or own_fault.on_its_way_out([view for view in snapshot.ranks if _has_left_its_groups(view)], snapshot)
        or transport.cause(bystanders, snapshot)
        or (None if any(view.groups for view in snapshot.ranks) else out_of_step.stood_apart(snapshot))
        or _unknown(bystanders, snapshot)
    )
    cause = hardware_faults.explain(cause, snapshot)
    others = {view.rank for view in bystanders} - {UNKNOWN_RANK, *cause.ranks}
    if cause.code is not Code.CAUSE_UNKNOWN and others:
        cause = cause.noting(f"{words.counted(len(others), 'rank')} then failed as a result ({words.ranks(others)}).")
    return cause.at(Severity.ERROR)


def awaits_status(cause: Finding, snapshot: JobSnapshot) -> bool:
    """Whether an exit status that is still to come may overturn this cause."""
    if cause.code in transport.CODES and cause.certainty is Certainty.LIKELY and not cause.paths:
        # A connection is also refused when its rank has just died.
        return any(map(is_bystander, snapshot.ranks)) and not all(view.ending for view in snapshot.ranks)
    accused = set(cause.ranks) if cause.code is Code.RANK_LEFT_EARLY else set()
    return any(view.rank in accused and status_may_yet_come(view) for view in snapshot.ranks)


def _between_ranks(snapshot: JobSnapshot, failed: Sequence[RankView]) -> Finding | None:
    """The cause if the errors only follow from a hang, or from ranks that were out of step."""
    cause = rules.explain_failure(snapshot)
    if cause is None or cause.code is Code.MODEL_MISMATCH:
        return out_of_step.impossible_count(failed) or cause or out_of_step.reported(failed, snapshot)
    if cause.code not in _WENT_MISSING:
        return cause
    missing = set(cause.ranks)
    return (
        out_of_step.reported(failed, snapshot)
        or own_fault.on_its_way_out([view for view in snapshot.ranks if view.rank in missing], snapshot)
        or cause
    )


def _has_left_its_groups(view: RankView) -> bool:
    return bool(view.handling and not has_failed(view) and view.groups and all(side.closed for side in view.groups))


def _broken_path(bystanders: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    """Preflight's warning is the cause once the ranks fail on that very path."""
    for suspect in snapshot.suspects if bystanders else ():
        if in_use.is_broken_path(suspect) and in_use.in_use(suspect, snapshot.ranks):
            return suspect.noting(_quote(bystanders[0]))
    return None


def _lost_node(snapshot: JobSnapshot) -> Finding | None:
    if not snapshot.absent:
        return None
    closed = [absence for absence in snapshot.absent if absence.closed]
    lost = closed or snapshot.absent
    hosts = [absence.host for absence in lost]
    how = "closed its connection to us" if closed else "stopped answering"
    return Finding(
        code=Code.NODE_LOST,
        certainty=Certainty.PROVEN if closed and len(hosts) == 1 else Certainty.LIKELY,
        summary=f"lost contact with {words.listing(hosts)}, and then the ranks' own connections failed",
        nodes=hosts,
        ranks=[rank for absence in lost for rank in absence.ranks],
        evidence=[f"The launcher there {how}."],
        fix="Look at that host: a reboot, a preemption, a killed container or a broken network.",
    )


def _vanished(bystanders: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    """Under `watch` exit statuses are the other launcher's. It kills ranks too, after one has failed.

    So a rank is a suspect only if it alone went, and the others' errors say that a peer had gone before them.
    """
    silent = [view for view in snapshot.ranks if view.pid and view.ending == Ending() and not view.leaving]
    if len(silent) != 1 or not all(" by peer" in said(view) for view in bystanders):
        return None
    return Finding(
        code=Code.RANK_KILLED,
        certainty=Certainty.LIKELY,
        summary=f"rank {silent[0].rank} on {silent[0].host} ended without a word, as after SIGKILL",
        nodes=[silent[0].host],
        ranks=[silent[0].rank],
        fix="Its launcher's output gives the signal or status. `dmesg -T` shows the kernel's kills.",
    )


def _unknown(bystanders: Sequence[RankView], snapshot: JobSnapshot) -> Finding:
    return Finding(
        code=Code.CAUSE_UNKNOWN,
        certainty=Certainty.LIKELY,
        summary="ranks failed while communicating, and no rank shows a fault of its own",
        locations=locations((view, view.raised.stack if view.raised else view.stack) for view in bystanders),
        evidence=[
            *map(_quote, bystanders[:1]),
            *(f"Earlier warning: {suspect.summary}" for suspect in snapshot.suspects[-3:]),
        ],
        fix=fixes.TRY_THE_LINKS,
    )


def _quote(view: RankView) -> str:
    error = said(view).partition("\n")[0][:300] or "a timeout"
    return f"{words.ranks([view.rank]).capitalize()} failed with {error}"
