"""Each remedy is drawn by a real fault on real ranks, and the job trains once it is applied."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import textwrap
from pathlib import Path

import pytest

from rankcall.diagnose.remedies import Remedy

import support.remedies
from support.hangs import rig
from support.launching import TIMEOUT, Bench, free_port
from support.logs import explain
from support.on_hosts import failed, passed, run
from support.remedies import CASES, autograd, out_of_step
from support.remedies.case import Job

PRELUDE = Path(support.remedies.__file__).with_name("prelude.py").read_text()
JOIN = 'dist.init_process_group("gloo")\n'
# Without this, a Gloo rank now and then aborts as Python exits.
LEAVE = "\nif dist.is_initialized():\n    dist.barrier()\n    dist.destroy_process_group()\n"
NOT_A_CHANGE = {Remedy.ACTOR_DIED}  # It only says where Ray keeps the error that does call for one.
ON_TWO_HOSTS = {Remedy.FILE_ON_EVERY_NODE, Remedy.NODE_DIFFERS}
NEEDS_HARDWARE = {
    Remedy.ASYNCHRONOUS_CUDA: "a GPU kernel that fails",
    Remedy.INDEX_OUT_OF_RANGE: "an assert in a GPU kernel",
    Remedy.KERNEL_SIZE: "a GPU to start a kernel on",
    Remedy.BUILD_FOR_THIS_GPU: "a GPU that torch was not built for",
    Remedy.CUDA_AFTER_FORK: "a CUDA context",
    Remedy.CUDA_LIBRARY: "cuDNN or cuBLAS on a GPU",
    Remedy.SAME_DEVICE: "a GPU to move the tensors to",
    Remedy.NO_DEVICE_MAP: "two GPUs to spread a model over",
    Remedy.NO_FLASH_ATTENTION: "a GPU older than Ampere",
    Remedy.SMALLER_KERNEL: "a GPU for Triton",
    Remedy.SERVER_MEMORY: "a GPU for vLLM",
    Remedy.NCCL_REASON: "a GPU for NCCL",
    Remedy.CPU_COLLECTIVE: "a GPU for NCCL",
    Remedy.NO_NVLS: "an NVSwitch",
    Remedy.NO_LIBUV: "a Windows host, since only that build of torch lacks libuv",
}


@dataclasses.dataclass
class Result:
    output: str
    succeeded: bool
    code: str = ""
    fix: str = ""
    evidence: str = ""


def forked(case, job, policy):
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "LOCAL_WORLD_SIZE": str(job.world), **job.env}
    source = PRELUDE + JOIN * case.joined + job.script
    outcome = rig.run(job.folder, source, job.world, env=env, joined=False, imports=case.imports, **policy)
    if not (cause := outcome.cause):
        return Result(outcome.log, outcome.succeeded)
    return Result(f"{outcome.log}\n{cause}", False, cause.code.value, cause.fix, "\n".join(cause.evidence))


def under_rankcall(case, job, policy):
    write_script(case, job)
    flags = "".join(f" --{name} {value}" for name, value in policy.items())
    with contextlib.closing(Bench(job.folder)) as bench:
        launch = bench.start(f"torchrun --standalone --nproc_per_node {job.world}{flags} job.py", job.env)
        if launch.wait() == 0:
            return Result(launch.stdout, True)
    return Result(launch.stderr, False, launch.cause["code"], launch.cause["fix"], "\n".join(launch.cause["evidence"]))


def under_torchrun(case, job, _):
    write_script(case, job)
    log = job.folder / "log"
    env = {**os.environ, "OMP_NUM_THREADS": "1", "STORE": str(job.folder / f"store-{free_port()}"), **job.env}
    command = ["torchrun", "--standalone", f"--nproc_per_node={job.world}", "job.py"]
    with log.open("w") as output:
        ended = subprocess.run(command, cwd=job.folder, env=env, stdout=output, stderr=output, timeout=TIMEOUT)
    if ended.returncode == 0:
        return Result(log.read_text(), True)
    cause = explain(log).findings[0]
    return Result(f"{log.read_text()}\n{cause}", False, cause.code.value, cause.fix, "\n".join(cause.evidence))


def write_script(case, job):
    (job.folder / "job.py").write_text(rig.PRELUDE + PRELUDE + JOIN * case.joined + job.script)


def parameter(case):
    is_quick = case in (*out_of_step.CASES, *autograd.CASES) and case.start == "fork" and not case.imports
    name = f"{case.remedy.name} {case.name}".strip()
    return pytest.param(case, id=name, marks=[*case.marks, *[pytest.mark.slow] * (not is_quick)])


@pytest.mark.parametrize("case", [parameter(case) for case in CASES])
def test_fault_draws_its_remedy_and_the_job_trains_once_that_is_applied(tmp_path, case):
    start = {"fork": forked, "rankcall": under_rankcall, "torchrun": under_torchrun}[case.start]
    (folder := tmp_path / "job").mkdir()
    job = Job(folder, textwrap.dedent(case.script), {})
    for change in case.before:
        change(job)
    if case.resumed_on:
        assert (first := start(case, dataclasses.replace(job, script=job.script + LEAVE), {})).succeeded, first.output
        job.world = case.resumed_on

    broken = start(case, job, case.policy)
    if case.start == "torchrun":  # A log may leave several candidates, each with its remedy.
        assert case.remedy.value in broken.fix + broken.evidence, broken.output
    else:
        assert broken.code == case.code and broken.fix.startswith(case.remedy.value), broken.output
    assert case.says in broken.evidence, broken.output

    folder.rename(left := tmp_path / "as the failure left it")
    for words, change in case.fixes.items():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(left, folder, symlinks=True)
        change(mended := dataclasses.replace(job, script=job.script + LEAVE, env=dict(job.env)))
        result = start(case, mended, {})
        assert result.succeeded and result.output.count("trained\n") == mended.world, f"{words}:\n{result.output}"


@pytest.mark.slow
@pytest.mark.netns
def test_file_that_one_node_lacks_is_written_on_each(hosts):
    def launch(writer):
        script = (
            f'if {writer} == 0: torch.save(BATCHES, "data.pt")\ndist.barrier()\ntrain(batches=torch.load("data.pt"))'
        )
        for host in network.hosts:
            (host.home / "job.py").write_text(rig.PRELUDE + PRELUDE + JOIN + script + LEAVE)
        return run(network, "launch", "--cpu job.py")

    network = hosts(2)
    cause = failed(launch("RANK"), "rank-crashed")
    assert (cause["fix"], cause["ranks"]) == (Remedy.FILE_ON_EVERY_NODE.value, [1])
    passed(nodes := launch('int(os.environ["LOCAL_RANK"])'))
    assert all("trained\n" in node.output for node in nodes)


@pytest.mark.slow
@pytest.mark.netns
def test_variable_that_one_node_lacks_is_set_on_each(hosts):
    network, rate = hosts(2), {"RATE": "0.05"}
    for host in network.hosts:
        script = 'dist.barrier()\ntrain(rate=float(os.environ["RATE"]))'
        (host.home / "job.py").write_text(rig.PRELUDE + PRELUDE + JOIN + script + LEAVE)
    cause = failed(run(network, "launch", "--cpu job.py", ranks=2, each={0: rate}), "rank-crashed")
    assert (cause["fix"], cause["ranks"]) == (Remedy.NODE_DIFFERS.value, [2, 3])
    passed(nodes := run(network, "launch", "--cpu job.py", rate, ranks=2))
    assert all("trained\n" in node.output for node in nodes)


def test_every_remedy_is_applied_unless_it_needs_hardware():
    applied = {case.remedy for case in CASES if case.fixes} | ON_TWO_HOSTS
    assert {remedy.name for remedy in set(Remedy) - applied - NOT_A_CHANGE} == {
        remedy.name for remedy in NEEDS_HARDWARE
    }


def test_each_change_is_one_that_its_remedy_asks_for():
    assert [(case.remedy.name, words) for case in CASES for words in case.fixes if words not in case.remedy.value] == []
