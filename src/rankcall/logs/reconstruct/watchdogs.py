"""Gives each rank the collective that its NCCL watchdog gave up on."""

import re
from collections.abc import Sequence

from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.drafts import Drafts
from rankcall.logs.reconstruct.exits import Exit
from rankcall.model.backends import NCCL
from rankcall.model.calls import ANY_TYPE, Call, GroupView
from rankcall.model.secrets import redact

ABORTS = ("SIGABRT", "SIGSEGV")  # How a rank ends once its watchdog has given up.
# The watchdog's OpType in the recorder's spelling.
_OPS = {"ALLREDUCE": "all_reduce", "ALLGATHER": "all_gather", "ALLTOALL": "all_to_all"}
_UNNUMBERED = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")  # These do not count with the collectives.


def add_watchdogs(job: Drafts) -> None:
    counts: dict[object, Match] = {}
    for one in job.parsed.all(Kind.WORK_COUNTS):
        counts.setdefault((job.topology.speaker(one), one["seq"]), one)
    for one in job.parsed.all(Kind.WORK, Kind.WATCHDOG_STUCK):
        draft = job.of(job.topology.speaker(one), one.place)
        if draft and not draft.timed_out:
            draft.timed_out = one.place
            draft.last_words.append(redact(one.text))
            draft.groups += _group(one, counts.get((draft.rank, one["seq"])), draft.rank)


def add_unheard_watchdogs(job: Drafts, found: Sequence[Exit]) -> None:
    """A rank that aborts in silence after a timeout on its node has timed out too. Its lines were filtered out."""
    timeouts = {one.place.source: one for one in reversed(job.parsed.all(Kind.WORK, Kind.WATCHDOG_STUCK))}
    spoke = {job.topology.speaker(one) for one in job.parsed.all(Kind.LAST_WORDS)}
    for one in found:
        draft, timeout = job.ranks.get(one.rank) if one.rank is not None else None, timeouts.get(one.place.source)
        silent = draft and not (draft.raised or draft.timed_out or draft.rank in spoke)
        if draft and timeout and silent and one.ending.signal in ABORTS and not timeout.place.follows(one.place):
            draft.timed_out = timeout.place
            draft.last_words.append(redact(timeout.text))


def _group(work: Match, counts: Match | None, rank: int) -> list[GroupView]:
    """The collective that a watchdog gave up on, if the log shows which group it belongs to."""
    number, op = work.number("seq"), work["op"]
    in_subgroup = work.number("rank") not in (None, rank)
    if not number or op in _UNNUMBERED or (in_subgroup and not (counts and counts["named"])):
        return []
    call = Call(
        op=re.sub("|".join(_OPS), lambda found: _OPS[found[0]], op).lower().replace("all_to_all_base", "all_to_all"),
        number=number,
        dtype=ANY_TYPE,
        inputs=((int(work["inputs"]),),) if work["inputs"] else (),
        outputs=((int(work["outputs"]),),) if work["outputs"] else (),
    )
    issued = max(number, counts.number("enqueued") or 0) if counts else None
    return [GroupView(name=counts["group"] if counts else "0", backend=NCCL.name, issued=issued, calls=[call])]
