"""Slowdowns of a simulated job, which is sampled as the probes sample a real one."""

import random

import pytest

from rankcall.coordinator.job_progress import JobProgress
from rankcall.coordinator.job_slowdown import SlowdownWatch
from rankcall.model.calls import Frame
from rankcall.model.nodes import GpuStatus, NodeView
from rankcall.model.ranks import JobSnapshot, Progress, RankView
from rankcall.model.status import TimeSpent

WORLD = 4
LOAD, FORWARD, WAIT, LOG, SAVE, EVALUATE = (
    (kind, Frame("train.py", line))
    for line, kind in enumerate(["data", "compute", "waiting", "compute", "saving", "compute"], 1)
)


def train(extra, seconds, seed=0, step_time=0.1, nodes=(), usual=lambda now: {LOAD: 0.2, FORWARD: 0.7, WAIT: 0.1}):
    """`extra(now, step, rank)` gives what that step costs beyond the usual, by place, in usual steps."""
    rng, progress, watch = random.Random(seed), JobProgress(), SlowdownWatch(WORLD)
    snapshot = JobSnapshot(world=WORLD, ranks=[RankView(rank=n, host=f"n{n}") for n in range(WORLD)], nodes=nodes)
    now, step, sampled, said = 0, 0, 0, []
    while now < seconds:
        costs = [dict(usual(now)) for _ in range(WORLD)]
        for rank, cost in enumerate(costs):
            for place, more in extra(now, step, rank).items():
                cost[place] = cost.get(place, 0) + more
        longest = max(sum(cost.values()) for cost in costs)
        for cost in costs:
            if (idle := longest - sum(cost.values())) > 0:
                cost[WAIT] += idle
        now += longest * step_time * rng.uniform(0.85, 1.15)
        while sampled < now:
            sampled += rng.uniform(0.1, 0.3)
            places = [rng.choices(list(cost), list(cost.values()))[0] for cost in costs]
            watch.heard([TimeSpent(rank, *place, 1) for rank, place in enumerate(places)])
            if lap := progress.heard([Progress(0, steps=step)], sampled + rng.uniform(0, 0.25)):
                watch.completed(lap)
            said += [(sampled, finding) for finding in watch.judge(snapshot)]
        step += 1
    return said


KINDS = {
    "slow storage": (LOAD, lambda step, rank: 1),
    "longer inputs": (FORWARD, lambda step, rank: 1),
    "one slow rank": (FORWARD, lambda step, rank: rank == 2),
    "a new line": (LOG, lambda step, rank: 1),
    "a save at every step, on rank 0": (SAVE, lambda step, rank: rank == 0),
    "a slow network": (WAIT, lambda step, rank: 1),
}


@pytest.mark.fires("job-slowed")
@pytest.mark.parametrize("kind", KINDS)
def test_slowdown_gets_its_line_and_its_ranks_within_a_minute(kind):
    place, share = KINDS[kind]
    for seed in range(6):
        rng = random.Random(seed)
        size, step_time = rng.uniform(0.4, 3), rng.choice([0.05, 0.2, 1])
        said = train(lambda now, step, rank: {place: size * share(step, rank) * (now > 60)}, 150, seed, step_time)  # noqa: B023
        ((at, finding),) = said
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
def test_pauses_that_a_healthy_job_has_are_no_slowdown(name):
    assert train(HEALTHY[name], 400) == []


@pytest.mark.spares("job-slowed")
def test_second_training_loop_is_not_compared_with_the_first():
    assert train(lambda *_: {}, 200, usual=lambda now: {FORWARD: 1} if now < 60 else {EVALUATE: 5}) == []


def test_on_gpus_the_line_is_said_to_be_doubtful_and_throttling_is_named():
    nodes = [NodeView(host="n1", gpus=[GpuStatus(index=3, utilization=99, throttled=["temperature"])])]
    ((_, finding),) = train(lambda now, step, rank: {LOG: now > 60}, 120, nodes=nodes)
    assert "GPU 3 of n1 is held back by: temperature." in finding.evidence
    assert any("may only be waiting" in line for line in finding.evidence)
