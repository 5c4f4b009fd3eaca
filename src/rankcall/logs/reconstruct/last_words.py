"""Gives fatal messages outside any traceback, and kills for lack of memory, to the ranks that died of them."""

import re
from collections.abc import Mapping, Sequence

from msgspec import structs

from rankcall.logs.model import Kind, Match, Place
from rankcall.logs.reconstruct.drafts import Draft, Drafts
from rankcall.model.failures import Clue, ClueKind, Ending
from rankcall.model.ranks import UNKNOWN_RANK
from rankcall.model.secrets import redact

_FATAL = re.compile(r"what\(\):|terminate called|Fatal Python error|Caught signal|watchdog thread terminated")


def add_last_words(job: Drafts) -> None:
    failed = {source: [draft for draft in drafts if draft.has_failed] for source, drafts in job.by_source().items()}
    for one in job.parsed.all(Kind.LAST_WORDS):
        drafts = _who_said(job, one, failed)
        for draft in [draft for draft in drafts if draft.pid and draft.pid == one.place.pid] or drafts:
            # A warning of NCCL's explains an error of NCCL's, and no other.
            beside_the_point = "NCCL WARN" in one.text and draft.raised and "NCCL" not in str(draft.raised)
            if len(draft.last_words) < 4 and not beside_the_point and not draft.hung_on_leaving:
                draft.last_words.append(redact(one.text))


def add_oom_kills(job: Drafts) -> None:
    """Gives the scheduler's or the kernel's word of an OOM kill to the ranks that it can have struck."""
    clues = [Clue(ClueKind.OOM_VICTIM, quote=str(one)) for one in job.parsed.all(Kind.OOM_KILL, Kind.KERNEL_KILL)]
    for draft in job.all() if clues else ():
        killed = draft.own_ending and draft.own_ending.signal == "SIGKILL" and not draft.raised
        if killed or "is killed by signal: Killed" in str(draft.raised):
            draft.clues = clues[:3]
            job.order.append((0, draft.rank))
        elif job.parsed.first(Kind.OOM_KILL):  # It may have been one of the rank's child processes.
            draft.clues = [structs.replace(clue, kind=ClueKind.OOM_NEARBY) for clue in clues[:3]]


def _who_said(job: Drafts, words: Match, failed: dict[str, list[Draft]]) -> list[Draft]:
    """The ranks that may have printed these last words. `failed`, by source, gains one that they alone reveal."""
    place, parsed = words.place, job.parsed
    fatal = Ending(signal=_fatal_signal(words.text)) if _FATAL.search(words.text) else None
    if (rank := job.topology.speaker(words)) is not None and (draft := job.of(rank, place)):
        if not (draft.raised or draft.ending):
            draft.ending = fatal or (Ending(status=1) if _ends_a_paste(job, place, failed) else None)
        return [draft]
    drafts = failed.get(place.source, [])[:64]
    if fatal:
        drafts = list(filter(_died_silently, drafts))
        reveals = not drafts and not parsed.first(Kind.WORK, Kind.NCCL_FAILED)
    else:
        reveals = _ends_a_paste(job, place, failed)
    if reveals:
        drafts = [Draft(UNKNOWN_RANK, place, ending=fatal or Ending(status=1))]
        job.unknown += drafts
        failed.setdefault(place.source, []).extend(drafts)
    return drafts


def _ends_a_paste(job: Drafts, warning: Place, failed: Mapping[str, Sequence[Draft]]) -> bool:
    """Whether NCCL's warning is all that a log shows of a failure. A job that has run also warns, as it exits."""
    ran = job.parsed.first(Kind.PROGRESS, Kind.FINISHED, Kind.WORKER_SUCCEEDED)
    return job.parsed.ends[warning.file] - warning.line < 20 and not any(failed.values()) and not ran


def _died_silently(draft: Draft) -> bool:
    return bool(draft.own_ending and draft.own_ending.signal) and not draft.timed_out


def _fatal_signal(text: str) -> str:
    return "SIGSEGV" if "Segmentation" in text else "SIGBUS" if "Bus error" in text else "SIGABRT"
