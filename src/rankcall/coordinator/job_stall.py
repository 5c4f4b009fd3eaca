"""Decides when a job in which no rank does any work has stalled. Pure: the time is passed in.

A rank that waits for another is the watchdog's business: its node then reports no idleness.
"""

import math

from rankcall.diagnose.crash import own_fault
from rankcall.diagnose.hang import rules
from rankcall.diagnose.job import stalled, status
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Severity
from rankcall.model.plan import Plan
from rankcall.model.ranks import JobSnapshot
from rankcall.model.status import Idleness

# All in seconds.
NOTICE_AFTER = 60.0
CURRENT = 3.0  # An older report says nothing about a node now.
RETRY = 5.0  # Between snapshots that show no stall after all.
FIRST_LOOK = 2.0  # A scheduler may end the ranks before they can be asked, so their lines are noted early in a pause.
THINNING = 3  # The warning is repeated each time the stall's length triples.


class StallWatch:
    """One for each attempt."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._timeout = plan, plan.policy.hang_timeout or math.inf
        self._first = max(NOTICE_AFTER, plan.policy.notice_after or 0)
        self._notice_at = self._first
        self._reports: dict[int, tuple[float, Idleness | None]] = dict.fromkeys(range(len(plan.members)), (0, None))
        self._asked_at = self._gpu_busy_at = -math.inf
        self._warned = self._looked = False

    def heard(self, node: int, idleness: Idleness | None, now: float) -> None:
        if node in self._reports:
            self._reports[node] = now, idleness
            self._looked = self._looked and idleness is not None

    def finished(self, node: int) -> None:
        self._reports.pop(node, None)

    def idle_for(self, now: float) -> float:
        seconds = now - self._gpu_busy_at if self._reports else 0
        for heard_at, idleness in self._reports.values():
            if idleness is None or now - heard_at > CURRENT:
                return 0
            seconds = min(seconds, idleness.seconds)
        return seconds

    def wants_snapshot(self, now: float) -> bool:
        return self._is_due(now) or (not self._looked and self.idle_for(now) >= FIRST_LOOK)

    def _is_due(self, now: float) -> bool:
        due = now - self._asked_at >= RETRY and self.idle_for(now) >= min(self._notice_at, self._timeout)
        return due and Code.JOB_STALLED not in self._plan.policy.ignore

    def judge(self, snapshot: JobSnapshot, now: float) -> list[Finding]:
        """The warning or the error, if one is due."""
        self._looked = self.idle_for(now) >= FIRST_LOOK
        if not self._is_due(now):
            return []
        self._asked_at, views = now, [view for view in snapshot.ranks if not view.ending]
        load = status.gpu_load(views, {node.host: node for node in snapshot.nodes})
        if load and load.utilization:
            self._gpu_busy_at = now
            return []
        # Under `watch` a node may see only some of the job's ranks.
        if not views or len(snapshot.ranks) < snapshot.world or any(view.is_working for view in views):
            return []
        reports = [idleness for _, idleness in self._reports.values() if idleness]
        finding = stalled.job_stalled(views, {rank: name for each in reports for rank, name in each.channels.items()})
        idle = self.idle_for(now)
        lasted = f"No collective has moved, and no rank or child of a rank has worked, for {words.duration(idle)}"
        if idle >= self._timeout:
            finding = own_fault.on_its_way_out(views, snapshot) or finding
            return [rules.as_cause(finding, f"{lasted}; hang_timeout is {words.duration(self._timeout)}.")]
        self._notice_at, self._warned = idle * THINNING, True
        return [finding.noting(f"{lasted}.")]

    def remarks(self, now: float) -> list[Finding]:
        if not self._warned or not any(idleness is None for _, idleness in self._reports.values()):
            return []
        self._notice_at, self._warned = self._first, False
        fix = "Nothing, if that pause was expected."
        return [Finding(code=Code.JOB_STALLED, severity=Severity.NOTE, summary="The ranks are at work again.", fix=fix)]
