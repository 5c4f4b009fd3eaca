"""The verdict on a job that stands still, and on a failure that is only the symptom of a hang."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from rankcall.diagnose.hang import (
    call_names,
    collective_mismatch,
    deadlock,
    debug_mode,
    early_exit,
    model_mismatch,
    stalls,
    ways_on,
)
from rankcall.diagnose.hang.collective_mismatch import Mismatch
from rankcall.diagnose.hang.wait_graph import FORMING, Wait, Waits, has_left, is_overrun
from rankcall.diagnose.hang.ways_on import WayOn
from rankcall.diagnose.network import in_use
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, is_timeout
from rankcall.model import backends, words
from rankcall.model.backends import GLOO
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.ranks import JobSnapshot, RankView


class Proof(NamedTuple):
    """It stops the job if a second snapshot shows the same, and that none of its witnesses has moved.

    Where the job has a way on, it is told as a warning instead.
    """

    finding: Finding
    witnesses: Sequence[int]
    way_on: WayOn | None = None
    leavers: Sequence[RankView] = ()


def prove(waits: Waits, patient: bool = False) -> Proof | None:
    """What shows that calls can never finish. While `patient`, a mismatch waits for late ranks to make a majority."""
    found = list(_proofs(waits, patient))
    return next((proof for proof in found if not proof.way_on), found[0] if found else None)


def _proofs(waits: Waits, patient: bool) -> Iterator[Proof]:
    for mismatch in collective_mismatch.mismatches(waits):
        blocked = collective_mismatch.blocked_calls(mismatch, waits)
        if blocked and collective_mismatch.is_proof(mismatch, waits):
            arrived = {view.rank for view, _ in mismatch.calls}
            if patient and any(rank not in arrived and rank not in waits.of for rank in mismatch.group.members):
                return
            way_on = _way_on([(view, Wait(mismatch.group, call)) for view, call in blocked])
            yield Proof(_mismatch(mismatch), [view.rank for view, call in mismatch.calls if not call.done], way_on)
            if not way_on:
                return
            break
    if (departure := early_exit.needed(waits)) and departure.proven:
        waiters = [(view, wait) for view, wait in departure.waiters if wait]
        # Gloo raises as soon as the other rank's connections close, whatever the timeout.
        caught = all(ways_on.after_error(view) and not wait.group.backend.cpu_runs_ahead for view, wait in waiters)
        way_on = _way_on(waiters) or (WayOn.CAUGHT if caught else None)
        yield Proof(early_exit.finding(departure), [view.rank for view, _ in waiters], way_on, departure.leavers)
    for free_threads in (False, True):
        pinned = [rank for rank, its in waits.of.items() if deadlock.is_pinned(waits.views[rank], its, free_threads)]
        if cycle := deadlock.deadlocked(waits, pinned):
            caught = any(ways_on.after_timeout(waits.views[rank], waits.of[rank]) for rank in cycle)
            way_on = WayOn.THREAD if free_threads else WayOn.CAUGHT if caught else None
            yield Proof(deadlock.finding(cycle, waits), list(cycle), way_on)
            return
        if all(len(waits.views[rank].threads) < 2 for rank in waits.of):
            return


def _way_on(blocked: Sequence[tuple[RankView, Wait]]) -> WayOn | None:
    if all(wait.call.background for _, wait in blocked):
        return WayOn.BACKGROUND
    return WayOn.CAUGHT if any(ways_on.after_timeout(view, [wait]) for view, wait in blocked) else None


def as_warning(proof: Proof) -> Finding:
    """What is seen, for a job that may yet go on. Threads that wait for each other are a wait, and nobody's fault."""
    assert proof.way_on
    warning = _guess(proof.finding).noting(proof.way_on.value)
    if proof.way_on is WayOn.CAUGHT:
        return warning
    return structs.replace(warning, code=Code.RANK_STUCK, ranks=(), nodes=(), fix=f"If it hangs: {warning.fix}")


def _guess(finding: Finding) -> Finding:
    return structs.replace(finding, certainty=Certainty.LIKELY, severity=Severity.WARNING)


