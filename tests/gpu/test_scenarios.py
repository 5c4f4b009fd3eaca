"""The watchdog on real NCCL ranks: healthy jobs train and are not accused, and each fault is named."""

import dataclasses

import pytest

from gpu import judge
from gpu.scenarios import SCENARIOS

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
LONGEST_FIRST = sorted(BY_NAME, key=lambda name: -BY_NAME[name].cap)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LONGEST_FIRST)
def test_scenario(name, launch, record_property):
    scenario = BY_NAME[name]
    job = launch("torchrun", judge.arguments(scenario), scenario.ranks, scenario.env)
    seconds = judge.follow(scenario, job)
    told = dict.fromkeys(f"{each['severity']}[{each['code']}]" for each in job.nodes[0].report["findings"])
    record_property("result", " ".join([judge.outcome(job), *told]))
    if seconds is not None:
        record_property("named", f"named after {seconds:.1f} s")
    if shortfalls := judge.shortfalls(scenario, job):
        pytest.fail(f"{job.output}\n{'; '.join(shortfalls)}", pytrace=False)


def test_the_suite_tells_a_right_verdict_from_a_wrong_one_on_cpu_ranks(launch):
    """GPUs are seldom at hand, so this keeps the suite itself working."""
    scenario = dataclasses.replace(BY_NAME["raises"], cap=120)
    job = launch("torchrun", judge.arguments(scenario), scenario.ranks, {"LAB_DEVICE": "cpu"})
    assert judge.follow(scenario, job) is not None, job.output
    assert judge.shortfalls(scenario, job) == [], job.output
    assert judge.shortfalls(dataclasses.replace(scenario, culprits=(0,)), job) == ["blames ranks [2]"]
    assert judge.shortfalls(dataclasses.replace(scenario, job="faulty.py raises_then_destroys"), job) == [
        "misses line 40"
    ]
    assert judge.shortfalls(BY_NAME["ddp"], job) == ["stopped"]
