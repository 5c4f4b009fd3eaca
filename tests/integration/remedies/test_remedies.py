"""Each fault of faults.py draws its own remedy on real ranks, and the job trains once that remedy is applied."""

import shutil
from pathlib import Path

import pytest

from rankcall.diagnose.remedies import Remedy

from support.on_hosts import failed, run

JOB = Path(__file__).with_name("faults.py")
# Each remedy, with the code of its fault and what the evidence must name.
FAULTS = {
    Remedy.UNUSED_PARAMETERS: ("collective-mismatch", "`images.weight` and `images.bias`"),
    Remedy.SKIPPED_MODULE: ("collective-mismatch", "`images` on rank 0"),
    Remedy.GENERATION: ("collective-mismatch", "running on rank 1"),
    Remedy.EVALUATE_UNWRAPPED: ("collective-mismatch", "Rank 0 alone"),
    Remedy.ONE_DTYPE: ("collective-mismatch", ""),
    Remedy.EQUAL_STEPS: ("collective-mismatch", "not on rank 1"),
    Remedy.SAVE_ON_EVERY_RANK: ("collective-mismatch", ""),
    Remedy.WAIT_FOR_THE_WRITER: ("rank-crashed", "rank 0 had not finished"),
    Remedy.NO_FORK: ("rank-stuck", "loader worker"),
    Remedy.INSTALL: ("rank-crashed", ""),
}
QUICK = (Remedy.UNUSED_PARAMETERS, Remedy.SKIPPED_MODULE)  # These rest on what the probe reads from the model.


@pytest.mark.parametrize(
    "remedy", [pytest.param(one, id=one.name, marks=() if one in QUICK else pytest.mark.slow) for one in FAULTS]
)
def test_fault_draws_its_own_remedy(bench, remedy):
    code, named = FAULTS[remedy]
    limit = "--hang_timeout 20" if remedy is Remedy.NO_FORK else ""
    cause = bench.start(f"torchrun --standalone --nproc_per_node 2 {limit} {JOB} broken {remedy.name.lower()}").fails(
        code
    )
    assert cause["fix"] == remedy.value
    assert named in "\n".join(cause["evidence"])


@pytest.mark.slow
def test_job_trains_once_the_remedies_are_applied(bench):
    (helpers := bench.folder / "helpers").mkdir()
    (helpers / "project_helpers.py").touch()
    names = [remedy.name.lower() for remedy in FAULTS]
    command = f"torchrun --standalone --nproc_per_node 2 {JOB} fixed {' '.join(names)}"
    job = bench.start(command, env={"PYTHONPATH": str(helpers)}).succeeds()
    assert [job.stdout.count(f"{name} went through") for name in names] == [2] * len(names)


@pytest.mark.slow
@pytest.mark.netns
def test_file_that_one_node_lacks_is_written_on_each(hosts):
    network = hosts(2)
    for host in network.hosts:
        shutil.copy(JOB, host.home / "job.py")
    cause = failed(run(network, "launch", "--cpu job.py broken file_on_every_node"), "rank-crashed")
    assert (cause["fix"], cause["ranks"]) == (Remedy.FILE_ON_EVERY_NODE.value, [1])
    assert [node.status for node in run(network, "launch", "--cpu job.py fixed file_on_every_node")] == [0, 0]
