"""Slowdowns of a simulated job, which is sampled as the probes sample a real one."""

import random

import pytest

from rankcall.coordinator.job_progress import JobProgress
from rankcall.coordinator.job_slowdown import SlowdownWatch
from rankcall.model.calls import Frame, GroupView, History
from rankcall.model.nodes import GpuStatus, NodeView
from rankcall.model.ranks import JobSnapshot, Progress, RankView
from rankcall.model.status import TimeSpent

WORLD = 4
LOAD, FORWARD, WAIT, LOG, SAVE, EVALUATE = (
    (kind, Frame("train.py", line))
    for line, kind in enumerate(["data", "compute", "waiting", "compute", "saving", "compute"], 1)
)
REQUESTS, COLLECT = ("input", Frame("train.py", 7)), ("gc", Frame("train.py", 8))
USUAL = {LOAD: 0.2, FORWARD: 0.7, WAIT: 0.1}


def train(extra, seconds, seed=0, step_time=0.1, nodes=(), usual=lambda now: USUAL, calls=None, groups=()):
    """`extra(now, step, rank)` gives what that step costs beyond the usual, by place, in usual steps.

    With `calls`, the job has no optimizer, and `calls(now)` is the number of collectives in a step.
    """
    rng, progress, watch = random.Random(seed), JobProgress(), SlowdownWatch(WORLD)
    views = [RankView(rank=n, host=f"n{n}", groups=groups) for n in range(WORLD)]
    snapshot = JobSnapshot(world=WORLD, ranks=views, nodes=nodes)
    now, step, made, sampled, said = 0, 0, 0, 0, []
    while now < seconds:
        costs = [dict(usual(now)) for _ in range(WORLD)]
        for rank, cost in enumerate(costs):
            for place, more in extra(now, step, rank).items():
                cost[place] = cost.get(place, 0) + more
        longest = max(sum(cost.values()) for cost in costs)
        for cost in costs:
            if (idle := longest - sum(cost.values())) > 0:
                cost[WAIT] = cost.get(WAIT, 0) + idle
        now += longest * step_time * rng.uniform(0.85, 1.15)
        while sampled < now:
            places = [rng.choices(list(cost), list(cost.values()))[0] for cost in costs]
            watch.heard([TimeSpent(rank, *place[:2], 1, *place[2:]) for rank, place in enumerate(places)])
            counts = Progress(0, steps=0 if calls else step, calls=made, clock=round(sampled * 1000))
            if lap := progress.heard([counts], sampled + rng.uniform(0, 2)):
                watch.completed(lap)
            said += [(sampled, finding) for finding in watch.judge(snapshot)]
            sampled += rng.uniform(0.1, 0.3)
        step, made = step + 1, made + (calls(now) if calls else 0)
    return said


KINDS = {
    "slow storage": (LOAD, lambda step, rank: 1),
    "longer inputs": (FORWARD, lambda step, rank: 1),
    "one slow rank": (FORWARD, lambda step, rank: rank == 2),
    "a new line": (LOG, lambda step, rank: 1),
    "a save at every step, on rank 0": (SAVE, lambda step, rank: rank == 0),
    "a slow network": (WAIT, lambda step, rank: 1),
    "collections on all ranks at once": (COLLECT, lambda step, rank: 1),
}


@pytest.mark.fires("job-slowed")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("calls", [None, lambda now: 7], ids=["steps", "collectives"])
def test_slowdown_gets_its_line_and_its_ranks_within_a_minute(kind, calls):
    place, share = KINDS[kind]
    for seed in range(6):
        rng = random.Random(seed)
        size, step_time = rng.uniform(0.6 if calls else 0.4, 3), rng.choice([0.05, 0.2, 1])

        def extra(now, step, rank, size=size):
            return {place: size * share(step, rank) * (now > 60)}

        ((at, finding),) = train(extra, 150, seed, step_time, calls=calls)
        culprits = [rank for rank in range(WORLD) if share(0, rank)]
        assert at < 120 and [location.line for location in finding.locations] == [place[1].line]
        assert finding.ranks == (culprits if len(culprits) < WORLD else [])


