"""Ranks that timed out, with no sign of whom they waited for."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose import candidates as usual
from rankcall.diagnose import fixes
from rankcall.diagnose.candidates import Candidate
from rankcall.diagnose.crash import out_of_step
from rankcall.diagnose.guesses import likely
from rankcall.diagnose.secondary_failures import is_timeout, said
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import EARLY, LoggedJob, first_timeout, places
from rankcall.logs.reconstruct.phase import Phase, phase
from rankcall.logs.rules import absent, hang_causes
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK

_HELD_THE_GIL = Candidate(
    Code.RANK_BUSY,
    "a long native call held the GIL, and the job had not hung at all",
    "Raise TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC, or set TORCH_NCCL_ENABLE_MONITORING=0.",
)


def build_lock(job: LoggedJob) -> Finding | None:
    wanted, moved = job.log.all(Kind.EXTENSION_WANTED), job.log.all(Kind.EXTENSION_MOVED)
    if not wanted or job.own_faults or not job.ends_on((one := wanted[-1]).place):
        return None
    if moved and not (one.place.follows(moved[-1].place) and "Loading" in moved[-1].text):
        return None  # A rank holds the lock and is building, or has loaded the extension since.
    causes = [
        usual.BUILD_LOCK._replace(fix=f"If nothing is building, delete what `find {one['folder']} -name lock` lists."),
        Candidate(Code.RANK_BUSY, "another job, or a node whose log is not here, is building in the same folder"),
    ]
    return likely(
        Code.STALE_STATE,
        "the ranks stopped at the lock of torch's extension cache",
        one,
        "No rank went on to build or load the extension.",
        job.log.first(Kind.CANCELLED, Kind.SIGNALLED),
        causes=causes,
        fix="",
    )


def monitor_fired(job: LoggedJob) -> Finding | None:
    """torch's heartbeat monitor ends a rank whose watchdog thread is itself stuck, so no collective is named."""
    if job.log.first(Kind.WORK, Kind.WORK_COUNTS) or not (one := job.log.first(Kind.WATCHDOG_STUCK)):
        return None
    hung = [view for view in job.snapshot.ranks if is_timeout(view)]
    who = words.ranks([view.rank for view in hung] or [UNKNOWN_RANK])
    seen = phase(job)
    causes = [usual.ONE_RANK_CALL, usual.UNMATCHED_SEND, usual.UNTIDY_EXIT, usual.LINK_STALLED, _HELD_THE_GIL]
    if seen.phase.is_a_hint:
        causes = list(dict.fromkeys([*hang_causes.of_a_wait(job, seen.phase)[:2], *causes]))
    summary = f"{who} hung in a call to CUDA or NCCL, until torch's monitor ended the job"
    found = hang_causes.ranked(Code.RANK_STUCK, summary, [seen.sign, one], causes)
    return structs.replace(found, locations=places(hung))


def stood_apart(job: LoggedJob) -> Finding | None:
    """The live rule, for a log in which only some ranks' watchdogs printed their calls."""
    return None if job.recorded else out_of_step.stood_apart(job.snapshot)


def first_transfer(job: LoggedJob) -> Finding | None:
    """NCCL started, and then its first collectives never finished."""
    works = [one for one in job.log.all(Kind.WORK) if "timeout" in one["what"]]
    ready = [one for one in job.log.all(Kind.NCCL_RANK) if one["stage"] == "COMPLETE"]
    routes = {one["route"]: one for one in job.log.all(Kind.NCCL_ROUTE)}
    if (
        job.trained
        or phase(job).phase is Phase.PREPARING
        or not (works or (ready and routes and job.ends_on(ready[-1].place)))
    ):
        return None
    if works and not 0 < min(one.number("seq") or 0 for one in works) <= (EARLY if routes else 3):
        return None
    one_node = not routes.keys() & {"NET/IB"} and not job.topology.several_nodes
    if one_node and not ("P2P" in routes or (not routes and _all_waited(job))):
        return None
    stuck = min(works, key=lambda one: one.number("seq") or 0) if works else ready[-1]
    route = next((routes[name] for name in ("NET/IB", "NET/Socket", "P2P") if name in routes), None)
    causes = hang_causes.of_a_wait(job, Phase.STARTING, everyone=_all_waited(job))
    where = "between the GPUs" if one_node else "over RDMA" if "NET/IB" in routes else "between the nodes"
    summary = f"NCCL started, but its first transfers {where} never finished"
    found = likely(causes[0].code, summary, route, stuck, causes=causes, fix=fixes.TRY_THE_LINKS)
    return structs.replace(found, locations=places(job.snapshot.ranks))


def _all_waited(job: LoggedJob) -> bool:
    ranks = {view.rank for view in job.waiters}
    return job.shows_every_rank and len(ranks) == job.snapshot.world > 1 and UNKNOWN_RANK not in ranks


