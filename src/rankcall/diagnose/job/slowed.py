"""A job that has become slower: by how much, and which line takes the extra time."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rankcall.diagnose.hang import call_names
from rankcall.diagnose.job.same_work import Route
from rankcall.diagnose.locations import locations
from rankcall.model import backends, words
from rankcall.model.calls import Frame
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.ranks import JobSnapshot

Place = tuple[str, Frame | None]  # A TimeSpent's kind and frame.
Where = tuple[int, str, Frame | None]  # With its rank.

# Shares of the time that a step has gained.
OWN_SHARE = 0.6  # A rank that spends this much more at one line is slow there.
POOLED_SHARE = 0.3  # The same for the mean of all ranks, which is less noisy.
# Shares of the time in garbage collection.
MAJORITY = 0.5  # A line that sets off more is named.
NEARLY_ALL = 0.8  # Ranks that have less are not singled out.
# What the time goes to, and the fix.
_KINDS = {
    "data": (
        "loading data",
        "Look at the storage that the data comes from, and at the work for each sample. More num_workers may hide it.",
    ),
    "saving": ("saving", "Save less often, to a faster disk, or in the background."),
    "waiting": ("waiting for other ranks", "No rank is slow in its own code: run `rankcall test` to try the network."),
    "input": ("waiting for a queue, a thread or a socket", "Look at what feeds that line: it has become slower."),
    "gc": (
        "collecting garbage",
        "Call gc.freeze() once the model and the data are loaded, and look for a list that grows with each step. Or "
        "call gc.disable() at the start, and gc.collect() on all ranks at the same step, once in some hundreds.",
    ),
    "compute": (
        "computing",
        "See what has changed for that line: larger inputs, something that grows with each step, or another process "
        "on that host.",
    ),
}


@dataclass
class Period:
    """A stretch of the job, and where the probes' samples found the ranks in it."""

    seconds: float = 0
    count: float = 0  # Of steps or, in a job without an optimizer, of collectives.
    samples: Counter[Where] = field(default_factory=Counter)
    routes: Counter[Route] = field(default_factory=Counter)

    @classmethod
    def of(cls, parts: Iterable["Period"]) -> "Period":
        whole = cls()
        for part in parts:
            whole.add(part)
        return whole

    @property
    def each(self) -> float:
        """Seconds for one step or collective."""
        return self.seconds / self.count

    def add(self, other: "Period") -> None:
        self.seconds += other.seconds
        self.count += other.count
        self.samples.update(other.samples)
        self.routes.update(other.routes)

    def take_samples(self, other: "Period") -> None:
        self.add(Period(samples=other.samples, routes=other.routes))
        other.samples, other.routes = Counter(), Counter()

    def halved(self) -> "Period":
        samples = +Counter({key: n // 2 for key, n in self.samples.items()})
        routes = +Counter({key: n // 2 for key, n in self.routes.items()})
        return Period(self.seconds / 2, self.count / 2, samples, routes)

    def costs(self, collector: Place) -> dict[Place, dict[int, float]]:
        """Seconds of each step, by rank. Any line may set a collection off, so all of them count as `collector`."""
        totals: Counter[int] = Counter()
        for (rank, _, _), count in self.samples.items():
            totals[rank] += count
        costs: dict[Place, dict[int, float]] = {}
        for (rank, kind, frame), count in self.samples.items():
            by_rank = costs.setdefault(collector if kind == "gc" else (kind, frame), {})
            by_rank[rank] = by_rank.get(rank, 0) + count / totals[rank] * self.each
        return costs

    def collector(self) -> Place:
        """Garbage collection, with the line that sets most of it off if there is one."""
        counts: Counter[Frame | None] = Counter()
        for (_, kind, frame), count in self.samples.items():
            counts[frame] += count if kind == "gc" else 0
        return "gc", next((frame for frame, count in counts.items() if count > MAJORITY * counts.total()), None)


class Slowdown(NamedTuple):
    usual: Period
    slow: Period
    before: float  # The typical seconds for a step or a collective,
    after: float  # and the same now.
    step: int | None  # The last before the slowdown. None if the pace is that of collectives.


def job_slowed(slowdown: Slowdown, snapshot: JobSnapshot) -> Finding | None:
    """None for a job without an optimizer that only waits longer for input: that is a server with less to do."""
    usual, slow, before, after, step = slowdown
    collector = slow.collector()
    earlier, later = usual.costs(collector), slow.costs(collector)
    gained = max(slow.each - usual.each, (after - before) / 2)
    sampled = {rank for rank, _, _ in slow.samples}
    extras = {place: _less(later.get(place, {}), earlier.get(place, {})) for place in [*later, *earlier]}
    pooled = {place: sum(by_rank.values()) / len(sampled) for place, by_rank in extras.items()}
    place, ranks = _slow_place(extras, pooled, gained)
    # When the ranks collect at different steps, each loses little, and all wait for every collection.
    collecting = sum(extras.get(collector, {}).values())
    explains = collecting >= max(OWN_SHARE * gained, sum(earlier.get(collector, {}).values()))
    unrivalled = place is None or place[0] in ("gc", "waiting")
    if explains and unrivalled and sum(extras[collector][rank] for rank in ranks) < NEARLY_ALL * collecting:
        place, ranks = collector, []
    if step is None and place and place[0] == "input":
        return None
    others_wait = sum(extra for (kind, _), extra in pooled.items() if kind == "waiting") >= gained / 4
    views = [view for view in snapshot.ranks if view.rank in (ranks or sampled)]
    blamed = views if ranks and others_wait and len(ranks) < len(sampled) else []
    summary, evidence = _about_pace(slowdown)
    fix = "No one line takes the extra time. Look for another process on these hosts, and for GPUs that are throttled."
    if place:
        doing, fix = _KINDS[place[0]]
        extra = statistics.mean(extras[place][rank] for rank in ranks) if ranks else pooled[place]
        who = f", on {words.ranks(ranks)}, while the others wait" if blamed else ""
        if place == collector and others_wait and not ranks:
            extra, who = min(collecting, gained), ". The ranks collect at different times, and wait for one another"
        what = "Python's garbage collector" if place == collector else f"That line is {doing}, and"
        unit = "for each collective" if step is None else "of each step"
        evidence.append(f"{what} takes about {words.latency(extra)} more {unit}{who}.")
    return Finding(
        code=Code.JOB_SLOWED,
        severity=Severity.WARNING,
        certainty=Certainty.LIKELY,
        summary=summary,
        nodes=call_names.hosts(blamed),
        ranks=[view.rank for view in blamed],
        locations=locations((view, [place[1]]) for view in views) if place and place[1] else [],
        evidence=[*evidence, _shares(slow), *_about_gpus(snapshot)],
        fix=fix,
    )


def _less(later: Mapping[int, float], earlier: Mapping[int, float]) -> dict[int, float]:
    return {rank: later.get(rank, 0) - earlier.get(rank, 0) for rank in {*later, *earlier}}


def _about_pace(slowdown: Slowdown) -> tuple[str, list[str]]:
    """The summary, and the first of the evidence."""
    times, lasted = f"{slowdown.after / slowdown.before:.1f} times", words.duration(slowdown.slow.seconds)
    before, after = words.latency(slowdown.before), words.latency(slowdown.after)
    if slowdown.step is None:
        return f"for the last {lasted}, the job has taken {times} as long between collectives", [
            f"It takes no optimizer steps, so its pace is that of its collectives: one every {before}, and now {after}."
        ]
    return f"since about step {slowdown.step:,}, each step takes {times} as long", [
        f"A step took {before}. For the last {lasted} it has taken {after}."
    ]


def _slow_place(
    extras: dict[Place, dict[int, float]], pooled: dict[Place, float], gained: float
) -> tuple[Place | None, list[int]]:
    """The line that took the extra time, and the ranks on which it did if it stands out on single ranks."""
    slow = {
        place: {rank: extra for rank, extra in by_rank.items() if extra >= OWN_SHARE * gained}
        for place, by_rank in extras.items()
        if place[0] != "waiting"  # A rank that waits is the victim of one that does not.
    }
    if any(slow.values()):
        place = max(slow, key=lambda place: sum(slow[place].values()))
        return place, sorted(slow[place])
    likely = [place for place, extra in pooled.items() if extra >= POOLED_SHARE * gained]
    return max(likely, key=lambda place: (place[0] != "waiting", pooled[place]), default=None), []


def _shares(period: Period) -> str:
    counts: Counter[str] = Counter()
    for (_, kind, _), count in period.samples.items():
        counts[kind] += count
    common = [(kind, count / counts.total()) for kind, count in counts.most_common()]
    shares = [f"{share:.0%} {_KINDS[kind][0]}" for kind, share in common if share >= 0.01]
    return f"The ranks now spend {words.listing(shares)}."


def _about_gpus(snapshot: JobSnapshot) -> list[str]:
    gpus = [(node.host, gpu) for node in snapshot.nodes for gpu in node.gpus if gpu.visible]
    throttled = [
        f"GPU {gpu.index} of {host} is held back by: {words.listing(gpu.throttled)}."
        for host, gpu in gpus
        if gpu.throttled
    ]
    names = {name for view in snapshot.ranks for name in view.backends}
    in_use = any(gpu.utilization for _, gpu in gpus) or any(backends.of(name).on_gpus for name in names)
    caveat = "On a GPU, a line that reads a result may only be waiting for kernels that earlier lines have queued."
    return [*[caveat] * in_use, *throttled[:4]]
