"""Builds from a log the JobSnapshot that a live job would have shown."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from msgspec import structs

from rankcall.diagnose.crash.exceptions import gist
from rankcall.diagnose.remedies.signs import CHILD_DIED
from rankcall.diagnose.secondary_failures import is_bystander
from rankcall.logs.model import Kind, Match, ParsedLog, Place, Trace
from rankcall.logs.reconstruct.exits import Exit, exits
from rankcall.logs.reconstruct.topology import LARGEST_WORLD, RECORDED_AFTER, Topology
from rankcall.model.backends import NCCL
from rankcall.model.calls import ANY_TYPE, Call, Frame, GroupView
from rankcall.model.failures import Clue, ClueKind, Ending, Raised
from rankcall.model.ranks import UNKNOWN_RANK, JobSnapshot, RankView
from rankcall.model.secrets import redact
from rankcall.model.stacks import passes_through

_LAUNCHER_ERROR = re.compile(
    r"ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|Rendezvous\w*Error|CalledProcessError"
)
_LAUNCHER_FILE = re.compile(
    r"torch/distributed/(?:launcher/api|run|launch)\.py|torch/distributed/elastic/(?:agent|rendezvous)/"
    r"|accelerate/commands/(?:launch|accelerate_cli)\.py|deepspeed/launcher/"
)
_FATAL = re.compile(r"what\(\):|terminate called|Fatal Python error|Caught signal|watchdog thread terminated")
_IN_A_CHILD = re.compile(r"multiprocess(?:ing)?/(?:spawn\.py:spawn_main|process\.py:_bootstrap)")
_ABORTS = ("SIGABRT", "SIGSEGV")  # How a rank ends once its watchdog has given up.
# What a rank raises as the job is torn down around it.
_AFTERMATH = re.compile(
    r"CUDA error: (?!out of memory|uncorrectable)|killed by signal: (?:Terminated|Aborted)|\) exited unexpectedly"
    r"|^(?:BrokenPipe|ConnectionReset|ConnectionRefused|EOF)Error"
)
_OWN_DEVICE = re.compile(r"out of memory\..{0,60}?\bGPU (\d{1,2})[; ]")  # In the words of torch's allocator.
_OWN_RANK = re.compile(r"(?:did not receive grad for|communicator was aborted on) rank (\d{1,6})")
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
    uncaught: bool = False  # Its traceback goes all the way to the program's entry.
    stack: Sequence[Frame] = ()
    timed_out: Place | None = None
    last_words: list[str] = field(default_factory=list)
    clues: Sequence[Clue] = ()
    groups: list[GroupView] = field(default_factory=list)


class Builder:
    def __init__(self, parsed: ParsedLog, topology: Topology) -> None:
        self._parsed, self._topology = parsed, topology
        self._ranks: dict[int, _Draft] = {}
        self._unknown: list[_Draft] = []
        self._killed = Counter(one.place.source for one in parsed.all(Kind.KILLING))  # DeepSpeed's ranks on a node.
        unprefixed = (trace for trace in parsed.traces if trace.place.rank is None and not is_launchers(trace))
        self._unprefixed = Counter(trace.place.source for trace in unprefixed)
        self._hung_on_leaving: set[int] = set()
        self._order: list[tuple[int, int]] = []

    def build(self, recorded: Mapping[int, Sequence[GroupView]]) -> tuple[JobSnapshot, list[int]]:
        """The snapshot, and the ranks in the order in which they failed."""
        for place in self._parsed.speakers:
            self._draft(self._topology.rank(place), place)
        for launch in self._topology.launches:
            if (node := launch.number("node_rank")) is not None and (count := launch.number("ranks")):
                self._draft(node * count, launch.values["ranks"][1].place)
        found = exits(self._parsed, self._topology)
        for one in found:
            if draft := self._draft(one.rank, one.place):
                draft.host, draft.pid, draft.ending = one.host or draft.host, one.pid, draft.ending or one.ending
        self._add_watchdogs()
        self._add_traces()
        self._add_unknown_exits([one for one in found if one.rank is None])
        self._add_unheard_watchdogs(found)
        self._add_last_words()
        self._add_oom_kills()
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
        if ending and draft.clues:
            ending = structs.replace(ending, clues=draft.clues)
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

    def _add_unheard_watchdogs(self, found: Sequence[Exit]) -> None:
        """A rank that aborts in silence after a timeout on its node has timed out too. Its lines were filtered out."""
        timeouts = {one.place.source: one for one in reversed(self._parsed.all(Kind.WORK, Kind.WATCHDOG_STUCK))}
        spoke = {self._speaker(one) for one in self._parsed.all(Kind.LAST_WORDS)}
        for one in found:
            draft, timeout = self._ranks.get(one.rank) if one.rank is not None else None, timeouts.get(one.place.source)
            silent = draft and not (draft.raised or draft.timed_out or draft.rank in spoke)
            if draft and timeout and silent and one.ending.signal in _ABORTS and not timeout.place.follows(one.place):
                draft.timed_out = timeout.place
                draft.last_words.append(redact(timeout.text))

    def _speaker(self, one: Match) -> int | None:
        """`[Rank N]` counts within the group, so the line's prefix is believed first."""
        return rank if (rank := self._topology.rank(one.place)) is not None else one.number("rank")

    def _add_traces(self) -> None:
        recorded = {(row.place.file, row.place.line + RECORDED_AFTER): row.rank for row in self._topology.rows}
        for one in self._parsed.all(Kind.WORKER_FAILED):  # torch.multiprocessing.spawn quotes it on the next line.
            first = self._topology.first_rank(one.place.source)
            if one["spawned"] and first is not None:
                recorded[one.place.file, one.place.line + 1] = first + int(one["local_rank"])
        loose: dict[str, list[Trace]] = defaultdict(list)
        for trace in self._parsed.traces:
            if is_launchers(trace):
                continue
            rank = recorded.get((trace.place.file, trace.start), self._topology.rank(trace.place))
            if draft := self._draft(self._named_in(trace) if rank is None else rank, trace.place):
                self._take(draft, trace)
            else:
                loose[trace.place.source].append(trace)
        by_source = self._by_source()
        for source, traces in loose.items():
            self._deal(traces, by_source.get(source, []))

    def _named_in(self, trace: Trace) -> int | None:
        """The rank behind a traceback without a prefix, if its message names that rank or its GPU."""
        message, source = trace.raised.message if trace.raised else "", trace.place.source
        if named := _OWN_RANK.search(message):  # It counts within a group, so the launcher must bear it out.
            draft = self._ranks.get(int(named[1]))
            return draft.rank if draft and _has_failed(draft) else None
        if not (named := _OWN_DEVICE.search(message)) or (first := self._topology.first_rank(source)) is None:
            return None
        device = int(named[1])
        if draft := self._ranks.get(first + device):
            # Every rank calls its GPU 0 if it sees only one, or if the script never chose a device.
            # The only traceback belongs to the rank that failed, whichever GPU it names.
            return draft.rank if _has_failed(draft) or (device and self._unprefixed[source] > 1) else None
        return first + device if 0 < device < self._killed[source] else None

    def _take(self, draft: _Draft, trace: Trace) -> None:
        # After its watchdog has aborted the communicator, a rank raises whatever the unfinished data leads to.
        too_late = draft.timed_out and trace.place.follows(draft.timed_out)
        timeout = self._parsed.first(Kind.WORK)
        if timeout and "timeout" in timeout["what"] and trace.place.follows(timeout.place):
            too_late = too_late or bool(_AFTERMATH.search(str(trace.raised)))
            if too_late and not draft.timed_out and draft.ending and not draft.ending.ours:
                draft.ending = None
        # Libraries log exceptions that they catch. The one that nothing caught counts, unless it is a bystander's.
        fatal = trace.reaches_entry and not is_bystander(RankView(rank=draft.rank, host="", raised=trace.raised))
        if trace.raised and not too_late and (not draft.raised or (fatal and not draft.uncaught)):
            if fatal and draft.timed_out:  # It then hung as it shut down, and its own watchdog ended it.
                draft.timed_out, draft.last_words, draft.groups, draft.ending = None, [], [], None
                self._hung_on_leaving.add(draft.rank)
            draft.uncaught = trace.reaches_entry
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
        # A rank says only that its worker process died. The worker has printed why.
        child = next((trace for trace in traces if trace.raised and passes_through(trace.stack, _IN_A_CHILD)), None)
        for draft in drafts:
            if child and child.raised and re.search(CHILD_DIED, str(draft.raised)):
                draft.raised = structs.replace(child.raised, message=redact(child.raised.message))
        timed_out = next((draft.timed_out for draft in drafts if draft.timed_out), None)
        known = {gist(draft.raised) for draft in drafts if draft.raised}
        raised = [
            trace
            for trace in traces
            if trace.raised and gist(trace.raised) not in known and not (timed_out and trace.place.follows(timed_out))
        ]
        takers = [draft for draft in failed if not draft.raised and draft.ending and draft.ending.status]
        if known and not takers:
            # The ranks' own errors are all accounted for. This one was caught, or is a child process's.
            raised = [trace for trace in raised if trace.kind == "traceback" and not _any_own_fault(drafts)]
        if len({gist(trace.raised) for trace in raised if trace.raised}) == 1 and 0 < len(takers) <= len(raised):
            for draft, trace in zip(takers, raised, strict=False):
                self._take(draft, trace)
            # Others printed the same error before the launcher stopped them.
            stopped = [draft for draft in drafts if not draft.raised and draft.ending and draft.ending.ours]
            for draft in stopped if len(raised) == len(takers) + len(stopped) else ():
                self._take(draft, raised[-1])
            return
        for trace in raised:
            self._unknown.append(_Draft(UNKNOWN_RANK, trace.place))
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
            if not (aborted and one.ending.signal in (*_ABORTS, "")) and (one.ending.signal or not anyone_raised):
                self._unknown.append(_Draft(UNKNOWN_RANK, one.place, ending=one.ending))

    def _add_last_words(self) -> None:
        failed = {source: list(filter(_has_failed, drafts)) for source, drafts in self._by_source().items()}
        for one in self._parsed.all(Kind.LAST_WORDS):
            drafts = self._who_said(one, failed)
            for draft in [draft for draft in drafts if draft.pid and draft.pid == one.place.pid] or drafts:
                # A warning of NCCL's explains an error of NCCL's, and no other.
                beside_the_point = "NCCL WARN" in one.text and draft.raised and "NCCL" not in str(draft.raised)
                if len(draft.last_words) < 4 and not beside_the_point and draft.rank not in self._hung_on_leaving:
                    draft.last_words.append(redact(one.text))

    def _add_oom_kills(self) -> None:
        """Gives the scheduler's or the kernel's word of an OOM kill to the ranks that it can have struck."""
        clues = [Clue(ClueKind.OOM_VICTIM, quote=str(one)) for one in self._parsed.all(Kind.OOM_KILL, Kind.KERNEL_KILL)]
        for draft in [*self._unknown, *self._ranks.values()] if clues else ():
            killed = draft.ending and _own(draft.ending) and draft.ending.signal == "SIGKILL" and not draft.raised
            if killed or "is killed by signal: Killed" in str(draft.raised):
                draft.clues = clues[:3]
                self._order.append((0, draft.rank))
            elif self._parsed.first(Kind.OOM_KILL):  # It may have been one of the rank's child processes.
                draft.clues = [structs.replace(clue, kind=ClueKind.OOM_NEARBY) for clue in clues[:3]]

    def _who_said(self, words: Match, failed: dict[str, list[_Draft]]) -> list[_Draft]:
        """The ranks that may have printed these last words. `failed`, by source, gains one that they alone reveal."""
        place, parsed = words.place, self._parsed
        fatal = Ending(signal=_fatal_signal(words.text)) if _FATAL.search(words.text) else None
        if (rank := self._speaker(words)) is not None and (draft := self._draft(rank, place)):
            if not (draft.raised or draft.ending):
                draft.ending = fatal or (Ending(status=1) if self._ends_a_paste(place, failed) else None)
            return [draft]
        drafts = failed.get(place.source, [])[:64]
        if fatal:
            drafts = list(filter(_died_silently, drafts))
            reveals = not drafts and not parsed.first(Kind.WORK, Kind.NCCL_FAILED)
        else:
            reveals = self._ends_a_paste(place, failed)
        if reveals:
            drafts = [_Draft(UNKNOWN_RANK, place, ending=fatal or Ending(status=1))]
            self._unknown += drafts
            failed.setdefault(place.source, []).extend(drafts)
        return drafts

    def _ends_a_paste(self, warning: Place, failed: Mapping[str, Sequence[_Draft]]) -> bool:
        """Whether NCCL's warning is all that a log shows of a failure. A job that has run also warns, as it exits."""
        ran = self._parsed.first(Kind.PROGRESS, Kind.FINISHED, Kind.WORKER_SUCCEEDED)
        return self._parsed.ends[warning.file] - warning.line < 20 and not any(failed.values()) and not ran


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
