"""Finds a rank that is steadily slower than the rest: the others keep waiting, and it does not."""

import math
import statistics
from typing import NamedTuple

from rankcall.diagnose.hang.stragglers import slow_ranks
from rankcall.model.finding import Finding
from rankcall.model.ranks import Progress

WINDOW = 8.0  # Seconds at least; some 40 samples, so that a share has a standard error of 0.08 at most.
MOVES = 4  # A window lasts until a typical rank has moved so often: one long wait is a stall, not a pace.
WINDOWS = 3  # In a row, at least.
GAP = 0.25  # Of the time: how much less than the typical rank a slow one waits.
ERRORS = 5.5  # Standard errors that the gap must exceed. Chance then names one of two equal ranks once in years.


class Streak(NamedTuple):
    """Sums over the windows in a row in which a rank has waited less than the typical one."""

    windows: int = 0
    samples: int = 0
    waits: int = 0
    typical_waits: float = 0

    def longer(self, samples: int, waits: int, typical: float) -> "Streak":
        typical_waits = self.typical_waits + typical * samples
        return Streak(self.windows + 1, self.samples + samples, self.waits + waits, typical_waits)

    @property
    def is_beyond_chance(self) -> bool:
        """The typical share is sampled too: of two ranks, it is simply the other's."""
        share = (self.waits + self.typical_waits) / (2 * self.samples)
        error = math.sqrt(2 * self.samples * share * (1 - share))
        return self.windows >= WINDOWS and self.typical_waits - self.waits >= ERRORS * error


class StragglerDetector:
    def __init__(self) -> None:
        self.start: dict[int, Progress] = {}
        self.checked_at: float | None = None
        self.streaks: dict[int, Streak] = {}
        self.told: set[int] = set()
        self.hosts: dict[int, str] = {}  # Known from snapshots, if there have been any.

    @property
    def needs_hosts(self) -> bool:
        """Whether a rank is about to be named whose host no snapshot has shown."""
        return not self.hosts and any(streak.windows == WINDOWS - 1 for streak in self.streaks.values())

    def check(self, reports: dict[int, Progress], now: float) -> Finding | None:
        """Closes a window when it is due. Each rank is told once."""
        if self.checked_at is not None and now - self.checked_at < WINDOW:
            return None
        self.checked_at = now
        live = {rank: report for rank, report in reports.items() if not report.gone and report.samples}
        pairs = [(self.start[rank], report) for rank, report in live.items() if rank in self.start]
        if len(pairs) == len(live) > 1 and statistics.median_high(new.moves - old.moves for old, new in pairs) < MOVES:
            return None
        self.start = live
        moving = [(old, new) for old, new in pairs if new.samples > old.samples and new.moves - old.moves >= MOVES]
        counts = {new.rank: (new.samples - old.samples, new.waits - old.waits) for old, new in moving}
        shares = {rank: waits / samples for rank, (samples, waits) in counts.items()}
        typical = statistics.median_high(shares.values()) if shares else 0
        behind = [rank for rank, share in shares.items() if typical - share >= GAP]
        self.streaks = {rank: self.streaks.get(rank, Streak()).longer(*counts[rank], typical) for rank in behind}
        slow = [rank for rank, streak in self.streaks.items() if streak.is_beyond_chance and rank not in self.told]
        if not slow:
            return None
        self.told.update(slow)
        return slow_ranks({rank: shares[rank] for rank in sorted(slow)}, typical, self.hosts)
