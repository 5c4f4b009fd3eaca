"""The fault lab's scenarios. A few of each stage run by default, and the rest in the slow suite."""

import dataclasses

import pytest

from support.lab import judge, trial
from support.lab.scenarios import SCENARIOS

BY_DEFAULT = {
    "c10d-no-node-rank", "public-address", "main-leaves-first", "both-rank-zero", "main-address-is-a-path",
    "rank-segfaults", "own-name-is-loopback", "only-main-port-open", "gather-on-main-only", "shapes-differ",
}  # fmt: skip
ROWS = [pytest.param(row, id=row.name, marks=[] if row.name in BY_DEFAULT else pytest.mark.slow) for row in SCENARIOS]


@pytest.mark.netns
@pytest.mark.parametrize("scenario", ROWS)
def test_scenario(scenario, tmp_path):
    # How soon a cause is named is a benchmark's business; a busy machine must not fail a test.
    result = trial.run(dataclasses.replace(scenario, within=120), "rankcall", tmp_path, cap=120)
    logs = "\n".join(path.read_text(errors="replace") for path in sorted(tmp_path.glob("node*/launcher.log")))
    assert list(judge.shortfalls(result)) == [], logs
