"""Hands the ranks of a log to the rules of a live job, and holds their answer to what a log can show."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.crash.root_cause import root_cause
from rankcall.diagnose.hang import collective_mismatch, rules
from rankcall.diagnose.hang.wait_graph import Waits
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, said
from rankcall.logs.model import Kind
from rankcall.logs.reconstruct.job import CHECK, MISMATCH, RERUN, TEST, LoggedJob, likely
from rankcall.logs.reconstruct.recovery import FAILURES
from rankcall.logs.rules import timeouts
from rankcall.model import words
from rankcall.model.calls import GroupView
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding
from rankcall.model.ranks import JobSnapshot, RankView

# CUDACachingAllocator.cpp, from torch 2.1 on and before. In a container it cannot tell which process is its own.
_TOTAL = ("total capaci?ty of SIZE", "SIZE total capacity")
_FREE = ("SIZE is free", "SIZE free;")
_OWN = ("this process has SIZE", "SIZE reserved in total", "SIZE is allocated by PyTorch.{0,200}? SIZE is reserved")
_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_RIVALS = {
    Code.SHM_TOO_SMALL: (
        CHECK,
        [
            (Code.SHM_TOO_SMALL, "/dev/shm is full; Docker gives it 64 MB"),
            (Code.RANK_CRASHED, "a memory-mapped file was cut short, or its file system failed"),
        ],
    ),
    Code.DATA_CORRUPTED: (TEST, [(Code.DATA_CORRUPTED, "a link or a GPU pair alters data"), MISMATCH]),
    Code.RANK_LEFT_EARLY: (RERUN, [(Code.RANK_LEFT_EARLY, "it ran out of data, or stopped by itself"), MISMATCH]),
    Code.COLLECTIVE_MISMATCH: (RERUN, [MISMATCH, (Code.MODEL_MISMATCH, "the ranks built different models")]),
}
_STALLS = (Code.RANK_STUCK, Code.RANK_BUSY)


def failure(job: LoggedJob) -> Finding | None:
    """The cause behind failed ranks, or None if the live rules find none that a log bears out."""
    if not any(map(has_failed, job.snapshot.ranks)):
        return None
    found = root_cause(snapshot := _at_failure(job), job.order)
    # The rank that decoded garbage printed no number of its own, but the others' numbers may show a mismatch.
    if found.code is Code.DATA_CORRUPTED and (mismatch := next(collective_mismatch.mismatches(Waits(snapshot)), None)):
        found = collective_mismatch.finding(mismatch)
    if found.code is Code.CAUSE_UNKNOWN or (found.code in _STALLS and not job.recorded):
        return None  # Live, a rank that has not failed is known to be waited for. In a log it may just be unheard.
    if found.code is Code.RANK_CRASHED and not job.own_faults and _only_communication(job):
        return None
    return _with_rivals(_adjust_for_log(_reworded(found), job))


def _reworded(found: Finding) -> Finding:
    """A live job knows every rank's number, and is run by rankcall."""

    def text(sentence: str) -> str:
        sentence = re.sub(r"\branks -1(?:(?:-|, )\d+)+", "some ranks", re.sub(r"\brank -1\b", "a rank", sentence))
        return sentence.replace(", which rankcall did not send", "")

    ranks = [rank for rank in found.ranks if rank >= 0]
    return structs.replace(found, summary=text(found.summary), evidence=list(map(text, found.evidence)), ranks=ranks)


def _at_failure(job: LoggedJob) -> JobSnapshot:
    """A live look comes before the launcher stops anyone. Beside a rank's own fault, a vague error is an echo."""
    own = set(map(id, job.own_faults))

    def seen(view: RankView) -> RankView:
        if own and id(view) not in own and has_failed(view) and not is_bystander(view):
            return RankView(rank=view.rank, host=view.host, groups=view.groups)
        groups = view.groups if job.recorded else list(map(_as_bytes, view.groups))
        return structs.replace(view, groups=groups, ending=None if view.ending and view.ending.ours else view.ending)

    return structs.replace(job.snapshot, ranks=list(map(seen, job.snapshot.ranks)))


def _as_bytes(group: GroupView) -> GroupView:
    """The watchdog counts elements and names no type. With any one type for all, the rules compare the counts."""
    return structs.replace(group, calls=[structs.replace(call, dtype="Byte") for call in group.calls])


def _only_communication(job: LoggedJob) -> bool:
    """Whether the ranks that are no bystanders said only that NCCL, Gloo or the store had failed."""
    return any(view.raised for view in job.snapshot.ranks if not is_bystander(view))


