"""The training checks on a GPU: they find what they find on a CPU, make no CPU wait, and leave graphs alone."""

import json

import pytest

from gpu.conftest import launch as launch
from gpu.nodes import on_cpu
from support.training.rig import FOLDER

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(on_cpu(), reason="has no counterpart on a CPU")

CODES = {"weights-diverged", "not-finite", "data-duplicated", "data-not-reshuffled"}


def run(launch, name, ranks, launcher="torchrun"):
    return launch(launcher, [FOLDER / "on_gpus.py", name], ranks).wait()


def result(job):
    return json.loads((job.folder / "rank0.json").read_text())


def findings(job):
    """Those of the training checks. An exception in one would show as a note."""
    every = job.nodes[0].report["findings"]
    assert not [each for each in every if "stopped checking" in each["summary"]], every
    return [each for each in every if each["code"] in CODES]


def test_no_check_waits_for_the_gpu_and_a_nan_is_still_traced_to_its_rank(launch):
    [finding] = findings(run(launch, "never_waits", 2))
    assert (finding["code"], finding["ranks"]) == ("not-finite", [1])
    assert "step 100" in finding["summary"]


@needs_cuda
def test_the_cpu_runs_ahead_of_the_gpu_through_sampled_steps(launch):
    job = run(launch, "runs_ahead", 1)
    assert (result(job), findings(job)) == (True, [])


@pytest.mark.parametrize(
    ("name", "ranks"), [pytest.param("captured", 1, marks=needs_cuda), ("compiled", 1), ("healthy", 2)]
)
def test_a_watched_job_ends_as_it_does_under_torchrun(launch, name, ranks):
    watched = run(launch, name, ranks)
    assert findings(watched) == []
    assert result(watched) == result(run(launch, name, ranks, "unwatched"))


@pytest.mark.parametrize(("name", "code"), [("never_synced", "weights-diverged"), ("same_batches", "data-duplicated")])
def test_a_fault_is_found_with_nccls_recorder(launch, name, code):
    assert [each["code"] for each in findings(run(launch, name, 2))] == [code]
