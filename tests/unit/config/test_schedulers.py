"""A flag beats the scheduler, which beats the config file; and a command that works today keeps its shape."""

import os
import socket
from pathlib import Path

import pytest

from rankcall.config.schedulers import slurm
from rankcall.config.schedulers.slurm import expand
from rankcall.config.values import BadValue
from rankcall.model.request import Elastic, UnderSrun

from support.asking import TWO_GPUS, ask, ranks, refusal, said, shape

BATCH = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[08-10]", "SLURM_JOB_NUM_NODES": "3", "SLURM_NODEID": "0"}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n[09-10]", "SLURM_NODEID": "1"}
TASKS = STEP | {
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "4,3",
    "SLURM_PROCID": "6",
    "SLURM_LOCALID": "2",
}
LONE_STEP = STEP | {"SLURM_STEP_NODELIST": "n10", "SLURM_NODEID": "0"}
POD = {"KUBERNETES_SERVICE_HOST": "k", "MASTER_ADDR": "job-0", "MASTER_PORT": "23456", "RANK": "1", "WORLD_SIZE": "2"}
MPI = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1", "MASTER_ADDR": "a"}
SKY = {"SKYPILOT_NODE_RANK": "1", "SKYPILOT_NODE_IPS": "198.51.100.7\n198.51.100.8\n", "MASTER_PORT": "6"}
BARE = {"NODE_RANK": "1", "MASTER_ADDR": "a", "MASTER_PORT": "6"}
PBS = {"PBS_JOBID": "7.head", "PBS_NODEFILE": "nodes", "PBS_TASKNUM": "1", "MASTER_PORT": "6"}
PBSDSH = PBS | {"PBS_TASKNUM": "40000002", "PBS_NODENUM": "1"}
PALS = PBS | {"PALS_RANKID": "1", "PALS_LOCAL_RANKID": "0", "PALS_LOCAL_SIZE": "1"}
LSF = {"LSB_JOBID": "7", "LSB_MCPU_HOSTS": f"a 4 {socket.gethostname()}.cluster 4", "MASTER_PORT": "6"}
STALE = TWO_GPUS + "num_machines: 2\nmachine_rank: 0\nmain_process_ip: old\nmain_process_port: 5\n"
BY_HAND = STALE.replace("machine_rank: 0", "machine_rank: 1")


@pytest.fixture(autouse=True)
def node_file(workplace):
    Path("nodes").write_text("a\na\nb\nb\n")


