"""Builds from a log the JobSnapshot that a live job would have shown. A rank that the log does not name is rank -1."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from rankcall.diagnose.secondary_failures import is_bystander
from rankcall.logs.model import Kind, Match, ParsedLog, Place, Trace
from rankcall.logs.reconstruct.exits import Exit, exits
from rankcall.logs.reconstruct.topology import LARGEST_WORLD, RECORDED_AFTER, Topology
from rankcall.model.calls import Call, Frame, GroupView
from rankcall.model.failures import Ending, Raised
from rankcall.model.ranks import JobSnapshot, RankView
from rankcall.model.secrets import redact

UNKNOWN = -1

_LAUNCHER_ERROR = re.compile(
    r"ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|Rendezvous\w*Error|CalledProcessError"
)
_LAUNCHER_FILE = re.compile(
    r"torch/distributed/(?:launcher/api|run|launch)\.py|torch/distributed/elastic/(?:agent|rendezvous)/"
    r"|accelerate/commands/(?:launch|accelerate_cli)\.py|deepspeed/launcher/"
)
_FATAL = re.compile(r"what\(\):|terminate called|Fatal Python error|Caught signal")
# The watchdog's OpType in the recorder's spelling.
_OPS = {"ALLREDUCE": "all_reduce", "ALLGATHER": "all_gather", "ALLTOALL": "all_to_all"}
_UNNUMBERED = ("SEND", "RECV", "RECVANYSOURCE", "COALESCED")  # These do not count with the collectives.


def is_launchers(trace: Trace) -> bool:
    """Whether a launcher raised this, and not a rank."""
    if trace.place.rank is not None:
        return False
    if any(_LAUNCHER_FILE.search(frame.file) for frame in trace.stack):
        return True
    name = trace.raised.type if trace.raised else ""
    return bool(_LAUNCHER_ERROR.search(name)) and ("CalledProcess" not in name or not trace.stack)


@dataclass
class _Draft:
    rank: int
    place: Place
    host: str = ""
    pid: int | None = None
    ending: Ending | None = None
    raised: Raised | None = None
    stack: Sequence[Frame] = ()
    timed_out: Place | None = None
    last_words: list[str] = field(default_factory=list)
    groups: list[GroupView] = field(default_factory=list)


class Builder:
    def __init__(self, parsed: ParsedLog, topology: Topology) -> None:
        self._parsed, self._topology = parsed, topology
        self._ranks: dict[int, _Draft] = {}
        self._unknown: list[_Draft] = []
        self._order: list[tuple[int, int]] = []

    def build(self, recorded: Mapping[int, Sequence[GroupView]]) -> tuple[JobSnapshot, list[int]]:
        """The snapshot, and the ranks in the order in which they failed."""
        for place in self._parsed.speakers:
            self._draft(self._topology.rank(place), place)
        found = exits(self._parsed, self._topology)
        for one in found:
            if draft := self._draft(one.rank, one.place):
                draft.host, draft.pid, draft.ending = one.host or draft.host, one.pid, draft.ending or one.ending
        self._add_watchdogs()
        self._add_traces()
        self._add_unknown_exits([one for one in found if one.rank is None])
        self._add_last_words()
        for rank, groups in recorded.items():
            if draft := self._draft(rank, Place("", 0, "")):
                draft.groups = list(groups)
        views = [self._view(draft) for draft in [*self._unknown, *(self._ranks[rank] for rank in sorted(self._ranks))]]
        members = [run[1] for groups in recorded.values() for group in groups for run in group.members[-1:]]
        world = min(LARGEST_WORLD, max(self._topology.world(), max(self._ranks, default=-1) + 1, *members))
        order = [rank for _, rank in sorted(self._order)]
        return JobSnapshot(world=world, ranks=views), list(dict.fromkeys([*order, *(one.rank or 0 for one in found)]))

    def _draft(self, rank: int | None, place: Place) -> _Draft | None:
        if rank is None or rank >= LARGEST_WORLD:
            return None
        return self._ranks.setdefault(rank, _Draft(rank, place))

    def _view(self, draft: _Draft) -> RankView:
        ending = draft.ending
        # A rank that has reported its failure may be signalled before it gets to exit.
        if (draft.raised or draft.timed_out) and not (ending and ending.failed and not ending.ours):
            ending = Ending(status=1) if draft.raised else Ending(signal="SIGABRT")
        return RankView(
            rank=draft.rank,
            host=draft.host or self._topology.host(draft.place.source),
            ending=None if ending == Ending() else ending,
            raised=draft.raised,
            stack=draft.raised.stack if draft.raised else draft.stack,
            last_words=draft.last_words,
            groups=draft.groups,
            backends=sorted({group.backend for group in draft.groups}),
        )

    def _add_watchdogs(self) -> None:
        counts: dict[object, Match] = {}
        for one in self._parsed.all(Kind.WORK_COUNTS):
            counts.setdefault((self._speaker(one), one["seq"]), one)
        for one in self._parsed.all(Kind.WORK, Kind.WATCHDOG_STUCK):
            draft = self._draft(self._speaker(one), one.place)
            if draft and not draft.timed_out:
                draft.timed_out = one.place
                draft.last_words.append(redact(one.text))
                draft.groups += _group(one, counts.get((draft.rank, one["seq"])), draft.rank)

    def _speaker(self, one: Match) -> int | None:
        """`[Rank N]` counts within the group, so the line's prefix is believed first."""
        return rank if (rank := self._topology.rank(one.place)) is not None else one.number("rank")

    def _add_traces(self) -> None:
        recorded = {(row.place.file, row.place.line + RECORDED_AFTER): row.rank for row in self._topology.rows}
        loose: dict[str, list[Trace]] = defaultdict(list)
        for trace in self._parsed.traces:
            if is_launchers(trace):
                continue
            rank = recorded.get((trace.place.file, trace.start), self._topology.rank(trace.place))
            if draft := self._draft(rank, trace.place):
                self._take(draft, trace)
            else:
                loose[trace.place.source].append(trace)
        by_source = self._by_source()
        for source, traces in loose.items():
            self._deal(traces, by_source.get(source, []))

    def _take(self, draft: _Draft, trace: Trace) -> None:
        # After its watchdog has aborted the communicator, a rank raises whatever the unfinished data leads to.
        if trace.raised and not draft.raised and not (draft.timed_out and trace.place.follows(draft.timed_out)):
            draft.raised = structs.replace(trace.raised, message=redact(trace.raised.message))
            self._order.append((trace.place.line, draft.rank))
        elif trace.kind == "collective":
            draft.stack = trace.stack
            draft.groups = [
                structs.replace(group, calls=[structs.replace(call, stack=trace.stack) for call in group.calls])
                for group in draft.groups
            ]
        else:
            draft.stack = draft.stack or trace.stack

    def _deal(self, traces: Sequence[Trace], drafts: Sequence[_Draft]) -> None:
        """Gives tracebacks without a prefix to the ranks that failed, where that is no guess."""
        failed = [draft for draft in drafts if draft.ending and draft.ending.failed and not draft.ending.ours]
        fatal = [trace for trace in traces if trace.kind == "fatal"]
        if len(signalled := [draft for draft in failed if draft.ending and draft.ending.signal]) == 1 and fatal:
            self._take(signalled[0], fatal[0])
        timed_out = next((draft.timed_out for draft in drafts if draft.timed_out), None)
        known = {_gist(draft.raised) for draft in drafts if draft.raised}
        raised = [
            trace
            for trace in traces
            if trace.raised and _gist(trace.raised) not in known and not (timed_out and trace.place.follows(timed_out))
        ]
        takers = [draft for draft in failed if not draft.raised and draft.ending and draft.ending.status]
        if known and not takers:
            # The ranks' own errors are all accounted for. This one was caught, or is a child process's.
            raised = [trace for trace in raised if trace.kind == "traceback" and not _any_own_fault(drafts)]
        if len({_gist(trace.raised) for trace in raised if trace.raised}) == 1 and 0 < len(takers) <= len(raised):
            for draft, trace in zip(takers, raised, strict=False):
                self._take(draft, trace)
            # Others printed the same error before the launcher stopped them.
            stopped = [draft for draft in drafts if not draft.raised and draft.ending and draft.ending.ours]
            for draft in stopped if len(raised) == len(takers) + len(stopped) else ():
                self._take(draft, raised[-1])
            return
        for trace in raised:
            self._unknown.append(_Draft(UNKNOWN, trace.place))
            self._take(self._unknown[-1], trace)
        for draft in takers if raised else ():
            draft.ending = None  # It raised one of them, and the log does not say which.

    def _by_source(self) -> dict[str, list[_Draft]]:
        drafts: dict[str, list[_Draft]] = defaultdict(list)
        for draft in [*self._unknown, *self._ranks.values()]:
            drafts[draft.place.source].append(draft)
        return drafts

    def _add_unknown_exits(self, found: Sequence[Exit]) -> None:
        """An exit that the errors of the same source do not account for is that of a rank that said nothing."""
        by_source = self._by_source()
        anyone_raised = any(draft.raised for drafts in by_source.values() for draft in drafts)
        for one in found:
            aborted = any(draft.timed_out for draft in by_source.get(one.place.source, []))
            if not (aborted and one.ending.signal in ("SIGABRT", "")) and (one.ending.signal or not anyone_raised):
                self._unknown.append(_Draft(UNKNOWN, one.place, ending=one.ending))

    def _add_last_words(self) -> None:
        failed = {source: list(filter(_has_failed, drafts)) for source, drafts in self._by_source().items()}
        for one in self._parsed.all(Kind.LAST_WORDS):
            drafts = self._who_said(one, failed)
            for draft in [draft for draft in drafts if draft.pid and draft.pid == one.place.pid] or drafts:
                if len(draft.last_words) < 4:
                    draft.last_words.append(redact(one.text))

    def _who_said(self, words: Match, failed: dict[str, list[_Draft]]) -> list[_Draft]:
        """The ranks that may have printed these last words. `failed`, by source, gains one that they alone reveal."""
        place, parsed = words.place, self._parsed
        fatal = Ending(signal=_fatal_signal(words.text)) if _FATAL.search(words.text) else None
        if (rank := self._topology.rank(place)) in self._ranks:
            draft = self._ranks[rank]
            if not (draft.raised or draft.ending):
                draft.ending = fatal
            return [draft]
        drafts = failed.get(place.source, [])[:64]
        if fatal:
            drafts = list(filter(_died_silently, drafts))
            reveals = not drafts and not parsed.first(Kind.WORK, Kind.NCCL_FAILED)
        else:  # A paste of NCCL's warning alone.
            at_end = parsed.ends[place.file] - place.line < 20
            reveals = at_end and not any(failed.values()) and _never_ran(parsed)
        if reveals:
            drafts = [_Draft(UNKNOWN, place, ending=fatal or Ending(status=1))]
            self._unknown += drafts
            failed.setdefault(place.source, []).extend(drafts)
        return drafts


