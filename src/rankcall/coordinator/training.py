"""Compares the ranks' training samples, as a state machine. Each code is told once in an attempt."""

import bisect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from rankcall.diagnose.training import data, finite, replicas
from rankcall.diagnose.training.common import check_ended
from rankcall.diagnose.training.replicas import Divergence, Round, step_of
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.plan import Plan
from rankcall.model.training import (
    Batches,
    Isolated,
    Order,
    Part,
    Print,
    Sample,
    Site,
    Skipping,
    Spoilt,
    Trouble,
    Workers,
)

GATHER = 3.0  # Seconds that one rank's report waits for those of the others.
COMPARE = 30.0  # The same, for reports that are compared. A rank may read its GPU's result a whole step later.
WAIT = 60  # Steps in which replicas that have parted may meet again.
MAX_OPEN_ROUNDS = 256  # Ranks that exchange nothing can be far apart.
MAX_TRACKS_PER_RANK = 64


@dataclass
class _Track:
    """Follows the replicas of one part."""

    parts: dict[int, Part] = field(default_factory=dict)
    open: dict[int, dict[int, Print]] = field(default_factory=dict)  # By step, then by rank.
    sites: dict[tuple[int, str], deque[Site]] = field(default_factory=dict)
    isolated: dict[int, int] = field(default_factory=dict)  # By rank, up to which step.
    equal: Round | None = None
    first: Round | None = None
    latest: Round | None = None
    deliberate: bool = False  # They were never meant to be equal.

    def note(self, site: Site) -> None:
        # Once the replicas have parted, a later load is not the cause, and must not displace it.
        if self.first is None or site.what not in ("weights", "optimizer"):
            self.sites.setdefault((site.rank, site.what), deque(maxlen=4)).append(site)

    def add(self, sample: Print) -> bool:
        """Whether this sample has completed a step at which the replicas can be compared."""
        if sample.step not in self.open and len(self.open) >= MAX_OPEN_ROUNDS:
            return False
        samples, part = self.open.setdefault(sample.step, {}), self.parts[sample.rank]
        samples[sample.rank] = sample
        if len(samples) < part.size:
            return False
        self.open = {step: later for step, later in self.open.items() if step > sample.step}
        if len({each.calls for each in samples.values()}) > 1:
            return False
        if len({each.weights for each in samples.values()}) == 1:
            self.equal = samples
        else:
            # No wrapper has made these equal, so only an equal start shows that they are meant to be.
            self.deliberate = self.deliberate or (not self.equal and part.kind in ("outside", "apart", "added"))
            self.first, self.latest = self.first or samples, samples
        return True

    def verdict(self, ended: bool) -> Divergence | None:
        if self.deliberate or self.first is None or self.latest is None:
            return None
        sites = [site for kept in self.sites.values() for site in kept]
        divergence = Divergence(self.parts, self.equal, self.first, self.latest, sites)
        if divergence.may_be_deliberate:
            isolated = sum(step >= step_of(self.first) for step in self.isolated.values())
            return divergence if isolated == divergence.part.size else None
        last_chance = next(iter(self.latest.values())).next - divergence.began > WAIT
        return divergence if ended or last_chance else None


@dataclass
class _Gathering:
    """The reports of one kind, from the first rank's until all are in or time is up."""

    due: float
    size: int
    samples: dict[int, Any] = field(default_factory=dict)


class TrainingJudge:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._world = plan, plan.world
        self._first_ranks = [member.first_rank for member in plan.members]
        self._tracks: dict[str, _Track] = {}
        self._parted: set[str] = set()  # Signatures, since the script may take a new optimizer for each round.
        self._met_again: set[str] = set()
        self._gatherings: dict[tuple[type, str], _Gathering] = {}
        self._found: list[Finding] = []
        self._told: set[Code] = set(plan.policy.ignore)

    def heard(self, node: int, samples: Iterable[Sample], now: float) -> None:
        own = self._plan.members[node].ranks
        for sample in samples:
            if sample.rank not in own:
                continue
            match sample:
                case Part() | Print() | Site() | Isolated():
                    self._follow(sample)
                case Trouble():
                    self._tell(check_ended(sample))
                case _:
                    group, size = (sample.group, sample.size) if isinstance(sample, Batches) else ("", self._world)
                    due = now + (COMPARE if isinstance(sample, Spoilt | Batches) else GATHER)
                    gathering = self._gatherings.setdefault((type(sample), group), _Gathering(due, size))
                    gathering.samples.setdefault(sample.rank, sample)

    def findings(self, now: float) -> list[Finding]:
        """The warnings and notes that are new."""
        for key, gathering in list(self._gatherings.items()):
            if now >= gathering.due or len(gathering.samples) >= gathering.size:
                del self._gatherings[key]
                self._tell(self._judge(key[0], list(gathering.samples.values())))
        found, self._found = self._found, []
        return found

    def finish(self, completed: bool) -> list[Finding]:
        """All ranks have ended. Unless the job has `completed`, replicas that had just parted might have met again."""
        for track in self._tracks.values() if completed else ():
            self._conclude(track, ended=True)
        return self.findings(float("inf"))

    def _follow(self, sample: Part | Print | Site | Isolated) -> None:
        track = self._tracks.get(sample.key)
        if isinstance(sample, Part):
            if track and sample.rank in track.parts:  # The rank's shell has started the script again.
                self._conclude(track, ended=True)
                track = None
            if track is None and len(self._tracks) < MAX_TRACKS_PER_RANK * self._world:
                track = self._tracks[sample.key] = _Track()
            if track:
                track.parts[sample.rank] = sample
        elif track and sample.rank in track.parts and Code.WEIGHTS_DIVERGED not in self._told:
            if isinstance(sample, Site):
                track.note(sample)
            elif isinstance(sample, Isolated):
                track.isolated[sample.rank] = sample.step
                if len(track.isolated) == track.parts[sample.rank].size:
                    self._conclude(track, ended=False)
            elif track.add(sample):
                signature = track.parts[sample.rank].signature
                if track.latest and step_of(track.latest) == sample.step:
                    self._parted.add(signature)
                elif signature in self._parted:
                    self._met_again.add(signature)
                self._conclude(track, ended=False)

    def _conclude(self, track: _Track, ended: bool) -> None:
        divergence = track.verdict(ended)
        if divergence and divergence.part.signature not in self._met_again:
            self._tell(replicas.diverged(divergence, self._host_of))

    def _judge(self, kind: type, samples: Sequence[Any]) -> Finding | None:
        rules: dict[type, Callable[..., Finding | None]] = {
            Spoilt: lambda samples, host_of: finite.spoilt(samples, self._world, host_of),
            Skipping: finite.skipping,
            Batches: data.shared_batches,
            Workers: data.workers_repeat,
            Order: data.not_reshuffled,
        }
        return rules[kind](samples, self._host_of)

    def _tell(self, finding: Finding | None) -> None:
        if finding and finding.code not in self._told:
            self._told.add(finding.code)
            self._found.append(finding)

    def _host_of(self, rank: int) -> str:
        return self._plan.members[bisect.bisect_right(self._first_ranks, rank) - 1].host
