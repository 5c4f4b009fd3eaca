"""Each rank's pace and share of waiting, from its counters. Pure: the time is passed in."""

from collections.abc import Sequence
from typing import NamedTuple

from rankcall.model.ranks import Progress
from rankcall.model.status import Pace

WINDOW = 4.0  # Seconds at least over which a figure is taken. A probe sees a step up to 0.3 s late.


class Lap(NamedTuple):
    """Whole optimizer steps that together took WINDOW or longer; or collectives, if the rank has taken no step."""

    seconds: float
    amount: int
    of_steps: bool


def _amount(progress: Progress) -> int:
    return progress.steps or progress.calls


class _Rank:
    def __init__(self, progress: Progress, now: float) -> None:
        self.progress, self.moved_at, self.counted_at = progress, now, now
        self.lap: Lap | None = None
        self.waiting_share: float | None = None
        self._lap_began: tuple[float, Progress] | None = None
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
        if (progress.steps, _amount(progress)) == (earlier.steps, _amount(earlier)):
            return None
        self.moved_at = self.counted_at = now
        at = progress.clock / 1000
        (began, start), of_steps = self._lap_began or (at, None), bool(progress.steps)
        # A count falls when a group is destroyed, or when a rank's shell runs a second script.
        if start is None or bool(start.steps) != of_steps or _amount(progress) < _amount(earlier):
            self._lap_began, self.lap = (at, progress), None
        elif at - began >= WINDOW:
            self._lap_began, self.lap = (at, progress), Lap(at - began, _amount(progress) - _amount(start), of_steps)
            return self.lap
        return None

    def pace(self, now: float) -> Pace:
        rate = self.lap.amount / self.lap.seconds if self.lap else None
        if rate:
            rate = 0 if now - self.counted_at > max(WINDOW, 2 / rate) else round(rate, 4)
        return Pace(
            rank=self.progress.rank,
            steps=self.progress.steps,
            steps_per_second=rate if self.progress.steps else None,
            collectives_per_second=None if self.progress.steps else rate,
            waiting_share=self.waiting_share,
            seconds_since_progress=round(now - self.moved_at, 1),
        )


class JobProgress:
    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        # Ranks step together, so the first to finish a lap stands for the job. One that takes steps is preferred.
        self._pacers: dict[bool, int] = {}

    def heard(self, beat: Sequence[Progress], now: float) -> Lap | None:
        """Returns the job's next lap, if this beat completes one."""
        completed = None
        for progress in beat:
            if progress.rank not in self._ranks:
                self._ranks[progress.rank] = _Rank(progress, now)
            elif lap := self._ranks[progress.rank].hear(progress, now):
                pacer = self._pacers.setdefault(lap.of_steps, progress.rank)
                if pacer == progress.rank and lap.of_steps == any(self._pacers):
                    completed = lap
        return completed

    def of(self, rank: int) -> Progress | None:
        return self._ranks[rank].progress if rank in self._ranks else None

    @property
    def has_ranks(self) -> bool:
        return bool(self._ranks)

    def paces(self, now: float) -> list[Pace]:
        return [self._ranks[rank].pace(now) for rank in sorted(self._ranks)]
