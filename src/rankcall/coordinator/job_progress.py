"""Each rank's step rate and share of waiting, from its counters. Pure: the time is passed in."""

from collections.abc import Sequence
from typing import NamedTuple

from rankcall.model.ranks import Progress
from rankcall.model.status import Pace

WINDOW = 4.0  # Seconds at least over which a figure is taken. A Progress is up to half a second late.


class Lap(NamedTuple):
    """Whole steps that together took WINDOW or longer."""

    seconds: float
    steps: int

    @property
    def step_time(self) -> float:
        return self.seconds / self.steps


class _Rank:
    def __init__(self, progress: Progress, now: float) -> None:
        self.progress, self.moved_at, self.stepped_at = progress, now, now
        self.lap: Lap | None = None
        self.waiting_share: float | None = None
        self._lap_began: tuple[float, int] | None = None
        self._sampled = now, progress

    def hear(self, progress: Progress, now: float) -> Lap | None:
        """Returns the lap that this Progress completes."""
        earlier, self.progress = self.progress, progress
        began, old = self._sampled
        if now - began >= WINDOW:
            samples, self._sampled = progress.samples - old.samples, (now, progress)
            self.waiting_share = round((progress.waits - old.waits) / samples, 2) if samples > 0 else None
        if progress.moves != earlier.moves:
            self.moved_at = now
        if progress.steps == earlier.steps:
            return None
        self.moved_at = self.stepped_at = now
        if self._lap_began is None or progress.steps < earlier.steps:  # A rank's shell may run a second script.
            self._lap_began = now, progress.steps
        elif now - self._lap_began[0] >= WINDOW:
            self.lap = Lap(now - self._lap_began[0], progress.steps - self._lap_began[1])
            self._lap_began = now, progress.steps
            return self.lap
        return None

    def pace(self, now: float) -> Pace:
        paused = self.lap is not None and now - self.stepped_at > max(WINDOW, 2 * self.lap.step_time)
        return Pace(
            rank=self.progress.rank,
            steps=self.progress.steps,
            steps_per_second=0 if paused else round(1 / self.lap.step_time, 4) if self.lap else None,
            waiting_share=self.waiting_share,
            seconds_since_progress=round(now - self.moved_at, 1),
        )


class JobProgress:
    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._pacer: int | None = None  # Ranks step together, so the first to finish a lap stands for the job.

    def heard(self, beat: Sequence[Progress], now: float) -> Lap | None:
        """Returns the job's next lap, if this beat completes one."""
        completed = None
        for progress in beat:
            if progress.rank not in self._ranks:
                self._ranks[progress.rank] = _Rank(progress, now)
            elif (lap := self._ranks[progress.rank].hear(progress, now)) and self._pacer in (None, progress.rank):
                self._pacer, completed = progress.rank, lap
        return completed

    def of(self, rank: int) -> Progress | None:
        return self._ranks[rank].progress if rank in self._ranks else None

    @property
    def has_ranks(self) -> bool:
        return bool(self._ranks)

    def paces(self, now: float) -> list[Pace]:
        return [self._ranks[rank].pace(now) for rank in sorted(self._ranks)]
