"""What the rules for logs are given: the messages that count, and the job as they show it."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property

from msgspec import structs

from rankcall.diagnose.crash.host_signs import P2P_REFUSED
from rankcall.diagnose.locations import locations
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, is_timeout, said
from rankcall.logs.model import Kind, Match, ParsedLog, Place, Trace
from rankcall.logs.reconstruct import recovery
from rankcall.logs.reconstruct.aftermath import without_aftermath
from rankcall.logs.reconstruct.raised import is_launchers
from rankcall.logs.reconstruct.snapshot import build
from rankcall.logs.reconstruct.topology import LARGEST_WORLD, Topology
from rankcall.model.calls import GroupView
from rankcall.model.finding import Finding, Location
from rankcall.model.ranks import UNKNOWN_RANK, RankView

RERUN = "To be sure, run the job again with `rankcall` in front of its command: it names the cause as it happens."
FIND_THE_RANK = (
    "Find the rank that the others waited for, and where it was: it may have printed an error earlier, or been killed. "
    "Run the job again with `rankcall` in front of its command, which names the rank and the line, or take every "
    "rank's stack (`py-spy dump`) while it hangs."
)

EARLY = 10  # Up to this collective a job is still starting: DDP's constructor alone issues a few.

_COMMUNICATION = re.compile(
    r"NCCL error|nccl[A-Z]\w+Error|Operation timed out!|WorkNCCL\(|Gloo connectFullMesh|gloo/"
    r"|\bDist(?:Network|Store)Error|store based barrier|connect\(\) timed out"
)
_LOCAL_CAUSE = re.compile(
    r"Cuda failure|unhandled cuda error|Duplicate GPU|shared memory|failed to extend|ibv_(?:reg|create)"
    rf"|Failed to CUDA|Failed to bind NVLink|no socket interface found|Unable to find address|{P2P_REFUSED}"
)
_LAUNCHERS_WORD = (Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED, Kind.TASK_ENDED, Kind.EXIT_BARRIER)
_MESSAGE_LINES = 12
_LINES_OF_A_FRAME = 3  # Its file, its source and the marks under that.
_SHUTDOWN_LINES = 8  # That may stand between a job's last message and the end of its log.


class LoggedJob:
    def __init__(self, parsed: ParsedLog, recorded: Mapping[int, Sequence[GroupView]]) -> None:
        self.log = without_aftermath(recovery.without_outlived(parsed))
        self.topology = Topology(self.log)
        shown, self.order = build(self.log, self.topology, recorded)
        self.snapshot = structs.replace(shown, world=max(shown.world, min(LARGEST_WORLD, self.topology.stated_world())))
        self._lacks_ranks = shown.world < self.snapshot.world
        self.life = recovery.Life(self.log)
        self.recorded = bool(recorded)

    @cached_property
    def failed(self) -> bool:
        signs = self.log.first(*recovery.FAILURES) or any(trace.raised for trace in self.log.traces)
        return bool(signs) or any(map(has_failed, self.snapshot.ranks))

    @cached_property
    def trained(self) -> bool:
        """Whether the job got as far as training."""
        far = any((one.number("seq") or 0) > 50 for one in self.log.all(Kind.WORK))
        return far or self.stepped

    @cached_property
    def stepped(self) -> bool:
        """Whether the log shows training steps. One such line alone may be a setting, or the heading of the first."""
        steps = [one for one in self.log.all(Kind.PROGRESS) if not is_chore(one)]
        return len(steps) > 1 or any(one["done"] or "loss" in one.text for one in steps) or self.life.ever_finished

    @cached_property
    def shows_every_rank(self) -> bool:
        """An excerpt does not show how many ranks there are, so a rank that it lacks may only have been cut off."""
        return not self._lacks_ranks and (self.topology.world() > 0 or bool(self.log.first(*_LAUNCHERS_WORD)))

    @cached_property
    def waiters(self) -> list[RankView]:
        """The ranks that failed because they gave up waiting for others."""
        return [view for view in self.snapshot.ranks if has_failed(view) and is_timeout(view)]

    @cached_property
    def waited_for_one_peer(self) -> bool:
        """Whether a watchdog gave up on a send or a receive, alone or in a batch."""
        return any(one["op"] in ("SEND", "RECV", "COALESCED") for one in self.log.all(Kind.WORK))

    @cached_property
    def on_nccl(self) -> bool:
        """Whether the job may use NCCL, which most do without saying so."""
        return bool(self.log.first(Kind.WORK, Kind.NCCL_VERSION)) or not self.log.first(Kind.GLOO_TIMEOUT)

    @cached_property
    def own_faults(self) -> list[RankView]:
        """Ranks that failed for a reason of their own. Any error in communication may have followed from those."""
        return [view for view in self.snapshot.ranks if has_failed(view) and _is_own_fault(view)]

    def raised_with(self, *kinds: Kind) -> tuple[Match, Trace] | None:
        """The first such message that is part of an exception that nothing caught."""
        traces = {(trace.place.file, trace.place.source, trace.place.line): trace for trace in self.log.traces}
        for one in self.log.all(*kinds):
            for back in range(_MESSAGE_LINES):
                trace = traces.get((one.place.file, one.place.source, one.place.line - back))
                if trace and trace.raised and (not back or one.text[:40] in trace.raised.message):
                    return one, trace
        return None

    def decisive(self, *kinds: Kind) -> Match | None:
        """The first such message that ended a process, or that nothing else in a failed job overrules."""
        if found := self.raised_with(*kinds):
            return found[0]
        return self.log.first(*kinds) if self.failed and not self.own_faults else None

    def ends_on(self, place: Place, within: int = _SHUTDOWN_LINES) -> bool:
        """Whether the job printed next to nothing more before its log ends, or before it was stopped."""
        stops = self.log.all(*recovery.FAILURES, Kind.STOPPING, Kind.KILLING)
        starts = [trace.start for trace in self.log.traces if trace.place.file == place.file]
        later = [*(one.place.line for one in stops if one.place.file == place.file), *starts]
        end = min((line for line in later if line > place.line), default=self.log.ends.get(place.file, 0))
        return end - place.line <= within and not (self.life.progressed(place, 1) or self.life.finished(place))


def is_chore(progress: Match) -> bool:
    """Whether a progress bar is that of a download, a preparation or an evaluation, and not of the training."""
    title = progress["label"]
    has_words = re.search(r"[^\W\d]{2}", title)  # A title of numbers alone shows the epoch and the losses.
    return bool(has_words) and not re.search(r"(?i)epoch|^\W*train|step|iter|loss", title)


def _is_own_fault(view: RankView) -> bool:
    text = said(view)
    if is_bystander(view) or (_COMMUNICATION.search(text) and not _LOCAL_CAUSE.search(text)):
        return False
    if view.raised:
        return view.raised.type != "KeyboardInterrupt"
    if view.last_words and "NCCL" not in text:
        return True
    return bool(view.ending and view.ending.signal not in ("", "SIGTERM", "SIGINT", "SIGHUP"))


def places(views: Sequence[RankView]) -> list[Location]:
    return locations((view, view.stack) for view in views)


def places_in_cut_tracebacks(job: LoggedJob) -> list[Location]:
    """The innermost lines that are left of tracebacks which lack their end, as in an excerpt.

    Some warnings print a traceback with no exception too, so only one at the end of the log or after a signal counts.
    """
    signal = job.log.first(Kind.SIGNALLED)

    def is_last(trace: Trace) -> bool:
        left = job.log.ends.get(trace.place.file, 0) - trace.place.line
        return left <= _LINES_OF_A_FRAME * (len(trace.stack) + 1) or bool(signal and trace.place.follows(signal.place))

    unfinished = (trace for trace in job.log.traces if trace.kind == "traceback" and not trace.raised)
    cut = [trace for trace in unfinished if is_last(trace) and not is_launchers(trace)]
    ranks = (job.topology.rank(trace.place) for trace in cut)
    views = (RankView(rank=UNKNOWN_RANK if rank is None else rank, host="") for rank in ranks)
    return locations(zip(views, (trace.stack for trace in cut), strict=True), role="traceback cut off")


def blame(found: Finding, job: LoggedJob, ranks: Sequence[int], shown: Sequence[RankView]) -> Finding:
    """The finding with these ranks and their hosts at fault, and the lines at which `shown` stood."""
    guilty = set(ranks)
    hosts = dict.fromkeys(view.host for view in job.snapshot.ranks if view.rank in guilty and view.host)
    return structs.replace(found, ranks=sorted(guilty), nodes=list(hosts), locations=places(shown))


def first_timeout(job: LoggedJob) -> Match | None:
    kinds = Kind.WORK, Kind.RANKS_ABSENT, Kind.GLOO_TIMEOUT, Kind.KEYS_MISSING, Kind.WATCHDOG_STUCK, Kind.WORK_FAILED
    return job.log.first(*kinds)