def _never_ran(parsed: ParsedLog) -> bool:
    """NCCL warns of CUDA failures in a healthy job too, as the process exits."""
    return not parsed.first(Kind.PROGRESS, Kind.FINISHED, Kind.WORKER_SUCCEEDED)


def _own(ending: Ending) -> bool:
    return ending.failed and not ending.ours


def _has_failed(draft: _Draft) -> bool:
    return bool(draft.raised or draft.timed_out or (draft.ending and _own(draft.ending)))


def _died_silently(draft: _Draft) -> bool:
    return bool(draft.ending and _own(draft.ending) and draft.ending.signal) and not draft.timed_out


def _fatal_signal(text: str) -> str:
    return "SIGSEGV" if "Segmentation" in text else "SIGBUS" if "Bus error" in text else "SIGABRT"


def _any_own_fault(drafts: Sequence[_Draft]) -> bool:
    return any(not is_bystander(RankView(rank=0, host="", raised=draft.raised)) for draft in drafts if draft.raised)


def _gist(raised: Raised) -> tuple[str, str]:
    return raised.type, re.sub(r"\d+", "", raised.message.partition("\n")[0])[:60]


def _group(work: Match, counts: Match | None, rank: int) -> list[GroupView]:
    """The collective that a watchdog gave up on, if the log shows which group it belongs to."""
    number, op = work.number("seq"), work["op"]
    in_subgroup = work.number("rank") not in (None, rank)
    if not number or op in _UNNUMBERED or (in_subgroup and not (counts and counts["named"])):
        return []
    call = Call(
        op=re.sub("|".join(_OPS), lambda found: _OPS[found[0]], op).lower().replace("all_to_all_base", "all_to_all"),
        number=number,
        inputs=((int(work["inputs"]),),) if work["inputs"] else (),
        outputs=((int(work["outputs"]),),) if work["outputs"] else (),
    )
    issued = max(number, counts.number("enqueued") or 0) if counts else None
    return [GroupView(name=counts["group"] if counts else "0", backend="nccl", issued=issued, calls=[call])]
