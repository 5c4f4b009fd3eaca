"""How long each rank has been waiting without a move, kept so that a report and a question both cost little."""

from collections import OrderedDict

from rankcall.model.ranks import Progress


class WaitTimes:
    def __init__(self) -> None:
        self.reports: dict[int, Progress] = {}
        self.since: OrderedDict[int, float] = OrderedDict()  # The ranks that wait or are stopped, the longest first.
        self.unexamined: OrderedDict[int, float] = OrderedDict()  # Those of them whose wait no snapshot has examined.
        self.gone: set[int] = set()
        self.wedged: dict[int, float] = {}  # Since when, the longest first.
        self.changed_at = 0.0  # When a rank last moved, began to wait or went.

    def hear(self, report: Progress, now: float) -> bool:
        """Takes a report, and says whether the rank has moved."""
        rank, earlier = report.rank, self.reports.get(report.rank)
        self.reports[rank] = report
        if report.wedged:
            self.wedged.setdefault(rank, now)
        else:
            self.wedged.pop(rank, None)
        moved = earlier is not None and report.moves != earlier.moves
        held = (report.waiting or report.stopped) and not report.gone
        if moved or held != (rank in self.since) or report.gone != (rank in self.gone):
            began = now - report.waited if earlier is None else now
            self.changed_at = max(self.changed_at, began)
            self.since.pop(rank, None)
            self.unexamined.pop(rank, None)
            if held:
                self.since[rank] = self.unexamined[rank] = began
            if report.gone:
                self.gone.add(rank)
            else:
                self.gone.discard(rank)
        return moved

    def forget(self, rank: int) -> None:
        for table in (self.reports, self.since, self.unexamined, self.wedged):
            table.pop(rank, None)
        self.gone.discard(rank)

    def postpone(self, seconds: float) -> None:
        """Leaves a span of time out of every wait."""
        self.changed_at += seconds
        for table in (self.since, self.unexamined, self.wedged):
            for rank in table:
                table[rank] += seconds

    @property
    def is_total(self) -> bool:
        """Whether every rank that is still there waits."""
        return bool(self.since) and len(self.since) + len(self.gone) == len(self.reports)

    def longest(self, now: float) -> float:
        return now - next(iter(self.since.values()), now)

    def longest_unexamined(self, now: float) -> float:
        return now - next(iter(self.unexamined.values()), now)

    def longest_wedged(self, now: float) -> float:
        return now - next(iter(self.wedged.values()), now)

    def examine(self, now: float, seconds: float) -> None:
        while self.unexamined and self.longest_unexamined(now) >= seconds:
            self.unexamined.popitem(last=False)

    def waited(self, now: float, seconds: float) -> dict[int, float]:
        """The ranks that have waited at least so long, and how long."""
        return {rank: now - since for rank, since in self.since.items() if now - since >= seconds}