@pytest.mark.parametrize(
    ("command", "config", "environ", "expected"),
    [
        ("launch --master_port 5", None, STEP, (2, 1, 4, "n09", 5)),
        ("launch", None, STEP | {"MASTER_PORT": "6"}, (2, 1, 4, "n09", 6)),
        ("launch --master_port 5", TWO_GPUS, STEP, (2, 1, 2, "n09", 5)),
        ("launch --master_port 5 --num_processes 6", TWO_GPUS, STEP, (2, 1, 3, "n09", 5)),
        ("launch --num_machines 1", None, STEP, (1, 0, 4, "127.0.0.1", 29500)),
        ("launch --standalone", None, STEP, (1, 0, 4, "127.0.0.1", 0)),
        ("launch", None, LONE_STEP, (1, 0, 4, "127.0.0.1", 29500)),
        ("launch --master_port 5", None, TASKS, (7, 6, 1, "n09", 5)),
        ("launch", None, STEP | {"TORCHELASTIC_RUN_ID": "outer"}, (1, 0, 4, "127.0.0.1", 29500)),
        ("accelerate", STALE, STEP, (2, 1, 1, "n09", 5)),
        ("accelerate --machine_rank 0", STALE, STEP, (2, 0, 1, "old", 5)),
        ("accelerate --main_process_ip mine", STALE, STEP, (2, 1, 1, "mine", 5)),
        ("accelerate", BY_HAND, LONE_STEP, (2, 1, 1, "old", 5)),
        ("accelerate", TWO_GPUS, STEP, (1, 0, 2, "127.0.0.1", 29500)),
        ("accelerate", None, BATCH, (1, 0, 4, "127.0.0.1", 29500)),
        ("torchrun --nnodes 2", None, STEP, (2, 1, 1, "n09", 29500)),
        ("torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint e", None, STEP, (2, None, 1, "e", 29400)),
        ("torchrun --nnodes 4 --node_rank 3 --master_addr other", None, STEP, (4, 3, 1, "other", 29500)),
        ("deepspeed", None, STEP, (1, 0, 4, "127.0.0.1", 29500)),
        ("launch", None, POD, (2, 1, 4, "job-0", 23456)),
        ("torchrun", None, POD, (1, 0, 1, "127.0.0.1", 0)),
        ("torchrun --nnodes 2", None, POD, (2, 1, 1, "job-0", 23456)),
        ("launch", None, {"JOB_COMPLETION_INDEX": "3"}, (1, 0, 4, "127.0.0.1", 29500)),
        ("launch --nnodes 4 --master_addr a", None, {"JOB_COMPLETION_INDEX": "3"}, (4, 3, 4, "a", 29500)),
        ("launch", None, SKY, (2, 1, 4, "198.51.100.7", 6)),
        ("launch --master_port 5", None, STEP | SKY, (2, 1, 4, "198.51.100.7", 5)),
        ("torchrun --nnodes 2", None, SKY, (2, 1, 1, "198.51.100.7", 6)),
        ("torchrun", None, SKY, (1, 0, 1, "127.0.0.1", 0)),
        ("launch", None, BARE | {"NNODES": "3", "WORLD_SIZE": "12"}, (3, 1, 4, "a", 6)),
        ("launch", None, BARE | {"WORLD_SIZE": "12", "LOCAL_WORLD_SIZE": "4"}, (3, 1, 4, "a", 6)),
        ("launch", None, BARE | {"WORLD_SIZE": "2"}, (2, 1, 4, "a", 6)),
        ("launch --cpu", None, BARE | {"WORLD_SIZE": "4"}, (4, 1, 1, "a", 6)),
        ("launch --num_machines 2", None, BARE | {"WORLD_SIZE": "8"}, (2, 1, 4, "a", 6)),
        ("launch", None, BARE | {"NNODES": "3", "LOCAL_RANK": "0"}, (1, 0, 4, "127.0.0.1", 29500)),
        ("torchrun --nnodes 2", None, BARE, (2, 1, 1, "a", 6)),
        ("torchrun", None, BARE | {"WORLD_SIZE": "8"}, (1, 0, 1, "127.0.0.1", 0)),
        ("accelerate", None, PBS, (1, 0, 4, "127.0.0.1", 29500)),
        ("launch --num_machines 1", None, PBS, (1, 0, 4, "127.0.0.1", 29500)),
        ("launch --num_machines 2", None, PBSDSH, (2, 1, 4, "a", 6)),
        ("launch --num_machines 2", None, PALS, (2, 1, 4, "a", 6)),
        ("launch", None, PALS | {"PMI_SIZE": "2"}, (2, 1, 4, "a", 6)),
        ("launch", None, PALS | {"PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "4"}, (8, 1, 1, "a", 6)),
        ("launch", None, PBS | MPI | {"MASTER_ADDR": ""}, (2, 1, 4, "a", 6)),
        ("torchrun --nnodes 2", None, LSF | {"LSF_PM_TASKID": "2"}, (2, 1, 1, "a", 6)),
        ("launch", None, MPI, (2, 1, 4, "a", 29500)),
        ("accelerate --cpu --num_processes 2", None, MPI, (2, 1, 1, "a", 29500)),
    ],
)
def test_the_shape_under_a_scheduler(command, config, environ, expected):
    request = ask(f"{command} s.py", config, gpus=4, **environ)
    assert (shape(request), request.start) == (expected, None)


def test_steps_of_one_job_get_their_own_ids_and_ports():
    first, second = (ask("launch s.py", gpus=2, **STEP | {"SLURM_STEP_ID": step}) for step in "01")
    assert (first.options.job_id, second.options.job_id) == ("7.0", "7.1")
    assert first.shape.main_port.value != second.shape.main_port.value


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"])
def test_a_task_finds_its_gpu_whether_or_not_it_is_bound_to_one(variable):
    for visible, local in (("0,1,2", ("2", "3")), ("2", ("0", "1")), ("4,5", ("0", "1"))):
        ((_, env),) = ranks(ask("launch s.py", gpus=3, **TASKS, **{variable: visible}))
        assert (env["RANK"], env["LOCAL_RANK"], env["LOCAL_WORLD_SIZE"]) == ("6", *local)


def test_a_batch_script_calls_srun_unless_the_node_is_placed_by_hand():
    assert "--nodes=3" in ask("launch s.py", **BATCH).start.options
    assert "--nodes=2" in ask("launch --num_machines 2 s.py", **BATCH).start.options
    assert ask("launch --num_machines 1 s.py", **BATCH).start is None
    assert ask("launch --nnodes 3 --node_rank 0 --master_addr n08 s.py", **BATCH).start is None


@pytest.mark.parametrize("environ", [PBS, LSF], ids=["PBS", "LSF"])
def test_a_batch_script_of_pbs_or_lsf_starts_each_host_once_over_ssh(environ):
    start = ask("launch s.py", MINE="1", TMPDIR="/here", CUDA_VISIBLE_DEVICES="3", **environ).start
    assert (len(start.hosts), start.hosts[0].name) == (2, "a")
    assert start.variables.keys() & {"MINE", "TMPDIR", "CUDA_VISIBLE_DEVICES"} == {"MINE"}


@pytest.mark.parametrize(
    ("environ", "words"),
    [
        (PBSDSH, "Pass --num_machines"),
        (PALS, "Pass --num_machines"),
        (LSF | {"LSF_PM_TASKID": "2"}, "Pass --num_machines"),
        (BARE | {"NODE_RANK": "0", "WORLD_SIZE": "4"}, "may count nodes or ranks"),
        ({"JOB_COMPLETION_INDEX": "3"}, "Pass --num_machines"),
        (BARE, "Pass --num_machines"),
        (BATCH | {"SLURM_HET_SIZE": "2", "SLURM_JOB_NUM_NODES": "1"}, "heterogeneous"),
    ],
)
def test_a_node_that_trains_alone_in_what_may_be_a_larger_job_says_so(environ, words):
    request = ask("launch s.py", gpus=4, **environ)
    assert request.shape.nodes.value == 1 and words in said(request.warnings)
    assert not ask("launch --num_machines 1 s.py", gpus=4, **environ).warnings


@pytest.mark.parametrize(
    ("environ", "option"),
    [
        ({"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu:a100=2", "SLURM_TASKS_PER_NODE": "2(x3)"}, ["--gpus-per-node=4"]),
        ({"SLURM_GPUS_PER_TASK": "a100:1", "SLURM_TASKS_PER_NODE": "4(x2),1"}, ["--gpus=9"]),
        ({"SLURM_TRES_PER_TASK": "cpu=8", "SLURM_TASKS_PER_NODE": "2(x3)"}, []),
    ],
)
def test_srun_asks_for_the_gpus_of_all_tasks(environ, option):
    assert [each for each in ask("launch s.py", **BATCH, **environ).start.options if "gpus" in each] == option


def test_only_the_shell_that_has_sruns_terminal_calls_srun_again(monkeypatch):
    environ = STEP | {"SLURM_PTY_PORT": "1"}
    monkeypatch.setattr(slurm.terminal, "foreground_group", lambda: None)
    assert ask("launch s.py", **environ).start is None
    monkeypatch.setattr(slurm.terminal, "foreground_group", os.getpgrp)
    assert isinstance(ask("launch s.py", **environ).start, UnderSrun)
    assert ask("launch s.py", SLURM_TASK_PID=str(os.getpid()), **environ).start is None


@pytest.mark.parametrize(
    ("command", "environ", "words"),
    [
        ("launch --num_processes 3", STEP, "does not divide among Slurm's 2"),
        ("launch --num_machines 4", BATCH, "Slurm gave this command 3 nodes"),
        ("launch --nproc_per_node 8", TASKS, "a rank each"),
        ("torchrun --nnodes 2", TASKS, "--ntasks-per-node=1"),
        ("torchrun --nnodes 3", BATCH, "Put srun in front"),
        ("launch", STEP | {"SLURM_STEP_NODELIST": "n[0-999999999]"}, "limit of 100,000 nodes"),
        ("launch --nproc_per_node 4", BARE | {"WORLD_SIZE": "8"}, "may count nodes or ranks"),
        ("torchrun --nnodes 2", PBS, "PBS runs this command on one only"),
        ("launch", MPI | {"MASTER_ADDR": ""}, "no main address"),
    ],
)
def test_what_the_allocation_cannot_satisfy_is_explained(command, environ, words):
    assert words in refusal(f"{command} s.py", **environ)


def test_an_elastic_pytorchjob_goes_to_torchelastic():
    environ = {"PET_NNODES": "1:4", "PET_RDZV_BACKEND": "c10d", "PET_RDZV_ENDPOINT": "job-0:1"}
    request = ask("launch --mixed_precision bf16 --join_timeout 5 -m pkg --x", gpus=2, **environ)
    assert isinstance(request.start, Elastic) and request.exports["ACCELERATE_MIXED_PRECISION"] == "bf16"
    flags = "--nnodes=1:4 --rdzv_endpoint=job-0:1 --module --rdzv_backend=c10d --nproc_per_node=2"
    assert request.start.command[1:] == f"-m torch.distributed.run {flags} pkg --x".split()


@pytest.mark.parametrize(("flags", "each"), [("--num_processes 3", "3"), ("", "auto")])
def test_accelerates_count_is_each_pods_in_an_elastic_pytorchjob(flags, each):
    request = ask(f"accelerate --multi_gpu {flags} s.py", gpus=4, PET_NNODES="1:4", PET_RDZV_ENDPOINT="job-0:1")
    assert f"--nproc_per_node={each}" in request.start.command


@pytest.mark.parametrize(
    "nodes", ["", "n[1-", "n[[1]]", "n[3-1]", "n[1,,2]", "a b", "n" + "[0-9]" * 6, "[" * 10**6], ids=len
)
def test_a_broken_or_huge_node_list_is_refused(nodes):
    with pytest.raises(BadValue):
        expand(nodes)
