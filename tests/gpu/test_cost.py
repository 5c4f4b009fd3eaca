"""What watching costs a job on a GPU. gpu_summary.py runs this file by itself, after the others."""

import json
import statistics

import pytest

from gpu.nodes import JOBS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("ranks", [1, 2])
def test_watching_changes_no_loss(ranks, launch, tmp_path, record_property):
    # Keeping raw dumps is for recordings, and is not what users pay for.
    jobs = [
        launch(launcher, [JOBS / "timed.py", tmp_path, place], ranks, {"RANKCALL_KEEP_DUMPS": "0"})
        for place, launcher in enumerate(["unwatched", "torchrun"])
    ]
    plain, watched = (json.loads((job.wait().folder / "rank0.json").read_text()) for job in jobs)
    assert [loss for _, loss in watched] == [loss for _, loss in plain]
    step = statistics.median(seconds for seconds, _ in plain)
    ratios = [ours / theirs - 1 for (ours, _), (theirs, _) in zip(watched, plain, strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    figure = f"a step of {step * 1000:.2f} ms takes {middle:+.1%} when watched; quartiles {low:+.1%} and {high:+.1%}"
    record_property("result", figure)
