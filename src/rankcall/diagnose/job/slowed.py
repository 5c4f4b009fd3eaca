"""A job whose steps have become slower: by how much, and which line takes the extra time."""

import statistics
from collections import Counter
from dataclasses import dataclass, field

from rankcall.diagnose.hang import call_names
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
    """A stretch of training, and where the probes' samples found the ranks in it."""

    seconds: float = 0
    steps: float = 0
    samples: Counter[Where] = field(default_factory=Counter)

    def add(self, other: "Period") -> None:
        self.seconds += other.seconds
        self.steps += other.steps
        self.samples.update(other.samples)

    def halved(self) -> "Period":
        return Period(self.seconds / 2, self.steps / 2, +Counter({key: n // 2 for key, n in self.samples.items()}))

    def costs(self) -> dict[Where, float]:
        """Seconds of each step."""
        totals: Counter[int] = Counter()
        for (rank, _, _), count in self.samples.items():
            totals[rank] += count
        return {key: count / totals[key[0]] * self.seconds / self.steps for key, count in self.samples.items() if count}


def is_same_loop(usual: Period, samples: Counter[Where]) -> bool:
    """Whether the ranks still run lines that mattered before. If not, the script has gone on to train another thing."""
    counts: Counter[Frame | None] = Counter()
    for (_, _, frame), count in usual.samples.items():
        counts[frame] += count
    least = max(counts.values(), default=0) / 4
    return any(counts[frame] > least for _, _, frame in samples)


def job_slowed(usual: Period, slow: Period, before: float, after: float, step: int, snapshot: JobSnapshot) -> Finding:
    """`before` and `after` are the typical step times, and `step` is the last one before the slowdown."""
    earlier, later = usual.costs(), slow.costs()
    gained = max(slow.seconds / slow.steps - usual.seconds / usual.steps, (after - before) / 2)
    sampled = {rank for rank, _, _ in later}
    extras: dict[Place, dict[int, float]] = {}
    for key in [*later, *(key for key in earlier if key not in later)]:
        extras.setdefault(key[1:], {})[key[0]] = later.get(key, 0) - earlier.get(key, 0)
    pooled = {place: sum(by_rank.values()) / len(sampled) for place, by_rank in extras.items()}
    place, ranks = _slow_place(extras, pooled, gained)
    others_wait = sum(extra for (kind, _), extra in pooled.items() if kind == "waiting") >= gained / 4
    views = [view for view in snapshot.ranks if view.rank in (ranks or sampled)]
    blamed = views if ranks and others_wait and len(ranks) < len(sampled) else []
    evidence = [
        f"A step took {words.latency(before)}. For the last {words.duration(slow.seconds)} it has taken "
        f"{words.latency(after)}."
    ]
    fix = "No one line takes the extra time. Look for another process on these hosts, and for GPUs that are throttled."
    if place:
        doing, fix = _KINDS[place[0]]
        extra = statistics.mean(extras[place][rank] for rank in ranks) if ranks else pooled[place]
        who = f", on {words.ranks(ranks)}, while the others wait" if blamed else ""
        evidence.append(f"That line is {doing}, and takes about {words.latency(extra)} more of each step{who}.")
    return Finding(
        code=Code.JOB_SLOWED,
        severity=Severity.WARNING,
        certainty=Certainty.LIKELY,
        summary=f"since about step {step:,}, each step takes {after / before:.1f} times as long",
        nodes=call_names.hosts(blamed),
        ranks=[view.rank for view in blamed],
        locations=locations((view, [place[1]]) for view in views) if place and place[1] else [],
        evidence=[*evidence, _shares(slow), *_about_gpus(snapshot)],
        fix=fix,
    )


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
