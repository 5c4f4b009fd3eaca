"""`weights-diverged`: says why replicas that should be equal are not."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rankcall.diagnose.training.common import HostOf, warning
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.training import Lapse, Part, Print, Sample, Site

Round = Mapping[int, Print]  # Every replica's sample of one step, by rank.

DIGITS = 4  # Of one bucket's fingerprint.
MAX_NAMES = 4


@dataclass(frozen=True)
class Divergence:
    parts: Mapping[int, Part]
    equal: Round | None  # The last at which the replicas were equal. None if they never were.
    first: Round  # The first at which they were not.
    latest: Round
    sites: Sequence[Site]

    @property
    def part(self) -> Part:
        return self.parts[min(self.parts)]

    @property
    def began(self) -> int:
        """The earliest step that can have parted them."""
        return step_of(self.equal or self.first)

    @property
    def lapses(self) -> dict[int, Lapse]:
        """By rank, the first run of steps since then that DDP has not reduced."""
        found: dict[int, Lapse] = {}
        for sample in [*self.first.values(), *self.latest.values()]:
            lapse = sample.lapse
            if lapse and lapse.last >= self.began and found.get(sample.rank, lapse).first == lapse.first:
                found[sample.rank] = lapse
        return found

    @property
    def may_be_deliberate(self) -> bool:
        """Whether nothing reduces these parameters, so that the job may be averaging them in a way of its own."""
        if self.part.kind == "wrapped":
            lapses = [each.lapse for each in self.latest.values() if each.lapse]
            return any(lapse.why == "no_sync" and lapse.last == step_of(self.latest) for lapse in lapses)
        return self.part.kind not in ("mesh", "deepspeed")


class _Cause(NamedTuple):
    reason: str
    fix: str
    evidence: Sequence[str] = ()
    lines: Sequence[Sample] = ()
    ranks: Sequence[int] = ()  # Those at fault; by default those that differ from the majority.
    proven: bool = True


def step_of(samples: Round) -> int:
    return next(iter(samples.values())).step


def sides(samples: Round, key: Callable[[Print], Hashable]) -> list[list[int]]:
    """The ranks that agree on something, the largest side first."""
    by_value = defaultdict(list)
    for rank in sorted(samples):
        by_value[key(samples[rank])].append(rank)
    return sorted(by_value.values(), key=len, reverse=True)


def diverged(divergence: Divergence, host_of: HostOf) -> Finding:
    rules = (_not_in_the_wrapper, _not_reduced, _loaded, _rates_differ, _unequal_from_the_start, _gradients_differ)
    cause = next(filter(None, (rule(divergence) for rule in rules)), None) or _unexplained(divergence)
    return warning(
        Code.WEIGHTS_DIVERGED,
        f"The ranks' weights differ: {cause.reason}.",
        [_when(divergence), _which(divergence), _who(divergence.first), *cause.evidence],
        cause.fix,
        host_of,
        ranks=cause.ranks or _minority(divergence.first),
        lines=cause.lines,
        proven=cause.proven,
    )


def _minority(samples: Round) -> list[int]:
    largest, *others = sides(samples, lambda each: each.weights)
    return [rank for side in others for rank in side] if 2 * len(largest) > len(samples) else []


def _when(divergence: Divergence) -> str:
    first, latest = step_of(divergence.first), step_of(divergence.latest)
    still = f", and still differed before step {latest:,}" if latest > first else ""
    if divergence.equal is None:
        return f"They differed when first compared, before step {first:,}{still}."
    return f"They were equal before step {divergence.began:,}. They differed before step {first:,}{still}."


def _which(divergence: Divergence) -> str:
    buckets, prints = divergence.part.buckets, {each.weights for each in divergence.first.values()}
    odd = [
        each for at, each in enumerate(buckets) if len({text[at * DIGITS : (at + 1) * DIGITS] for text in prints}) > 1
    ]
    if len(odd) == len(buckets) > MAX_NAMES:
        return f"Parameters differ throughout, from {buckets[0].first} to {buckets[-1].last}."
    names = [each.first if each.size == 1 else f"some from {each.first} to {each.last}" for each in odd]
    return f"Parameters that differ: {words.listing(names, MAX_NAMES)}."


def _who(samples: Round) -> str:
    groups = sides(samples, lambda each: each.weights)
    if len(groups) == len(samples):
        return f"Each of {words.ranks(samples)} has weights of its own."
    return f"There are {len(groups):,} versions: {words.listing([f'on {words.ranks(side)}' for side in groups], 4)}."


def _not_in_the_wrapper(divergence: Divergence) -> _Cause | None:
    outside = (
        "some trained parameters are outside DistributedDataParallel, so their gradients are never averaged",
        "Put their module inside the wrapped model, or wrap it too (with Accelerate, pass it to `prepare`).",
    )
    texts = {
        "unwrapped": (
            "the model is not wrapped, so each rank trains a model of its own on its share of the data",
            "Wrap the model in DistributedDataParallel, or use the model that `accelerator.prepare` returns.",
        ),
        "unfrozen": (
            "some parameters were frozen when DistributedDataParallel wrapped the model, so it never averages them",
            "Wrap the model again after you unfreeze them, or unfreeze them before you wrap it.",
        ),
        "added": (
            "some parameters joined the model after DistributedDataParallel wrapped it, so it never averages them",
            "Add or replace layers and adapters first, and wrap the model last.",
        ),
        "outside": outside,
        "apart": outside,
    }
    kind = divergence.part.kind
    if kind not in texts:
        return None
    # Ranks may keep a model or a head to themselves on purpose.
    proven = kind in ("unfrozen", "added")
    advice = [] if proven else ["If each rank is meant to have its own, run with --ignore weights-diverged."]
    return _Cause(*texts[kind], advice, list(divergence.parts.values()), list(divergence.parts), proven)


def _not_reduced(divergence: Divergence) -> _Cause | None:
    lapses = divergence.lapses
    if not lapses:
        return None
    why, first, last = lapses[min(lapses)]
    steps = f"step {first:,}" if first == last else f"any of steps {first:,} to {last:,}"
    evidence = [f"DistributedDataParallel did not average the gradients of {steps}."]
    lines: list[Sample] = [site for site in divergence.sites if site.what == "forward"] or [*divergence.parts.values()]
    if why == "bypassed":
        reason = "the forward pass goes round DistributedDataParallel, so the gradients are not averaged"
        fix = "Call the wrapped model itself, as `model(...)`. Use `.module` or an unwrapped model only to save or to "
        return _Cause(reason, f"{fix}evaluate.", evidence, lines, list(lapses))
    fix = "Run the last forward and backward pass before each optimizer step outside `no_sync`."
    if why == "synced_early":
        reason = "the last micro-batch of a step runs under `no_sync`, and an earlier one is averaged instead"
        fix += " DDP decides in the forward pass, so set `require_backward_grad_sync` before that."
        return _Cause(reason, fix, evidence, lines, list(lapses))
    reason = "the optimizer steps on gradients that were computed under `no_sync`"
    evidence.append("If this is local SGD that has yet to average its weights, run with --ignore weights-diverged.")
    return _Cause(reason, fix, evidence, lines, list(lapses), proven=False)


def _loaded(divergence: Divergence) -> _Cause | None:
    # New weights show at the next sample. An optimizer's new state shows only once it has stepped.
    first = step_of(divergence.first)
    for what, steps, noun in (
        ("weights", [first], "weights"),
        ("optimizer", [divergence.began, first], "optimizer state"),
    ):
        loads = [site for site in divergence.sites if site.what == what and site.step in steps]
        ranks = sorted({site.rank for site in loads})
        if ranks and len(ranks) < len(divergence.parts):
            reason = f"only {words.ranks(ranks)} loaded {noun} after the model was wrapped"
            return _Cause(reason, f"Load the same {noun} on every rank.", (), loads, ranks)
        if ranks and what == "weights":
            reason = "the ranks loaded different weights after the model was wrapped"
            return _Cause(
                reason, "Have every rank load the same file, once it is completely written.", (), loads, (), False
            )
    return None


def _rates_differ(divergence: Divergence) -> _Cause | None:
    for samples in filter(None, (divergence.equal, divergence.first)):
        groups = sides(samples, lambda each: tuple(each.rates))
        if len(groups) > 1 and divergence.equal:
            rates = [f"{'/'.join(map(str, samples[side[0]].rates))} on {words.ranks(side)}" for side in groups]
            evidence = [f"At step {step_of(samples):,} the learning rate was {words.listing(rates, 4)}."]
            fix = "Step the scheduler on every rank. If it follows a metric, average that metric over the ranks first."
            lines = [site for site in divergence.sites if site.what == "scheduler"]
            return _Cause("their learning rates differ", fix, evidence, lines)
    return None


def _unequal_from_the_start(divergence: Divergence) -> _Cause | None:
    if divergence.equal:
        return None
    fix = "Initialise or change the weights before you wrap the model, or do it in the same way on every rank."
    if divergence.part.kind == "mesh":
        fix = "Use one seed on every rank while you build the model, or broadcast the weights before you shard it."
    return _Cause("they were not equal when training began", fix)


def _gradients_differ(divergence: Divergence) -> _Cause | None:
    for samples in filter(None, (divergence.equal, divergence.first, divergence.latest)):
        if len({each.gradients for each in samples.values()} - {""}) > 1:
            evidence = [f"At step {step_of(samples):,} the optimizers were given different gradients."]
            fix = (
                "Look for code that changes the gradients after the backward pass, or adds to them outside the wrapper."
            )
            calls = {each.calls for one in (divergence.equal or {}, divergence.latest) for each in one.values()}
            if divergence.part.kind == "wrapped" and len(calls) == 1:
                evidence.append("DistributedDataParallel ran each forward pass, and has issued no collective since.")
                fix = "Wrap the model again after you move it to another device or dtype: that detaches DDP's hooks."
            return _Cause("their gradients differ", fix, evidence, list(divergence.parts.values()), proven=False)
    return None


def _unexplained(divergence: Divergence) -> _Cause:
    seen = any(all(each.gradients for each in one.values()) for one in (divergence.first, divergence.latest))
    equal = "The gradients and learning rates" if seen else "The learning rates"
    return _Cause(
        "nothing that rankcall sees in the script explains it, so the hardware is suspect",
        "Run `rankcall test` on these nodes. If it passes, look for code that changes the weights on only some ranks, "
        "or by each rank's own data or random numbers.",
        [f"{equal} were equal at the steps that were compared."],
        proven=False,
    )
