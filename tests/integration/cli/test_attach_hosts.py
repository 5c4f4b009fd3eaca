"""`rankcall attach` on the lab's hangs, under plain torchrun on two hosts."""

import json
import shutil

import pytest

from integration.remote.conftest import site as site
from support.lab import judge, trial
from support.lab.scenarios import SCENARIOS
from support.launching import until
from support.servers import needs

pytestmark = [pytest.mark.netns, needs("sshd", "py-spy")]
HANGS = [
    "gather-on-main-only",
    *(pytest.param(name, marks=pytest.mark.slow) for name in ("uneven-batches", "rank-stuck", "rank-frozen")),
]


def attached(site, flags):
    site.run(["sh", "-c", f"rankcall attach --json {flags} > answer.json"])
    return json.loads((site.work / "answer.json").read_text())


@pytest.mark.parametrize("name", HANGS)
def test_hang_on_two_hosts_gets_its_cause_its_rank_and_its_lines(site, tmp_path, name):
    scenario, lab = next(row for row in SCENARIOS if row.name == name), site(2)
    job = trial.prepare(scenario, tmp_path, lab.cluster)
    trial.launch(job, "torchrun")
    until(lambda: len(list(tmp_path.glob("training-*"))) == scenario.nodes * scenario.per_node)
    scenario.strike(job) if scenario.strike else until((tmp_path / "fault").exists)
    # The test hosts share one list of processes, in which other tests' jobs are too; the pid picks this job.
    flags = f"--hosts node0,node1 {job.launchers[0].pid}"
    cause = until(lambda: (report := attached(lab, flags))["outcome"] == "failed" and report["findings"][0])
    assert cause["code"] in scenario.error.split()
    assert (cause["ranks"], cause["certainty"]) == (list(scenario.culprits), "likely")
    places = {(place["file"].rpartition("/")[2], place["line"]) for place in cause["locations"]}
    assert judge.blamed_lines(scenario) <= places
    assert [launcher.poll() for launcher in job.launchers.values()] == [None, None]


@pytest.mark.slow
@needs("slurmctld", "slurmd", "munged", "srun")
def test_slurm_job_is_gathered_by_its_id(site):
    lab = site(2, sshd=[])
    lab.start_slurm()
    (lab.work / "waits.py").write_text("import queue\nopen('up', 'w')\nqueue.Queue().get()\n")
    job = lab.run(["sbatch", "--parsable", "-N2", "--wrap", f"srun {shutil.which('python')} waits.py"]).strip()
    until((lab.work / "up").exists)
    cause = until(
        lambda: (report := attached(lab, f"--slurm_job {job}"))["outcome"] == "failed" and report["findings"][0]
    )
    assert (cause["code"], [(place["line"], place["ranks"]) for place in cause["locations"]]) == (
        "job-stalled",
        [(3, [0, 1])],
    )
    assert "JobState=RUNNING" in lab.run(f"scontrol show job {job}")
    lab.run(f"scancel {job}")
