"""Learns the job's usual pace, and notices when it stays slower than that."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from rankcall.coordinator.job_progress import Lap
from rankcall.diagnose.job import same_work
from rankcall.diagnose.job.slowed import Period, Slowdown, job_slowed
from rankcall.model.finding import Finding
from rankcall.model.ranks import JobSnapshot
from rankcall.model.status import TimeSpent

USUAL_LAPS = 4  # Needed to know the usual step time,
KEPT_LAPS = 450  # which is the median of at most so many: half an hour or more.
# A slowdown is an unbroken run of slow laps. An evaluation, a save or a compilation lengthens only one or two.
SLOW_LAP = 1.12
SLOW_LAPS = 6
SLOW_SECONDS = 30.0
SLOWDOWN = 1.25  # Of the run's median.
WORSE = 1.5  # A further warning needs steps that take this many times as long as at the last one.
MIXED_LAPS = 2  # The first slow laps may hold the end of an earlier loop.
MAX_DETAILED_LAPS = 30  # The samples of older slow laps are merged, to save memory.
MAX_PLACES_PER_RANK = 500
# Collectives go on through evaluation and generation, at other rates, so a drop in their rate must be plainer.
STEADY_LAPS = 6  # Before the drop, of which all but one
STEADY = 0.15  # are this near to their median.
SUSTAINED_LAPS = 5
SLOW_LAP_OF_CALLS = 1.3  # Of the slowest pace that the job has sustained so far.


class _StepWatch:
    """For a job with an optimizer."""

    def __init__(self, max_places: int) -> None:
        self._max_places = max_places
        self._times: deque[float] = deque(maxlen=KEPT_LAPS)
        self._usual = Period()
        self._slow: list[Period] = []  # Laps that are held back, since they may be a slowdown.
        self._count = 0  # Before the slow laps.
        self._told = 0.0
        self._same_loop = self.is_due = False

    def completed(self, lap: Period) -> None:
        if not self._count:  # The first lap holds the warm-up.
            self._count = round(lap.count)
            return
        self._slow.append(lap)
        if lap.each < self._slow_above() or len(self._slow) > KEPT_LAPS:
            return self._accept()
        if len(self._slow) > MAX_DETAILED_LAPS + 1:
            self._slow[0].take_samples(self._slow[-MAX_DETAILED_LAPS - 1])
        lasting = len(self._slow) >= SLOW_LAPS and sum(slow.seconds for slow in self._slow) >= SLOW_SECONDS
        is_same = len(self._slow) > MIXED_LAPS and self._is_same_work()
        self.is_due = lasting and is_same and self._after() >= max(SLOWDOWN * self._before(), WORSE * self._told)

    def judge(self, snapshot: JobSnapshot) -> list[Finding]:
        finding, self._told = self._finding(snapshot), self._after()
        self._times.clear()  # The new pace is the usual one from here on.
        self._usual = Period()
        self._accept()
        return [finding] if finding else []

    def _slow_above(self) -> float:
        return SLOW_LAP * self._before() if len(self._times) >= USUAL_LAPS else math.inf

    def _before(self) -> float:
        return statistics.median(self._times)

    def _after(self) -> float:
        return statistics.median(lap.each for lap in self._slow[-SLOW_LAPS:])

    def _is_same_work(self) -> bool:
        self._same_loop = self._same_loop or same_work.is_same_loop(self._usual.routes, self._slow[-1].routes)
        return self._same_loop

    def _finding(self, snapshot: JobSnapshot) -> Finding | None:
        slowdown = Slowdown(self._usual, Period.of(self._slow), self._before(), self._after(), self._count)
        return job_slowed(slowdown, snapshot)

    def _accept(self) -> None:
        """The laps that were held back count as usual."""
        if self._usual.seconds > 3600 or len(self._usual.samples) + len(self._usual.routes) > self._max_places:
            self._usual = self._usual.halved()
        for lap in self._slow:
            self._usual.add(lap)
            self._times.append(lap.each)
            self._count += round(lap.count)
        self._slow, self._same_loop, self.is_due = [], False, False


class _CallWatch(_StepWatch):
    """For a job without an optimizer. It reports only a sudden drop from a steady rate, with the work unchanged."""

    def __init__(self, max_places: int) -> None:
        super().__init__(max_places)
        self._recent: deque[Period] = deque(maxlen=STEADY_LAPS)

    def completed(self, lap: Period) -> None:
        super().completed(lap)
        if not self.is_due and len(self._slow) > MAX_DETAILED_LAPS:  # Another phase, whose pace is now to be learnt.
            self._accept()

    def _slow_above(self) -> float:
        if len(self._times) < STEADY_LAPS:
            return math.inf
        times, before = list(self._times), self._before()
        if sum(abs(lap.each / before - 1) > STEADY for lap in self._recent) > 1:
            return math.inf
        runs = (times[end - SUSTAINED_LAPS : end] for end in range(SUSTAINED_LAPS, len(times) + 1))
        return SLOW_LAP_OF_CALLS * max(map(statistics.median, runs))

    def _before(self) -> float:
        return statistics.median(lap.each for lap in self._recent)

    def _is_same_work(self) -> bool:
        usual, slow = Period.of(list(self._recent)[:-1]), Period.of(self._slow[1:])
        return same_work.runs_every_line(usual.routes, slow.routes, slow.each / usual.each)

    def _finding(self, snapshot: JobSnapshot) -> Finding | None:
        usual, slow = Period.of(self._recent), Period.of(self._slow)
        # The collectives of a CUDA graph's replays are not counted.
        if any(view.graphs or same_work.makes_other_calls(view, slow.count) for view in snapshot.ranks[:1]):
            return None
        return job_slowed(Slowdown(usual, slow, self._before(), self._after(), step=None), snapshot)

    def _accept(self) -> None:
        self._recent.extend(self._slow)
        super()._accept()


class SlowdownWatch:
    """One for each attempt. It goes by collectives until the first optimizer step."""

    def __init__(self, world: int) -> None:
        self._max_places = MAX_PLACES_PER_RANK * world
        self._watch: _StepWatch = _CallWatch(self._max_places)
        self._lap = Period()  # In progress.

    @property
    def is_due(self) -> bool:
        return self._watch.is_due

    def heard(self, spent: Sequence[TimeSpent]) -> None:
        if len(self._lap.samples) + len(self._lap.routes) < self._max_places:
            for each in spent:
                self._lap.samples[each.rank, each.kind, each.frame] += each.samples
                self._lap.routes[each.frame, each.route] += each.samples

    def completed(self, lap: Lap) -> None:
        if lap.of_steps and isinstance(self._watch, _CallWatch):
            self._watch = _StepWatch(self._max_places)
        self._watch.completed(Period(lap.seconds, lap.amount, self._lap.samples, self._lap.routes))
        self._lap = Period()

    def judge(self, snapshot: JobSnapshot) -> list[Finding]:
        return self._watch.judge(snapshot) if self.is_due else []