def _adjust_for_log(found: Finding, job: LoggedJob) -> Finding:
    if found.code is Code.COLLECTIVE_MISMATCH and not job.recorded and (work := job.log.first(Kind.WORK)):
        summary, *evidence = (text.replace("] uint8", "] elements") for text in (found.summary, *found.evidence))
        doubt = "The watchdog's lines show neither the group's members nor the tensors' types."
        found = structs.replace(found, summary=summary, evidence=[*evidence, str(work), doubt])
        return _likely(found, RERUN)
    if found.code is Code.RANK_LEFT_EARLY and (farewell := timeouts.farewell(job, found.ranks)):
        return structs.replace(found, certainty=Certainty.PROVEN).noting(str(farewell))
    if (
        found.code is Code.GPU_OUT_OF_MEMORY
        and job.own_faults
        and (share := _share_of_others(said(job.own_faults[0]))) > 0.5
    ):
        causes = [
            (Code.STALE_STATE, "ranks of an earlier run, or another job, still hold the memory"),
            (Code.GPU_DUPLICATE, "this job's ranks all put their model on one GPU"),
        ]
        summary = f"{found.summary}, of which other processes hold {share:.0%}"
        fix = "`nvidia-smi` on that node lists the holders. End those that are left over."
        held = likely(Code.STALE_STATE, summary, *found.evidence, causes=causes, nodes=found.nodes, fix=fix)
        return structs.replace(held, locations=found.locations)
    if found.code is Code.RANK_KILLED and "SIGKILL" in found.summary:
        return found.noting("The usual sender is the kernel, when the host or the container is out of memory.")
    if found.code is Code.RANK_CRASHED and not found.locations and not job.log.first(*FAILURES):
        return _likely(found.noting("No launcher reports a failure here, so the error may have been caught."), RERUN)
    speechless = not any(view.raised or view.last_words for view in job.own_faults)
    if found.code is Code.RANK_CRASHED and speechless and ("status" in found.summary or "SIGABRT" in found.summary):
        return _likely(found.noting("Its own error is not in this log, and may have followed from another's."), RERUN)
    return found


def _share_of_others(message: str) -> float:
    """The part of the GPU that is neither free nor this process's, from the figures of torch's allocator."""
    total, free, own = (_bytes_in(message, wordings) for wordings in (_TOTAL, _FREE, _OWN))
    return (total - free - own) / total if total and free is not None and own is not None else 0


def _bytes_in(message: str, wordings: Sequence[str]) -> float | None:
    """The sum of the sizes in the first wording that fits."""
    for wording in wordings:
        if found := re.search(wording.replace("SIZE", r"\b(\d{1,9}(?:\.\d+)? \w+)"), message):
            return sum(float(number) * _UNITS.get(unit, 1) for number, unit in map(str.split, found.groups()))
    return None


def _with_rivals(found: Finding) -> Finding:
    """A live job's guess has had the host's own facts to go on. A log's guess lists what else it may be."""
    if found.certainty is Certainty.PROVEN or found.code not in _RIVALS:
        return found
    command, causes = _RIVALS[found.code]
    fix = found.fix if "`rankcall" in found.fix else f"{found.fix} {command}"
    listed = likely(found.code, found.summary, *found.evidence, causes=causes, fix=fix)
    return structs.replace(found, evidence=listed.evidence, fix=fix)


def _likely(found: Finding, command: str) -> Finding:
    return structs.replace(found, certainty=Certainty.LIKELY, fix=f"{found.fix} {command}")


def standstill(job: LoggedJob) -> Finding | None:
    """The cause in recorder dumps with no log beside them. They are one snapshot, so only a mismatch is proof."""
    waits = Waits(_with_gloo_failures(job.snapshot))
    if mismatch := next(collective_mismatch.mismatches(waits), None):
        return collective_mismatch.finding(mismatch)
    if not waits.of:
        return None
    found = rules.as_cause(rules.suspect(waits, list(waits.of))[0].finding)
    if found.ranks or found.code not in _STALLS:
        found = found.noting("A dump does not show whether a rank was idle, working or gone, or only a moment behind.")
        return structs.replace(found, certainty=Certainty.LIKELY, fix=RERUN)
    if laggards := _laggards(waits):
        summary = f"{words.ranks(laggards)} never finished collectives that the rest of the group finished"
        why = "That is what a GPU error leaves behind: the CPU has issued calls that no longer complete."
        fix = "Read the output of those ranks, and look for Xid lines in `dmesg -T` on their hosts."
        return structs.replace(found, summary=summary, ranks=laggards, evidence=[why], fix=fix)
    members = {member for group in waits.groups.values() for member in group.members}
    if 0 < len(undumped := sorted(members - waits.views.keys())) <= len(members) / 2:
        found = found.noting("A rank that has died, or is stuck holding the GIL, writes no dump.")
        return structs.replace(found, ranks=undumped, fix=RERUN)
    return structs.replace(found, code=Code.CAUSE_UNKNOWN, fix=TEST)


def _laggards(waits: Waits) -> list[int]:
    """Ranks whose oldest unfinished collective is well before another member's. A root may be ahead by one."""
    found: set[int] = set()
    for group in waits.groups.values():
        pending = {
            rank: [one.number for one in side.calls if one.number and not one.done]
            for rank, side in group.sides.items()
        }
        oldest = {rank: min(numbers) for rank, numbers in pending.items() if numbers}
        ahead = max(oldest.values(), default=0)
        found.update(rank for rank, number in oldest.items() if number < ahead - 1)
    return sorted(found)


def _with_gloo_failures(snapshot: JobSnapshot) -> JobSnapshot:
    """Gloo records a collective that timed out as done. One that some member never issued was not."""
    lowest: dict[object, int] = {}
    for group in (group for view in snapshot.ranks for group in view.groups if group.backend == "gloo"):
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
