"""Weighs a failed job: one cause, however many ranks fell with it."""

from collections.abc import Sequence

from rankcall.diagnose.crash import host_causes
from rankcall.diagnose.crash.exceptions import got_garbage, manner, own_failure
from rankcall.diagnose.hang import rules
from rankcall.diagnose.locations import locations
from rankcall.diagnose.network import in_use
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, said
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.failures import Ending
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.ranks import JobSnapshot, RankView


def root_cause(snapshot: JobSnapshot, order: Sequence[int] = ()) -> Finding:
    """The root cause of a job in which a rank has failed. `order` lists ranks as their failures became known."""
    position = {rank: index for index, rank in enumerate(order)}
    failed = sorted(filter(has_failed, snapshot.ranks), key=lambda view: position.get(view.rank, len(position)))
    bystanders = [view for view in failed if is_bystander(view)]
    felt_it = {view.rank for view in bystanders if view.rank >= 0}
    culprits = [view for view in failed if not is_bystander(view)]
    cause = (
        rules.explain_failure(snapshot)
        or _own_fault(culprits, snapshot)
        or _broken_path(bystanders, snapshot)
        or _lost_node(snapshot)
        or _vanished(bystanders, snapshot)
        or _unknown(bystanders, snapshot)
    )
    if cause.code is not Code.CAUSE_UNKNOWN and (others := felt_it - set(cause.ranks)):
        cause = cause.noting(f"{words.counted(len(others), 'rank')} then failed as a result ({words.ranks(others)}).")
    return cause.at(Severity.ERROR)


def awaits_status(cause: Finding, snapshot: JobSnapshot) -> bool:
    """Whether a rank that seems to have left early may yet exit with an error, as after `raise SystemExit(3)`."""
    if cause.code is not Code.RANK_LEFT_EARLY:
        return False
    accused = set(cause.ranks)
    return any(view.rank in accused and view.leaving and not view.ending for view in snapshot.ranks)


def _own_fault(culprits: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    if not culprits:
        return None
    first = manner(culprits[0])
    alike = [view for view in culprits if manner(view) == first]
    # A garbled length looks like a lack of memory.
    cause = (None if got_garbage(alike[0]) else host_causes.host_cause(alike[0], snapshot)) or own_failure(alike)
    if rest := [view.rank for view in culprits if manner(view) != first and view.rank >= 0]:
        return cause.noting(f"Failed later, in another way: {words.ranks(rest)}.")
    return cause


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
        fix="Run `rankcall test` with the same flags: it tries each link and names one that fails.",
    )


def _quote(view: RankView) -> str:
    who = f"Rank {view.rank}" if view.rank >= 0 else "A rank"
    return f"{who} failed with {said(view).splitlines()[0][:300]}"
