"""What is known so far of each rank in a log, while its lines are being given to their ranks."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from rankcall.logs.model import ParsedLog, Place
from rankcall.logs.reconstruct.topology import LARGEST_WORLD, Topology
from rankcall.model.calls import Frame, GroupView
from rankcall.model.failures import Clue, Ending, Raised


@dataclass
class Draft:
    rank: int
    place: Place
    host: str = ""
    pid: int | None = None
    ending: Ending | None = None
    raised: Raised | None = None
    uncaught: bool = False  # Its traceback goes all the way to the program's entry.
    stack: Sequence[Frame] = ()
    timed_out: Place | None = None
    last_words: list[str] = field(default_factory=list)
    clues: Sequence[Clue] = ()
    groups: list[GroupView] = field(default_factory=list)
    hung_on_leaving: bool = False

    @property
    def own_ending(self) -> Ending | None:
        """How it ended, if that was a failure and not its launcher's doing."""
        return self.ending if self.ending and self.ending.failed and not self.ending.ours else None

    @property
    def has_failed(self) -> bool:
        return bool(self.raised or self.timed_out or self.own_ending)


@dataclass
class Drafts:
    parsed: ParsedLog
    topology: Topology
    ranks: dict[int, Draft] = field(default_factory=dict)
    unknown: list[Draft] = field(default_factory=list)  # Ranks whose number the log does not show.
    order: list[tuple[int, int]] = field(default_factory=list)  # The line at which a rank failed, and that rank.

    def of(self, rank: int | None, place: Place) -> Draft | None:
        if rank is None or rank >= LARGEST_WORLD:
            return None
        return self.ranks.setdefault(rank, Draft(rank, place))

    def all(self) -> list[Draft]:
        return [*self.unknown, *self.ranks.values()]

    def by_source(self) -> dict[str, list[Draft]]:
        drafts: dict[str, list[Draft]] = defaultdict(list)
        for draft in self.all():
            drafts[draft.place.source].append(draft)
        return drafts