def suspect(waits: Waits, waiters: Sequence[int]) -> list[stalls.Stall]:
    """Warnings about a stall that `prove` does not settle, the gravest first."""
    mismatches = collective_mismatch.mismatches(waits)
    hints = [_mismatch(found) for found in mismatches if collective_mismatch.blocked_calls(found, waits)][:1]
    on_gpus = any(wait.group.backend.cpu_runs_ahead for its in waits.of.values() for wait in its)
    if not hints and on_gpus and (cycle := deadlock.deadlocked(waits, waits.of)):
        hints.append(deadlock.finding(cycle, waits))
    found = [stalls.Stall(_guess(hint), False, guess=True) for hint in hints] or stalls.stalls(waits, waiters)
    earlier = [f"Preflight warned ({path.code}): {path.summary}" for path in _broken_paths(waits.snapshot)]
    # A broken path holds up every rank alike, whatever CPU time NCCL's polling takes, so it is told at once.
    return [
        stall._replace(finding=stall.finding.noting(*earlier), working=False)
        if earlier and not stall.finding.ranks
        else stall
        for stall in found
    ]


def as_cause(warning: Finding, *evidence: str) -> Finding:
    """A warning about a stall, as the error that ends the job."""
    return warning.noting(*evidence).at(Severity.ERROR)


def broken_path(waits: Waits) -> Finding | None:
    """Preflight's warning as the cause, when every rank is blocked on a path that it found broken.

    NCCL can be slow to start and may use RDMA instead of that path, so this is for Gloo alone.
    """
    live = [view for view in waits.snapshot.ranks if not has_left(view)]
    blocked = all(view.rank in waits.of and any(thread.inside for thread in view.threads) for view in live)
    awaited = {wait.group.backend for its in waits.of.values() for wait in its}
    on_gloo = (awaited or {backends.of(name) for view in live for name in view.backends}) == {GLOO}
    forming = all(wait.call is FORMING for its in waits.of.values() for wait in its) and GLOO in awaited
    is_held = blocked and (on_gloo or forming) and not waits.snapshot.absent
    suspects = _broken_paths(waits.snapshot, GLOO.name) if is_held else []
    if not suspects:
        return None
    where = words.listing(list(dict.fromkeys(call_names.function(view) for view in live[: words.MAX_ITEMS])), 3)
    stands = f"Every rank is now blocked in {where}, and nothing moves."
    return structs.replace(as_cause(suspects[0], stands), locations=call_names.places((view, None) for view in live))


def _broken_paths(snapshot: JobSnapshot, backend: str | None = None) -> list[Finding]:
    warnings = filter(in_use.is_broken_path, snapshot.suspects)
    return [warning for warning in warnings if in_use.in_use(warning, snapshot.ranks, backend)]


def silent_mismatch(waits: Waits) -> Finding | None:
    """A backend finishes some collectives that differ, such as float32 against int32, and leaves wrong values."""
    for mismatch in collective_mismatch.finished(waits):
        group = mismatch.group
        if group.backend.gives_proofs and not any(waits.views[rank].graphs for rank in group.sides):
            may_have_failed = group.backend.failed_call_counts_as_done and group.first.timeout
            outcome = "failed, or returned with wrong results" if may_have_failed else "returned with wrong results"
            return collective_mismatch.finding(mismatch).at(Severity.WARNING).noting(f"The calls have {outcome}.")
    return None


def explain_failure(snapshot: JobSnapshot) -> Finding | None:
    """The cause behind failed ranks whose errors are only symptoms. None if they failed for reasons of their own."""
    failed = [view for view in snapshot.ranks if has_failed(view)]
    if not failed:
        return None
    waits = Waits(snapshot)
    own = [view for view in failed if not is_bystander(view) and not is_overrun(view)]
    return next(filter(None, _explanations(waits, failed, own)), None)


def _explanations(waits: Waits, failed: Sequence[RankView], own: Sequence[RankView]) -> Iterator[Finding | None]:
    if any(map(model_mismatch.complaint, own)):
        yield from map(
            collective_mismatch.finding, filter(_misled_ddp, collective_mismatch.mismatches(waits, objects=True))
        )
        group = _smallest_group(waits, next(filter(model_mismatch.complaint, own)))
        yield model_mismatch.refused([waits.views[rank] for rank in group if rank in waits.views], len(group))
    for mismatch in collective_mismatch.mismatches(waits, objects=any(map(_in_torch_distributed, own))):
        if _led_to(mismatch, waits, failed, own):
            yield _mismatch(mismatch).noting(*_consequences(failed))
    if own:
        yield debug_mode.refused_shapes(own, waits.snapshot)
        return
    if departure := early_exit.needed(waits, destroyed_counts=True):
        yield early_exit.finding(departure)
    if aborted := [view for view in failed if is_overrun(view)]:
        yield _overflow(waits, aborted)
    if timed_out := [view.rank for view in failed if is_timeout(view)]:
        yield _timeout(waits, timed_out)
    elif not waits.snapshot.absent and (leavers := [view for view in waits.snapshot.ranks if has_left(view)]):
        yield early_exit.finding(early_exit.Departure(leavers, [(view, None) for view in failed], proven=False))


