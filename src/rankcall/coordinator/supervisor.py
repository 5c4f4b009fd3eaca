"""A job after its roll call, as a state machine: it hears the nodes, takes snapshots of their ranks, and judges."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec import structs

from rankcall.coordinator.actions import EVERYONE, Send
from rankcall.coordinator.attempt import Attempt
from rankcall.coordinator.liveness import Liveness
from rankcall.diagnose import agent_faults
from rankcall.diagnose.crash.root_cause import awaits_status, root_cause
from rankcall.diagnose.job import stalled, status
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Severity
from rankcall.model.nodes import NodeView
from rankcall.model.plan import Plan
from rankcall.model.ranks import Absence, JobSnapshot, RankView
from rankcall.model.status import JobStatus, Row
from rankcall.wire import messages
from rankcall.wire.events import Began, Heard, Lost, Record, Stopped, discard
from rankcall.wire.messages import Evidence, Message, Notice, Over, Start, Stop, TakeSnapshot

T = TypeVar("T")

TICK = 0.1  # Seconds between two calls of `tick`,
CALM_TICK = 0.5  # and while `is_calm`.
SETTLE = 0.25  # After the first failure, so that ranks that fail alike are named together.
SNAPSHOT_TIMEOUT = 2.5
SIGNAL_TIMEOUT = 0.7  # For a snapshot before a signal is passed on, which it may delay by a second at most.
SNAPSHOT_AGAIN = 0.25
# How long to wait for a better cause than these. A core dump may be in progress, or a dead launcher's reaper may call.
TIMEOUT = {Code.CAUSE_UNKNOWN: 3.5, Code.NODE_LOST: 1.5}
STATUS_TIMEOUT = 7.0  # For a rank whose script has ended to exit. It may hang as it does, so this has a limit.
RESTART_TIMEOUT = 15.0
MAX_WARNINGS = 200
MAX_RANKS_SHARED = 64  # Above this only the judging node gets a snapshot: sending it to all would grow quadratically.
# A restart would fail in the same way, so there is none after these.
SETTINGS_ERRORS = {
    Code.CONFIG_INVALID, Code.CONFIG_CONFLICT, Code.CONFIG_MISMATCH, Code.PORT_IN_USE, Code.WRONG_INTERFACE,
    Code.GPU_DUPLICATE, Code.SHM_TOO_SMALL, Code.VERSION_MISMATCH,
}  # fmt: skip


@dataclass
class _PendingSnapshot:
    number: int
    deadline: float
    awaited: set[int]
    views: dict[int, Sequence[RankView]] = field(default_factory=dict)


class Supervisor:
    """The main node's supervisor hears all nodes. A node that has lost the main node runs one that hears only itself.

    `linger` is how long the ranks of a node out of reach may still need `judge`, the node that runs this supervisor.
    `record` gets all that it hears, for `coordinator.replay`.
    """

    def __init__(
        self,
        plan: Plan,
        judge: int,
        linked: Iterable[int],
        now: float,
        linger: float,
        record: Record = discard,
        attempt: int = 0,
        warnings: Iterable[Finding] = (),
    ) -> None:
        """`attempt` and `warnings` are for taking up a job that another supervisor began."""
        self._record, self._now = record, now
        self._plan, self._judge, self._linger = plan, judge, linger
        self._nodes = frozenset(range(len(plan.members)))
        self._liveness = Liveness(plan, linked, now)
        self._attempt = Attempt(attempt, plan)
        self._pending: _PendingSnapshot | None = None
        self._snapshots = 0
        self._hardware: dict[int, NodeView | None] = {}  # What each node told last.
        self._asking: set[int] = set()  # The nodes that have asked for the status.
        self._warnings: dict[object, Finding] = {}
        self._troubles: list[Finding] = []
        self._remember(warnings)
        self._record_beginning()

    def heard(self, node: int, message: Message, now: float) -> list[Send]:
        self._liveness.heard(node, now)
        attempt, self._now = self._attempt, now
        if not isinstance(message, messages.Parcel | messages.Status):
            self._record(Heard(now, node, message))
        match message:
            case messages.Beat(attempt.number):
                self._contained(lambda: attempt.hear_beat(node, message, now), None)
            case messages.Training(attempt.number, samples):
                self._contained(lambda: attempt.training.heard(node, samples, now), None)
            case messages.Profile(attempt.number, spent):
                attempt.slowdown.heard(spent)
            case messages.Notice(findings):
                # A node may repeat itself or flood us; the others hear each notice once.
                return self._notify(self._remember(finding for finding in findings if not finding.is_error))
            case messages.Parcel(to, step, content) if self._judge in (node, to):
                return [Send(to, messages.Parcel(node, step, content))]
            case messages.Failing(attempt.number, rank):
                if not attempt.failed and not attempt.signal:
                    attempt.failed_at, attempt.judge_at, self._pending = now, now + SETTLE, None
                if len(attempt.failed) < self._plan.world:
                    attempt.failed.append(rank)
            case messages.Views(number, views, hardware) if self._pending and self._pending.number == number:
                self._pending.views[node] = self._own(node, views)
                self._hardware[node] = hardware
                self._pending.awaited.discard(node)
                return [] if self._pending.awaited else self._conclude(self._pending, now)
            case messages.Finished(attempt.number, views, hardware):
                self._hardware[node] = hardware
                attempt.finished[node] = self._own(node, views)
                attempt.stall.finished(node)
                return self._close(now) if len(attempt.finished) == len(self._nodes) else []
            case messages.Ready(number) if number == attempt.number + 1:
                attempt.ready.add(node)
                return self._restart(now) if attempt.ready == self._nodes else []
            case messages.Leaving(cause, signal) if not (attempt.signal or (attempt.stop and attempt.stop.final)):
                if cause.code is Code.INTERRUPTED and attempt.progress.has_ranks and not (attempt.stop or attempt.over):
                    attempt.signal = message, attempt.stall.idle_for(now)
                    return self._ask_for_snapshot(now + SIGNAL_TIMEOUT)
                return [self._stop(cause.at(Severity.ERROR), signal=signal)]
            case messages.Status(look=False):
                return [Send(node, messages.Status(self._status(None), look=False))]
            case messages.Status():
                self._asking.add(node)
        return []

    def rejoined(self, node: int, now: float) -> list[Send]:
        """What a node may have missed while its link was down."""
        self._liveness.heard(node, now)
        attempt = self._attempt
        missed = [messages.Beat(), Start(attempt.number), attempt.stop, Over(attempt.number) if attempt.over else None]
        return [Send(node, message) for message in missed if message]

    def lost(self, node: int) -> None:
        self._record(Lost(self._now, node))
        self._liveness.lost(node)

    @property
    def is_calm(self) -> bool:
        """Whether no rank waits and nothing is under way, so that no tick is urgent."""
        attempt = self._attempt
        ending = attempt.failed or attempt.signal or attempt.stop or attempt.finished or attempt.ready
        return not (ending or self._pending or self._asking or self._liveness.absent or attempt.watchdog.has_waits)

    def tick(self, now: float) -> list[Send]:
        attempt, self._now = self._attempt, now
        notices = self._liveness.tick(now, attempt.finished)
        if not (attempt.stop or attempt.failed or attempt.over):
            notices += self._contained(lambda: attempt.watchdog.remarks(now) + attempt.stall.remarks(now), [])
        if not (attempt.stop or attempt.over):
            notices += self._remember(self._contained(lambda: attempt.training.findings(now), []))
        notices, self._troubles = notices + self._remember(self._troubles), []
        sends = [] if attempt.stop else self._notify(notices)
        if pending := self._pending:
            if pending.awaited <= self._liveness.absent or now > pending.deadline:
                sends += self._conclude(pending, now)
        elif self._wants_snapshot(now):
            sends += self._ask_for_snapshot(now + SNAPSHOT_TIMEOUT)
        return sends + self._close(now) + (self._restart(now) if attempt.ready else [])

    def _ask_for_snapshot(self, deadline: float) -> list[Send]:
        self._snapshots += 1
        awaited = set(self._nodes - self._liveness.absent - self._attempt.finished.keys())
        self._pending = _PendingSnapshot(self._snapshots, deadline, awaited)
        return [Send(node, TakeSnapshot(self._snapshots)) for node in awaited]

    def _wants_snapshot(self, now: float) -> bool:
        attempt = self._attempt
        if self._asking or attempt.stop or attempt.over:
            return bool(self._asking)
        if attempt.failed:
            return now >= attempt.judge_at
        return self._contained(lambda: attempt.wants_snapshot(now), False)

    def _conclude(self, pending: _PendingSnapshot, now: float) -> list[Send]:
        self._pending, attempt = None, self._attempt
        snapshot = self._snapshot(pending)
        answer = self._status(snapshot) if self._asking else None
        sends = [Send(node, messages.Status(answer)) for node in self._asking]
        self._asking.clear()
        if attempt.signal and not attempt.over:
            return sends + self._pass_signal_on(*attempt.signal, pending, snapshot)
        if attempt.stop or attempt.over:
            return sends
        attempt.latest |= {view.rank: view for view in snapshot.ranks if view.stack and not view.ending}
        if not attempt.failed:
            findings: list[Finding] = self._contained(lambda: attempt.watchdog.judge(snapshot, now), [])
            findings += self._contained(lambda: attempt.stall.judge(snapshot, now), [])
            findings += self._contained(lambda: attempt.slowdown.judge(snapshot), [])
            return sends + self._announce(
                [each for each in findings if not self._is_early(each, snapshot, now)], snapshot
            )
        try:
            cause = root_cause(snapshot, attempt.failed)
        except Exception as error:  # The job has failed, and must be stopped even if we cannot say why.
            cause = agent_faults.own_failure(self._plan.members[self._judge].host, error)
        if now - attempt.failed_at < TIMEOUT.get(cause.code, 0) or self._is_early(cause, snapshot, now):
            attempt.judge_at = now + SNAPSHOT_AGAIN
            return sends
        if cause.code in self._plan.policy.ignore:  # The run has failed, but the other ranks may go on.
            return [*sends, self._stop(cause, final=False, signal="")]
        return sends + self._announce([cause], snapshot)

    def _pass_signal_on(
        self, leaving: messages.Leaving, idle: float, pending: _PendingSnapshot, snapshot: JobSnapshot
    ) -> list[Send]:
        """The signal waits for no slow node. When such a node has answered, the Stop is sent again with its ranks."""
        silent = [RankView(rank=rank, host=node.host) for node in snapshot.absent for rank in node.ranks]
        views = [self._attempt.before_signal(view) for view in [*snapshot.ranks, *silent]]
        snapshot = structs.replace(snapshot, ranks=sorted(views, key=lambda view: view.rank))
        cause = self._contained(lambda: stalled.with_places(leaving.cause, snapshot, idle), leaving.cause)
        if pending.awaited and not self._attempt.stop:
            self._pending, pending.deadline = pending, self._now + SNAPSHOT_TIMEOUT
        else:
            self._attempt.signal = None
        return [self._evidence(snapshot), self._stop(cause.at(Severity.ERROR), signal=leaving.signal)]

    def _status(self, snapshot: JobSnapshot | None) -> JobStatus:
        rows: list[Row] = self._contained(lambda: status.rows(snapshot) if snapshot else [], [])
        paces = self._attempt.progress.paces(self._now)
        return JobStatus(world=self._plan.world, attempt=self._attempt.number, rows=rows, ranks=paces)

    def _is_early(self, finding: Finding, snapshot: JobSnapshot, now: float) -> bool:
        """Whether an error should wait for an exit status that may overturn it. A later snapshot finds it again."""
        if not (finding.is_error and awaits_status(finding, snapshot)):
            return False
        if self._attempt.status_due is None:
            self._attempt.status_due = now + STATUS_TIMEOUT
        return now < self._attempt.status_due

    def _announce(self, findings: Sequence[Finding], snapshot: JobSnapshot) -> list[Send]:
        findings = [finding for finding in findings if finding.code not in self._plan.policy.ignore]
        if not findings:
            return []
        sends = [self._evidence(snapshot), *self._notify([each for each in findings if not each.is_error])]
        if not self._attempt.stop and (cause := next((finding for finding in findings if finding.is_error), None)):
            sends.append(self._stop(cause, final=cause.code in SETTINGS_ERRORS or bool(self._liveness.closed)))
        return sends

    def _evidence(self, snapshot: JobSnapshot) -> Send:
        return Send(EVERYONE if snapshot.world <= MAX_RANKS_SHARED else self._judge, Evidence(snapshot))

    def _notify(self, notices: Sequence[Finding]) -> list[Send]:
        """Tells all nodes. The first warning that `stop_on` names ends the job, unless it is ending already."""
        attempt, policy = self._attempt, self._plan.policy
        codes = frozenset() if attempt.stop or attempt.failed or attempt.signal else policy.stop_on - policy.ignore
        cause = next((notice for notice in notices if notice.is_warning_among(codes)), None)
        others = [notice for notice in notices if notice is not cause]
        return [
            *([Send(EVERYONE, Notice(others))] if others else []),
            *([self._stop(cause.escalated())] if cause else []),
        ]

    def _stop(self, cause: Finding, final: bool = True, signal: str = "SIGTERM") -> Send:
        self._record(Stopped(self._now))
        self._attempt.stop = Stop(cause, self._attempt.number, final, signal)
        return Send(EVERYONE, self._attempt.stop)

    def _record_beginning(self) -> None:
        linked, warnings = sorted(self._nodes - self._liveness.absent), list(self._warnings.values())
        self._record(Began(self._now, self._plan, self._judge, linked, self._linger, self._attempt.number, warnings))

    def _snapshot(self, pending: _PendingSnapshot) -> JobSnapshot:
        views = pending.views | self._attempt.finished
        absent = [
            Absence(member.host, list(member.ranks), node in self._liveness.closed)
            for node, member in enumerate(self._plan.members)
            if node not in views
        ]
        ranks = [view for node in sorted(views) for view in views[node]]
        suspects = [finding for finding in self._warnings.values() if finding.severity is Severity.WARNING]
        nodes = [hardware for node in sorted(views) if (hardware := self._hardware.get(node))]
        return JobSnapshot(world=self._plan.world, ranks=ranks, absent=absent, nodes=nodes, suspects=suspects)

    def _close(self, now: float) -> list[Send]:
        """Ends the attempt once no node's ranks can need the store any more."""
        attempt = self._attempt
        if attempt.over or ((attempt.failed or attempt.signal) and not attempt.stop):
            return []
        linger = 0 if attempt.stop else self._linger
        for node in self._nodes - attempt.finished.keys():
            if node not in self._liveness.absent or self._liveness.silent_for(node, now) < linger:
                return []
        attempt.over = True
        last = self._remember(self._contained(lambda: attempt.training.finish(completed=not attempt.stop), []))
        succeeded = not attempt.stop and len(attempt.finished) == len(self._nodes)
        views = [view for node in sorted(attempt.finished) for view in attempt.finished[node]] if succeeded else []
        snapshot = JobSnapshot(world=self._plan.world, ranks=views)
        last += self._contained(lambda: attempt.watchdog.finish(snapshot), [])
        return [*self._notify(last), Send(EVERYONE, Over(attempt.number))]

    def _restart(self, now: float) -> list[Send]:
        attempt = self._attempt
        if attempt.stop and attempt.stop.final:
            return []
        if attempt.ready == self._nodes:
            self._attempt, self._pending = Attempt(attempt.number + 1, self._plan), None
            self._record_beginning()
            return [Send(EVERYONE, Start(self._attempt.number))]
        if gone := [node for node in self._liveness.absent if self._liveness.silent_for(node, now) > RESTART_TIMEOUT]:
            return [self._stop(agent_faults.cannot_restart(self._liveness.hosts(gone)))]
        return []

    def _contained(self, rule: Callable[[], T], otherwise: T) -> T:
        """A bug in a rule costs a warning, and never the job."""
        try:
            return rule()
        except Exception as error:
            self._troubles = [agent_faults.own_fault("watching the ranks", error)]
            return otherwise

    def _remember(self, findings: Iterable[Finding]) -> list[Finding]:
        """Keeps notices, which may turn out to be the cause, and returns those that are new."""
        fresh = []
        for finding in findings:
            if finding.key not in self._warnings and len(self._warnings) < MAX_WARNINGS:
                self._warnings[finding.key] = finding
                fresh.append(finding)
        return fresh

    def _own(self, node: int, views: Sequence[RankView]) -> list[RankView]:
        ranks = self._plan.members[node].ranks
        return [view for view in views if view.rank in ranks]