def timed_out(job: LoggedJob) -> Finding | None:
    """Ranks gave up waiting, and the log does not show for whom."""
    waiters = job.waiters
    timeout, works = first_timeout(job), job.log.all(Kind.WORK)
    if not (waiters or job.log.first(Kind.WORK_FAILED) or any("timeout" in one["what"] for one in works)):
        return None
    if not waiters and job.log.first(Kind.NCCL_FAILED):
        return None
    seen, everyone = phase(job), _all_waited(job)
    named = {one.place.rank for one in job.log.all(Kind.WORK_FAILED) if one.place.rank is not None}
    stuck = absent.only_stuck(job)
    ranks = absent.heard_timing_out(job) or named - stuck
    unheard = {view.rank for view in waiters} - ranks - stuck - {UNKNOWN_RANK}
    who = "every rank" if everyone and not (unheard or stuck) else words.ranks(ranks) if ranks else "ranks"
    others = absent.not_heard_timing_out(job, ranks | unheard | stuck)
    calls = list(dict.fromkeys(one["op"] + f" #{one['seq']}" * bool(one["seq"]) for one in works))
    sizes = _in_different_sizes(job)
    if sizes:
        code, causes = Code.COLLECTIVE_MISMATCH, hang_causes.of_a_mismatch(job, seen.phase, ())
        passed = [f"{one['inputs']} elements on rank {one['rank']}" for one in sizes]
        what = f"the ranks passed different sizes to {sizes[0]['op']} #{sizes[0]['seq']}: {words.listing(passed, 3)}"
    elif _in_different_calls(job):
        code, causes = Code.COLLECTIVE_MISMATCH, hang_causes.of_a_mismatch(job, seen.phase, ())
        what = "the ranks timed out in different calls"
    else:
        causes = hang_causes.of_a_wait(job, seen.phase, everyone=everyone)
        if _rank_0_stayed_away(job, seen.phase, ranks, others):
            causes = [usual.RANK_0_ELSEWHERE, *(cause for cause in causes if cause is not usual.WORKING_ALONE)]
            del causes[hang_causes.MAX_CAUSES - 1 : -1]
        code = causes[0].code if seen.phase.is_a_hint else Code.CAUSE_UNKNOWN
        what = f"{who} timed out " + (f"in {words.listing(calls, 3)}" if calls else "waiting for the others")
    summary = f"the job hung {seen.phase.value}".rstrip() + f": {what}"
    quotes: list[object] = [*list({one["op"]: one for one in works}.values())[:2], job.log.first(Kind.GLOO_TIMEOUT)]
    quotes = [*sizes[:2]] or (quotes if works else [timeout or said(waiters[0])[:400]])
    quotes.append(absent.stuck_watchdogs(stuck))
    if unheard:
        quotes.append(f"{words.ranks(unheard).capitalize()} aborted too, for a reason that is not in this log.")
    if others and not sizes:
        doubt = "the launcher was quicker" if job.shows_every_rank else "the log is cut"
        quotes.append(f"This log shows no timeout of {words.ranks(others)}: unless {doubt}, that is where to look.")
    unclear = (code is Code.CAUSE_UNKNOWN or seen.phase is Phase.COPYING) and not (everyone and not unheard)
    return structs.replace(
        hang_causes.ranked(code, summary, [seen.sign, *quotes], causes, unclear), locations=places(waiters)
    )


def _rank_0_stayed_away(job: LoggedJob, at: Phase, heard: set[int], others: Sequence[int]) -> bool:
    """Rank 0 is the usual sender of a broadcast, and the rank that scripts give work of its own."""
    works = job.log.all(Kind.WORK)
    received = bool(works) and all(one["op"] == "BROADCAST" for one in works)
    if at is Phase.STARTING:  # A path that does not work stops the very first calls, whichever rank reports it.
        received = received and all((one.number("seq") or 0) > hang_causes.CONSTRUCTOR_CALLS for one in works)
    elif at.is_a_hint:
        return False
    return 0 in others and (received or (len(others) == 1 and len(heard) > 2))


def _in_different_sizes(job: LoggedJob) -> list[Match]:
    """A line for each size that ranks passed to one collective, if they differ where they must not."""
    calls: dict[object, dict[str, Match]] = defaultdict(dict)
    for one in job.log.all(Kind.WORK):
        # A rank with another number in its group may be in a group of its own.
        if one["seq"] and one["inputs"] and one["rank"] and not one.in_a_subgroup:
            calls[one["seq"], one["op"]].setdefault(one["inputs"], one)
    groups = {one["group"] for one in job.log.all(Kind.WORK_COUNTS) if one["seq"]}
    for by_size in calls.values() if len(groups) <= 1 else ():
        lines = list(by_size.values())
        if len({one["rank"] for one in lines}) == len(lines) > 1 and all(map(_takes_one_size, lines)):
            return lines
    return []


def _takes_one_size(work: Match) -> bool:
    """A coalesced call may be a batch of sends. It is a batch of gathers or scatters if one size divides the other."""
    small, large = sorted((int(work["inputs"]), int(work["outputs"])))
    if work["op"] == "COALESCED":
        return 0 < small < large and large % small == 0
    return any(name in work["op"] for name in ("ALLREDUCE", "ALLGATHER", "REDUCE_SCATTER", "BROADCAST"))


def _in_different_calls(job: LoggedJob) -> bool:
    """Sends and receives rightly differ, and so do the calls of groups that have different members."""
    works = job.log.all(Kind.WORK)
    if job.waited_for_one_peer or any(one.in_a_subgroup for one in works):
        return False
    first_ops = {one["rank"]: one["op"] for one in reversed(works)}
    return len(set(first_ops.values())) > 1 or bool(works and job.log.first(Kind.GLOO_TIMEOUT))
