"""Hands the ranks of a log to the rules of a live job, and holds their answer to what a log can show."""

import re

from msgspec import structs

from rankcall.diagnose import candidates as usual
from rankcall.diagnose import fixes
from rankcall.diagnose.candidates import Candidate
from rankcall.diagnose.crash import exceptions, gpu_memory
from rankcall.diagnose.crash.root_cause import root_cause
from rankcall.diagnose.guesses import guessed
from rankcall.diagnose.hang import collective_mismatch, rules
from rankcall.diagnose.hang.wait_graph import Waits
from rankcall.diagnose.remedies import Remedy
from rankcall.diagnose.remedies.signs import remedy_for
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, said
from rankcall.logs.model import Kind
from rankcall.logs.reconstruct.job import RERUN, LoggedJob
from rankcall.logs.reconstruct.phase import phase
from rankcall.logs.reconstruct.recovery import FAILURES
from rankcall.logs.rules import hang_causes, last_output
from rankcall.model import backends
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding
from rankcall.model.ranks import UNKNOWN_RANK, JobSnapshot, RankView

# A live job's guess has the host's own facts to go on. A log's guess also lists what else it may be, and the command
# that decides.
_RIVALS = {
    Code.SHM_TOO_SMALL: (
        fixes.CHECK_THE_NODES,
        [
            usual.SMALL_SHM,
            Candidate(Code.RANK_CRASHED, "a memory-mapped file was cut short, or its file system failed"),
        ],
    ),
    Code.RANK_LEFT_EARLY: (RERUN, [usual.UNEVEN_STEPS, usual.ONE_RANK_CALL, usual.PEER_DIED]),
}
_FIND_ITS_ERROR = (
    "Pass that rank's own output too: standard error, or its log file if the launcher shows only some ranks "
    "(--local-ranks-filter, --redirects)."
)
_ONLY_AN_ABORT = re.compile(r"terminate called after throwing|Fatal Python error: Aborted")
_GPU_FULL = Candidate(Code.GPU_OUT_OF_MEMORY, "native code found no GPU memory left", gpu_memory.FIX)
_BEHIND_AN_ABORT = [
    Candidate(Code.RANK_STUCK, "NCCL's watchdog ended a hang", "That rank's output would then name the collective."),
    _GPU_FULL,
    Candidate(Code.RANK_CRASHED, "a GPU kernel failed", Remedy.ASYNCHRONOUS_CUDA.value),
    Candidate(Code.RANK_CRASHED, "a native library gave up", Remedy.REBUILD.value),
]
_STALLS = (Code.RANK_STUCK, Code.RANK_BUSY, Code.GPU_STUCK)


def failure(job: LoggedJob) -> Finding | None:
    """The cause behind failed ranks, or None if the live rules find none that a log bears out."""
    if not any(map(has_failed, job.snapshot.ranks)):
        return None
    found = root_cause(snapshot := _at_failure(job), job.order)
    # The rank that decoded garbage printed no number of its own, but the others' numbers may show a mismatch.
    garbage = any(map(exceptions.got_garbage, job.own_faults))
    if garbage and (mismatch := next(collective_mismatch.mismatches(Waits(snapshot)), None)):
        found = collective_mismatch.finding(mismatch)
    if not job.own_faults:
        if found.code is Code.CAUSE_UNKNOWN or (found.code in _STALLS and not job.recorded):
            return None  # Live, a rank that has not failed is known to be waited for. In a log it may just be unheard.
        if found.code is Code.RANK_CRASHED and _only_communication(job):
            return None
    elif found.code is Code.RANK_CRASHED and all(
        remedy_for(said(view)) is Remedy.NCCL_REASON for view in job.own_faults
    ):
        return None  # No rule knows NCCL's reason.
    return _as_far_as_a_log_shows(structs.replace(found, ranks=[r for r in found.ranks if r != UNKNOWN_RANK]), job)


def _at_failure(job: LoggedJob) -> JobSnapshot:
    """The ranks as a live snapshot shows them, before the launcher stops any.

    If one rank crashed by itself, the others' unspecific errors are left out.
    """
    own = set(map(id, job.own_faults))

    def seen(view: RankView) -> RankView:
        if own and id(view) not in own and has_failed(view) and not is_bystander(view):
            return RankView(rank=view.rank, host=view.host, groups=view.groups)
        return structs.replace(view, ending=None) if view.ending and view.ending.ours else view

    return structs.replace(job.snapshot, ranks=list(map(seen, job.snapshot.ranks)))


def _only_communication(job: LoggedJob) -> bool:
    """Whether the ranks that are no bystanders said only that NCCL, Gloo or the store had failed."""
    return any(view.raised or view.last_words for view in job.snapshot.ranks if not is_bystander(view))


