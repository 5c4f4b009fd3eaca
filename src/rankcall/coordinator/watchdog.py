"""Decides when to take a snapshot of a running job, and what to say about it. Pure: the time is passed in."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rankcall.coordinator.stragglers import StragglerDetector
from rankcall.coordinator.wait_times import WaitTimes
from rankcall.diagnose.crash import own_fault
from rankcall.diagnose.hang import rules, stalls
from rankcall.diagnose.hang.awaited import is_in_background
from rankcall.diagnose.hang.wait_graph import Waits
from rankcall.diagnose.host import hardware_faults
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Severity
from rankcall.model.ranks import JobSnapshot, Progress
from rankcall.model.request import Policy

# All in seconds. A snapshot holds each rank's GIL for up to 70 ms, which is why a job that runs is left alone.
TOTAL_AFTER = 0.7  # A first snapshot, once every rank waits.
PARTIAL_AFTER = 1.5  # The same while others still run, which in many healthy jobs happens at every step,
PARTIAL_EVERY = 60  # so it is rationed.
SECOND_SNAPSHOT = 0.4
IDLE_NOTICE = 5.0
WORKING_NOTICE = 30.0
LONGEST_GAP = 30.0  # Between snapshots at a stall that goes on.
BROKEN_PATH_AFTER = 5.0
MOVING_AFTER = 0.3  # A call that fails counts as a move too, and the failure is known a moment later.
SUSPENDED = 8.0  # With no question for so long, we were ourselves suspended, most likely with the whole job.
REPEAT_FACTOR = 3  # Repeat a stall warning each time the wait triples.
FIRST_AUDIT = 20.0  # Calls that differ may still finish, so a job that runs is looked at too:
LONGEST_AUDIT_GAP = 600.0  # soon at first, and then ever more rarely.
AUDIT_FACTOR = 3  # Until then a gap is this many times the job's age.
MAX_AUDITED_RANKS = 512  # As in the probe, which sends no history in a larger job.
MAX_PLACES = 1024

_NOT_PROVEN = "This is not proof, so the job is left running."


class _Observation(NamedTuple):
    """What a snapshot showed, to be held against the next."""

    key: object
    moves: dict[int, int]
    at: float


class Watchdog:
    """One for each attempt."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        given = policy.notice_after
        self._idle_notice = IDLE_NOTICE if given is None else given
        self._working_notice = WORKING_NOTICE if given is None else given
        self._lingering = max(self._working_notice, IDLE_NOTICE)  # A large process takes seconds to shut down.
        self._first = max(TOTAL_AFTER, min(IDLE_NOTICE, self._idle_notice, policy.hang_timeout or math.inf))
        self._still = WaitTimes()
        self._stragglers = StragglerDetector()
        self._asked_at: float | None = None
        self._snapshot_at = self._partial_at = -math.inf
        self._next_snapshot = math.inf
        self._observation: _Observation | None = None
        self._earlier: set[object] = set()  # The places of the previous snapshot's stalls.
        self._told: dict[object, float] = {}  # By place: the wait at which it is told next.
        self._stalled: set[int] = set()  # The waiting ranks of the latest notice that have not moved since.
        self._moving: tuple[Code, float] | None = None  # That notice's code, and when its stall began.
        self._freed_at = math.inf
        self._began: float | None = None  # When a rank first moved.

    def heard(self, reports: Sequence[Progress], now: float) -> None:
        self._skip_suspension(now)
        for report in reports:
            if not self._still.hear(report, now):
                continue
            self._began = now if self._began is None else self._began
            if report.rank in self._stalled:
                self._stalled.remove(report.rank)
                self._freed_at = math.inf if self._stalled else now

    @property
    def has_waits(self) -> bool:
        return bool(self._still.since)

    def wants_snapshot(self, now: float) -> bool:
        self._skip_suspension(now)
        self._asked_at = now
        still = self._still
        if self._stragglers.needs_hosts and self._snapshot_at == -math.inf:
            return True
        if self._is_audit_due(now):
            return True
        if still.wedged and min(still.longest_wedged(now), now - self._snapshot_at) >= self._lingering:
            return True
        if not still.since or now - self._snapshot_at < SECOND_SNAPSHOT:
            return False
        if now >= self._next_snapshot or still.longest_unexamined(now) >= self._first - SECOND_SNAPSHOT:
            return True
        if still.is_total:
            return now - still.changed_at >= TOTAL_AFTER and self._snapshot_at < still.changed_at + TOTAL_AFTER
        return still.longest_unexamined(now) >= PARTIAL_AFTER and now - self._partial_at >= PARTIAL_EVERY

    def _is_audit_due(self, now: float) -> bool:
        if self._began is None or not 1 < len(self._still.reports) <= MAX_AUDITED_RANKS:
            return False
        latest = max(self._snapshot_at, self._began)
        gap = min(max(FIRST_AUDIT, AUDIT_FACTOR * (latest - self._began)), LONGEST_AUDIT_GAP)
        return self._still.changed_at > latest and now - latest >= gap

    def _skip_suspension(self, now: float) -> None:
        if self._asked_at is not None and now - self._asked_at > SUSPENDED:
            self._still.postpone(now - self._asked_at)
            self._asked_at = now

    def judge(self, snapshot: JobSnapshot, now: float) -> list[Finding]:
        """The error that stops the job, or the notices that are due."""
        self._skip_suspension(now)
        still = self._still
        wedged = {rank for rank, since in still.wedged.items() if now - since >= self._lingering}
        self._take_in(snapshot, now)
        if not still.is_total and still.longest(now) < self._first - SECOND_SNAPSHOT:
            self._partial_at = now
        still.examine(now, self._first)
        self._asked_at, self._snapshot_at, self._next_snapshot = now, now, math.inf
        waits = Waits(snapshot)
        proof = rules.prove(waits, patient=still.longest(now) < IDLE_NOTICE)
        if not proof or not self._heeds(proof.finding):
            self._observation, proof = None, None
        elif not self._seen_twice(proof, waits, now):
            return []
        elif not proof.way_on:
            # A rank that destroys its groups in a `finally` block has not left: it has failed.
            return [(proof.leavers and own_fault.on_its_way_out(proof.leavers, snapshot)) or proof.finding]
        else:
            self._next_snapshot = math.inf
        findings = [hardware_faults.explain(finding, snapshot) for finding in self._suspicions(waits, now)]
        # These never stop the job, and each is told once.
        asides = [
            rules.as_warning(proof) if proof else rules.silent_mismatch(waits),
            stalls.lingering(snapshot, wedged) if wedged else None,
        ]
        return findings + self._once(asides)

    def finish(self, snapshot: JobSnapshot) -> list[Finding]:
        """What is left to say of a job whose ranks have all succeeded."""
        return self._once([rules.silent_mismatch(Waits(snapshot))])

    def _once(self, findings: Sequence[Finding | None]) -> list[Finding]:
        return [finding for finding in findings if finding and self._is_due(("once", _place(finding)), 1)]

    def _take_in(self, snapshot: JobSnapshot, now: float) -> None:
        """Notes what a snapshot tells and reports do not."""
        for node in snapshot.absent:
            for rank in node.ranks:
                self._still.forget(rank)
        for view in snapshot.ranks:
            if view.ending:  # A node whose ranks have all ended may send no further report.
                self._still.hear(Progress(view.rank, view.moves, gone=True), now)
        self._stragglers.hosts = {view.rank: view.host for view in snapshot.ranks}

    def _heeds(self, finding: Finding) -> bool:
        return finding.code not in self.policy.ignore

    def _seen_twice(self, proof: rules.Proof, waits: Waits, now: float) -> bool:
        observation = _Observation(proof.finding.key, {rank: waits.views[rank].moves for rank in proof.witnesses}, now)
        if self._observation is None or self._observation[:2] != observation[:2]:
            self._observation = observation
        self._next_snapshot = self._observation.at + SECOND_SNAPSHOT
        return now >= self._next_snapshot

    def _suspicions(self, waits: Waits, now: float) -> list[Finding]:
        waited = self._still.waited(now, self._first - 2 * SECOND_SNAPSHOT)
        # A report is up to half a second old, so a rank counts only if the snapshot agrees that it has not moved.
        waited = {
            rank: seconds
            for rank, seconds in waited.items()
            if rank in waits.views and waits.views[rank].moves == self._still.reports[rank].moves
        }
        waiters = sorted(rank for rank in waited if rank in waits.of)
        found = rules.suspect(waits, waiters) if waiters else []
        stopped = [waits.views[rank] for rank in sorted(waited) if waits.views[rank].activity == "stopped"]
        if stopped and not any(view.threads for view in waits.snapshot.ranks):  # Without probes, no wait can be seen.
            found, waiters = [stalls.Stall(stalls.frozen(stopped), False)], [view.rank for view in stopped]
        if self._still.since:
            self._next_snapshot = now + self._gap(self._still.longest(now))
        if not found:
            self._earlier = set()
            return []
        longest = max(waited[rank] for rank in waiters)
        if error := self._error(waits, found, longest, now):
            return [error]
        earlier, self._earlier = self._earlier, {_place(stall.finding) for stall in found}
        told = (stall for stall in found if self._is_told(stall, earlier, longest))
        due = [stall.finding.noting(*[_NOT_PROVEN] * stall.guess) for stall in told]
        if due:
            self._stalled, self._moving, self._freed_at = set(waiters), (due[0].code, now - longest), math.inf
        return [finding.noting(f"The wait has lasted {words.duration(longest)}.") for finding in due]

    def _is_told(self, stall: stalls.Stall, earlier: set[object], waited: float) -> bool:
        """Two snapshots must agree on a place: a rank that works in bursts is not idle."""
        place = _place(stall.finding)
        if waited < (self._working_notice if stall.working else self._idle_notice):
            return False
        if place not in earlier and self._told.get(place, 0) <= waited:
            self._next_snapshot = min(self._next_snapshot, self._snapshot_at + 2 * SECOND_SNAPSHOT)
            return False
        return self._is_due(place, waited)

    def _is_due(self, place: object, waited: float) -> bool:
        if waited < self._told.get(place, 0):
            return False
        if len(self._told) >= MAX_PLACES:
            del self._told[next(iter(self._told))]
        self._told[place] = waited * REPEAT_FACTOR
        return True

    def _gap(self, waited: float) -> float:
        """The time to the next snapshot: soon at first, then ever more rarely, and at each deadline."""
        if waited < self._first - SECOND_SNAPSHOT:
            return math.inf  # The waits that no snapshot has examined bring the next one about.
        timeout = self.policy.hang_timeout or math.inf
        deadlines = (self._idle_notice, self._working_notice - SECOND_SNAPSHOT, self._working_notice, timeout)
        gap = 1 if waited < 2 * BROKEN_PATH_AFTER or timeout <= waited < 2 * timeout else min(waited / 4, LONGEST_GAP)
        return min([gap, *(deadline - waited for deadline in deadlines if deadline > waited)])

    def _error(self, waits: Waits, found: Sequence[stalls.Stall], waited: float, now: float) -> Finding | None:
        quiet = now - self._still.changed_at >= BROKEN_PATH_AFTER
        if quiet and (broken := rules.broken_path(waits)) and self._heeds(broken):
            return broken
        timeout = self.policy.hang_timeout
        if not timeout or waited < timeout:
            return None
        if all(is_in_background(waits, rank) and waits.views[rank].is_working for rank in waits.of) and waits.of:
            return None  # Their main threads are at work.
        for finding in filter(self._heeds, (stall.finding for stall in found)):
            # A rank that goes on communicating with others is making the job's progress, however long some wait.
            culprits = [waits.views[rank] for rank in finding.ranks]
            if not culprits or any(view.still >= timeout - 1 or view.ending for view in culprits):
                lasted = f"The wait has lasted {words.duration(waited)}, and hang_timeout is {words.duration(timeout)}."
                unwinding = own_fault.on_its_way_out(culprits or waits.snapshot.ranks, waits.snapshot)
                return rules.as_cause(unwinding or finding, lasted)
        return None

    def remarks(self, now: float) -> list[Finding]:
        """What needs no snapshot."""
        findings = [slow] if (slow := self._stragglers.check(self._still.reports, now)) else []
        if self._moving and now - self._freed_at >= MOVING_AFTER:
            code, began = self._moving
            evidence = [f"The wait lasted {words.duration(self._freed_at - began)}."]
            summary, fix = "The job moves again.", "Nothing, if that wait was expected."
            findings.append(Finding(code=code, severity=Severity.NOTE, summary=summary, evidence=evidence, fix=fix))
            self._moving = None
        return findings


def _place(finding: Finding) -> object:
    """Where a stall is. A working rank's own line keeps changing, so it is the waiting ranks' lines."""
    waiting = frozenset((place.file, place.line) for place in finding.locations if place.rank not in finding.ranks)
    return finding.code, tuple(finding.ranks), tuple(finding.nodes), waiting
