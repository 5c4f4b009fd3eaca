"""Finds a rank that is steadily slower than the rest: the others keep waiting, and it does not."""

import statistics

from rankcall.diagnose.hang.stragglers import slow_ranks
from rankcall.model.finding import Finding
from rankcall.model.ranks import Progress

WINDOW = 8.0  # Seconds at least; some 40 samples, so that a share has a standard error of 0.08 at most.
MOVES = 4  # A window lasts until a typical rank has moved so often: one long wait is a stall, not a pace.
WINDOWS = 3  # In a row. With GAP, chance then names a rank of 16,384 less than once in a month.
GAP = 0.25  # Of the time: how much less than the typical rank a slow one waits.


class StragglerDetector:
    def __init__(self) -> None:
        self.start: dict[int, Progress] = {}
        self.checked_at: float | None = None
        self.streaks: dict[int, int] = {}
        self.told: set[int] = set()
        self.hosts: dict[int, str] = {}  # Known from snapshots, if there have been any.

    @property
    def needs_hosts(self) -> bool:
        """Whether a rank is about to be named whose host no snapshot has shown."""
        return not self.hosts and WINDOWS - 1 in self.streaks.values()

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
        shares = {new.rank: (new.waits - old.waits) / (new.samples - old.samples) for old, new in moving}
        typical = statistics.median_high(shares.values()) if shares else 0
        self.streaks = {rank: self.streaks.get(rank, 0) + 1 for rank, share in shares.items() if typical - share >= GAP}
        slow = [rank for rank, streak in self.streaks.items() if streak >= WINDOWS and rank not in self.told]
        if not slow:
            return None
        self.told.update(slow)
        return slow_ranks({rank: shares[rank] for rank in sorted(slow)}, typical, self.hosts)
