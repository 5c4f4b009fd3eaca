"""Learns the job's usual step time, and notices when the steps stay slower than that."""

import statistics
from collections import Counter, deque
from collections.abc import Sequence

from rankcall.coordinator.job_progress import Lap
from rankcall.diagnose.job.slowed import Period, Where, is_same_loop, job_slowed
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
MAX_PLACES_PER_RANK = 500


class SlowdownWatch:
    """One for each attempt."""

    def __init__(self, world: int) -> None:
        self._max_places = MAX_PLACES_PER_RANK * world
        self._step_times: deque[float] = deque(maxlen=KEPT_LAPS)
        self._usual = Period()
        self._slow = Period()
        self._slow_times: list[float] = []
        self._samples: Counter[Where] = Counter()  # Of the lap in progress.
        self._steps = 0  # Before the slow laps.
        self._told = 0.0
        self._same_loop = self.is_due = False

    def heard(self, spent: Sequence[TimeSpent]) -> None:
        if len(self._samples) < self._max_places:
            for each in spent:
                self._samples[each.rank, each.kind, each.frame] += each.samples

    def completed(self, lap: Lap) -> None:
        samples, self._samples = self._samples, Counter()
        is_first, usual = not self._steps, statistics.median(self._step_times or [0])
        if is_first:  # It holds the warm-up.
            self._steps = lap.steps
            return
        self._slow.add(Period(lap.seconds, lap.steps, samples))
        self._slow_times.append(lap.step_time)
        if len(self._step_times) < USUAL_LAPS or lap.step_time < SLOW_LAP * usual or len(self._slow_times) > KEPT_LAPS:
            return self._accept()
        lasting = len(self._slow_times) >= SLOW_LAPS and self._slow.seconds >= SLOW_SECONDS
        marked = statistics.median(self._slow_times[-SLOW_LAPS:]) >= max(SLOWDOWN * usual, WORSE * self._told)
        if len(self._slow_times) > 2 and not self._same_loop:  # The first laps may hold the end of an earlier loop.
            self._same_loop = is_same_loop(self._usual, samples)
        self.is_due = lasting and marked and self._same_loop

    def judge(self, snapshot: JobSnapshot) -> list[Finding]:
        if not self.is_due:
            return []
        self.is_due = False
        before, self._told = statistics.median(self._step_times), statistics.median(self._slow_times[-SLOW_LAPS:])
        finding = job_slowed(self._usual, self._slow, before, self._told, self._steps, snapshot)
        self._step_times.clear()  # The new pace is the usual one from here on.
        self._usual = Period()
        self._accept()
        return [finding]

    def _accept(self) -> None:
        """The laps that were held back count as usual."""
        if self._usual.seconds > 3600 or len(self._usual.samples) > self._max_places:
            self._usual = self._usual.halved()
        self._usual.add(self._slow)
        self._step_times.extend(self._slow_times)
        self._steps += round(self._slow.steps)
        self._slow, self._slow_times, self._same_loop, self.is_due = Period(), [], False, False