def _as_far_as_a_log_shows(found: Finding, job: LoggedJob) -> Finding | None:
    work = job.log.first(Kind.WORK)
    if found.code is Code.COLLECTIVE_MISMATCH and found.certainty is Certainty.PROVEN and work and not job.recorded:
        doubt = "The watchdog's lines show neither the group's members nor the tensors' types."
        seen = phase(job)
        causes = hang_causes.of_a_mismatch(job, seen.phase, found.ranks)
        found = found.noting(*filter(None, [seen.sign]), str(work), doubt)
        if all(view.stack for view in job.snapshot.ranks if view.groups):  # The live rule chose its fix by these.
            return _with_command(guessed(found, causes, fixed=0), RERUN)
        return guessed(structs.replace(found, fix=f"{causes[0].fix} {RERUN}"), causes)
    if found.certainty is Certainty.LIKELY and found.code in _RIVALS:
        command, causes = _RIVALS[found.code]
        return _with_command(guessed(found, causes), command)
    if found.code is not Code.RANK_CRASHED:
        return found
    fatal = any(view.last_words for view in job.own_faults) or any(trace.reaches_entry for trace in job.log.traces)
    if not fatal and not job.log.first(*FAILURES):
        return guessed(found.noting("No launcher reports a failure here, so the error may have been caught."))
    if not any(view.raised or view.last_words for view in job.own_faults):
        # After a segmentation fault or the like, the signal says more than an earlier line does.
        chose_to_stop = all(map(_is_speechless, job.own_faults)) and not job.log.first(Kind.WORK, Kind.WORK_FAILED)
        if chose_to_stop and (told := last_output.printed_error(found, job)):
            return told
        found = found.noting(*last_output.last_lines(job))
    if _raised_after_a_timeout(job):
        doubt = "Other ranks had timed out before this was printed, so it may only have followed from a hang."
        return _with_command(guessed(found.noting(doubt), hang_causes.of_a_wait(job, phase(job).phase), fixed=0), RERUN)
    if _crashed_on_leaving(job):
        return structs.replace(
            found.noting("The training had already ended."), fix=f"{Remedy.TIDY_EXIT.value} Otherwise: {found.fix}"
        )
    # torch's watchdog aborts a rank that only waited, and a status alone says nothing.
    if all(_is_speechless(view) for view in job.own_faults):
        if job.log.first(Kind.WORK_FAILED):
            return None
        doubt = "This log holds no error of its own" + ", and another rank may have failed first" * (
            job.snapshot.world != 1
        )
        aborted = any(view.ending and view.ending.signal for view in job.own_faults)
        found = structs.replace(found.noting(f"{doubt}."), fix=f"{_FIND_ITS_ERROR} {RERUN}")
        if aborted and (short := job.log.all(Kind.GPU_NEARLY_FULL)):
            found = found.noting(f"A GPU was nearly full: {short[-1]}")
            return guessed(found, list(dict.fromkeys([_GPU_FULL, *_BEHIND_AN_ABORT])), fixed=0)
        return guessed(found, _BEHIND_AN_ABORT if aborted else (), fixed=0)
    return found


def _crashed_on_leaving(job: LoggedJob) -> bool:
    ended = any(not job.life.progressed(one.place, 1) for one in job.log.all(Kind.FINISHED))
    unexplained = (
        view.ending and view.ending.signal and not (view.raised or remedy_for(said(view))) for view in job.own_faults
    )
    return ended and bool(job.own_faults) and all(unexplained)


def _raised_after_a_timeout(job: LoggedJob) -> bool:
    timeout = job.log.first(Kind.WORK)
    types = {view.raised.type for view in job.own_faults if view.raised}
    errors = [trace.place for trace in job.log.traces if trace.raised and trace.raised.type in types]
    return bool(timeout and errors and all(place.follows(timeout.place) for place in errors))


def _is_speechless(view: RankView) -> bool:
    silent = not view.raised and all(map(_ONLY_AN_ABORT.search, view.last_words))
    return silent and (not view.ending or view.ending.signal in ("", "SIGABRT"))


def _with_command(found: Finding, command: str) -> Finding:
    return structs.replace(found, fix=f"{found.fix} {command}")


def standstill(job: LoggedJob) -> Finding | None:
    """The cause in recorder dumps with no log beside them. They are one snapshot, so only a mismatch is proof."""
    waits = Waits(_with_gloo_failures(job.snapshot))
    if mismatch := next(collective_mismatch.mismatches(waits), None):
        return collective_mismatch.finding(mismatch)
    if not waits.of:
        return None
    found = rules.as_cause(rules.suspect(waits, list(waits.of))[0].finding)
    if found.code is Code.GPU_STUCK and found.ranks:
        return found
    if found.ranks or found.code not in _STALLS:
        found = found.noting("A dump does not show whether a rank was idle, working or gone, or only a moment behind.")
        return structs.replace(found, certainty=Certainty.LIKELY, fix=RERUN)
    members = {member for group in waits.groups.values() for member in group.members}
    if 0 < len(undumped := sorted(members - waits.views.keys())) <= len(members) / 2:
        found = found.noting("A rank that has died, or is stuck holding the GIL, writes no dump.")
        return structs.replace(found, code=Code.RANK_STUCK, ranks=undumped, fix=RERUN)
    return structs.replace(found, code=Code.CAUSE_UNKNOWN, fix=fixes.TRY_THE_LINKS)


def _with_gloo_failures(snapshot: JobSnapshot) -> JobSnapshot:
    """Gloo records a collective that timed out as done. One that some member never issued was not."""
    lowest: dict[object, int] = {}
    groups_seen = (group for view in snapshot.ranks for group in view.groups)
    for group in (group for group in groups_seen if backends.of(group.backend).failed_call_counts_as_done):
        lowest[group.key] = min(group.issued or 0, lowest.get(group.key, group.issued or 0))
    views = []
    for view in snapshot.ranks:
        groups = list(view.groups)
        for index, group in enumerate(groups):
            if (last := lowest.get(group.key)) is not None:
                calls = [structs.replace(call, done=call.done and call.number <= last) for call in group.calls]
                groups[index] = structs.replace(group, calls=calls)
        views.append(structs.replace(view, groups=groups))
    return structs.replace(snapshot, ranks=views)