def _misled_ddp(mismatch: Mismatch) -> bool:
    """Whether DDP, which complains of the models, was comparing its own with what some other call had sent."""
    return any(
        model_mismatch.complaint(view) and model_mismatch.is_comparing(call.stack) for view, call in mismatch.calls
    ) and any(call.stack and not model_mismatch.is_comparing(call.stack) for _, call in mismatch.calls)


def _smallest_group(waits: Waits, view: RankView) -> Sequence[int]:
    """The group in which a rank has just had DDP compare models: ranks outside it may well have other models."""
    for group, call in waits.given_up(view):
        if model_mismatch.is_comparing(call.stack):
            return group.members
    return range(waits.snapshot.world)


def _mismatch(mismatch: Mismatch) -> Finding:
    if all(model_mismatch.is_checking(call_names.stack_of(*side[0])) for side in mismatch.sides):
        return model_mismatch.finding(list(mismatch.calls), mismatch.odd)
    return collective_mismatch.finding(mismatch)


def _led_to(mismatch: Mismatch, waits: Waits, failed: Sequence[RankView], own: Sequence[RankView]) -> bool:
    """Whether the failures can have come from this mismatch."""

    def just_made_it(view: RankView) -> bool:  # An object collective is two calls: the length, then the bytes.
        side = mismatch.group.sides.get(view.rank)
        return side is not None and 0 <= max([0, *(call.number for call in side.calls)]) - mismatch.number <= 1

    if own:
        return all(just_made_it(view) and _in_torch_distributed(view) for view in own)
    return any(not call.done for _, call in mismatch.calls) or any(map(just_made_it, failed))


def _in_torch_distributed(view: RankView) -> bool:
    stack = view.raised.stack if view.raised else ()
    return any(frame.file.endswith((call_names.C10D, "accelerate/utils/operations.py")) for frame in stack)


def _consequences(failed: Sequence[RankView]) -> list[str]:
    lines = []
    if aborted := [view.rank for view in failed if is_overrun(view)]:
        lines.append(f"Gloo aborted {words.ranks(aborted)} on receiving more data than the call had room for.")
    followed, handling = [], []
    for view in failed:
        if view.raised and not is_bystander(view):
            followed.append(f"The {view.raised.type} on rank {view.rank} followed from it.")
        elif view.raised and view.raised.causes:
            handling.append(f"Rank {view.rank} was handling {view.raised.causes[-1][:200]}")
    return [*lines, *followed[:1], *handling[:1]]


def _overflow(waits: Waits, aborted: Sequence[RankView]) -> Finding:
    """Gloo's abort where the sizes are not recorded: a send, the splits of an all-to-all, or a log with no dump."""
    wait = next(iter(waits.of[aborted[0].rank][-1:]), None)
    call = wait.call if wait else None
    peers = [waits.views[call.peer]] if call and call.peer in waits.views and call.peer is not None else []
    return Finding(
        code=Code.COLLECTIVE_MISMATCH,
        certainty=Certainty.LIKELY,
        summary=f"{words.ranks(view.rank for view in aborted)} received more data than expected in "
        f"{call_names.name(aborted[0], call)}",
        locations=call_names.places((view, None) for view in [*aborted, *peers]),
        evidence=["Gloo aborts the process that receives too much, which need not be the one at fault."],
        fix="Give the call the same size and type on both sides: check each rank's shapes, and an all-to-all's splits.",
    )


def _timeout(waits: Waits, timed_out: Sequence[int]) -> Finding | None:
    gave_up = f"torch's timeout then ended {words.ranks(timed_out)}, which only waited."
    first = stalls.stalls(waits, timed_out)[0].finding
    named = first.ranks and (first.code is Code.GPU_STUCK or not any(rank in waits.of for rank in first.ranks))
    if not named and (cycle := deadlock.deadlocked(waits, waits.of)):
        return structs.replace(deadlock.finding(cycle, waits), certainty=Certainty.LIKELY).noting(gave_up)
    # With nobody to name, the network or a lost node is the better guess, and other rules cover those.
    return as_cause(first, gave_up) if named else None