HEALTHY = {
    "an evaluation of 40 s": lambda now, step, rank: {EVALUATE: 400 * (step % 500 == 499)},
    "a short evaluation, often": lambda now, step, rank: {EVALUATE: 30 * (step % 50 == 49)},
    "a save on rank 0": lambda now, step, rank: {SAVE: 100 * (step % 300 == 299 and rank == 0)},
    "a warm-up": lambda now, step, rank: {FORWARD: 20 * (step < 30)},
    "compilations": lambda now, step, rank: {FORWARD: 300 * (step in (1, 700, 701, 702))},
    "a slow quarter of a minute": lambda now, step, rank: {LOAD: 2 * (100 < now < 115)},
}


@pytest.mark.spares("job-slowed")
@pytest.mark.parametrize("name", HEALTHY)
@pytest.mark.parametrize("calls", [None, lambda now: 7], ids=["steps", "collectives"])
def test_pauses_that_a_healthy_job_has_are_no_slowdown(name, calls):
    assert train(HEALTHY[name], 400, calls=calls) == []


def called_from_elsewhere(costs):
    return {(*place, 1): 3 * cost for place, cost in costs.items()}


# What a step costs, and how many collectives it has.
PHASES = {
    "an evaluation that leaves out the backward pass": (
        lambda now: {FORWARD: 0.3, LOG: 0.6 * (now < 60), WAIT: 0.1},
        lambda now: 40 if now < 60 else 1,
    ),
    "the same lines, called from another loop": (
        lambda now: USUAL if now < 60 else called_from_elsewhere(USUAL),
        lambda now: 7,
    ),
    "generation over a context that grows": (lambda now: {FORWARD: 1 + now / 30, WAIT: 0.1}, lambda now: 7),
    "generation of answers of any length": (
        lambda now: {FORWARD: random.Random(now).lognormvariate(3, 1), WAIT: 0.1},
        lambda now: 1,
    ),
    "a slow phase that comes again": (lambda now: {FORWARD: 3 if now % 120 < 50 else 1, WAIT: 0.1}, lambda now: 7),
    "a server that gets fewer requests": (lambda now: {**USUAL, REQUESTS: 0.2 if now < 60 else 3}, lambda now: 7),
}


@pytest.mark.spares("job-slowed")
@pytest.mark.parametrize("name", PHASES)
def test_phases_of_a_job_without_an_optimizer_are_no_slowdown(name):
    usual, calls = PHASES[name]
    for seed in range(3):
        assert train(lambda *_: {}, 400, seed, usual=usual, calls=calls) == []


@pytest.mark.parametrize(("latest", "findings"), [("ab", 1), ("aa", 0), ("cd", 0)])
def test_rarer_collectives_are_no_slowdown_if_they_are_other_ones(latest, findings):
    history = History(first=1, order="ab" * 840 + latest * 160, forms=[], stacks=[])
    groups = [GroupView(name="0", backend="gloo", issued=2000, history=history)]
    said = train(lambda now, step, rank: {FORWARD: now > 60}, 120, calls=lambda now: 2, groups=groups)
    assert len(said) == findings


@pytest.mark.fires("job-slowed")
def test_collections_that_the_ranks_take_in_turn_are_not_put_down_to_the_network():
    def extra(now, step, rank):
        return {("gc", Frame("train.py", 10 + step % 7)): now > 60 and step % WORLD == rank}

    for seed in range(6):
        ((_, finding),) = train(extra, 120, seed)
        assert "gc.freeze()" in finding.fix and "at different times" in finding.evidence[1]
        assert not finding.ranks and not finding.locations


def test_collections_that_the_job_always_had_are_not_blamed_for_a_slow_network():
    ((_, finding),) = train(lambda now, step, rank: {COLLECT: 0.5, WAIT: now > 60}, 120)
    assert "rankcall test" in finding.fix


@pytest.mark.spares("job-slowed")
def test_second_training_loop_is_not_compared_with_the_first():
    assert train(lambda *_: {}, 200, usual=lambda now: {FORWARD: 1} if now < 60 else {EVALUATE: 5}) == []


def test_on_gpus_the_line_is_said_to_be_doubtful_and_throttling_is_named():
    nodes = [NodeView(host="n1", gpus=[GpuStatus(index=3, utilization=99, throttled=["temperature"])])]
    ((_, finding),) = train(lambda now, step, rank: {LOG: now > 60}, 120, nodes=nodes)
    assert "GPU 3 of n1 is held back by: temperature." in finding.evidence
    assert any("may only be waiting" in line for line in finding.evidence)
