"""A real two-node Slurm, shared by the tests of this file."""

import json
import shutil
import sys

import pytest

from support import ROOT
from support.lab.cluster import cluster
from support.servers import Site, needs, wait_until

pytestmark = [pytest.mark.netns, needs("slurmctld", "slurmd", "munged", "srun")]

BATCH_SCRIPT = ROOT / "examples/clusters/train.sbatch"
SUBMIT = ["sbatch", "--parsable", "--output=batch.log"]


def wait_until_over(lab):
    """`sbatch --wait` backs off to half a minute between its looks."""
    wait_until(lambda: not lab.run("squeue -h").strip(), "the job to end")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with cluster(folder, 2) as hosts:
        site = Site(hosts, folder)
        site.start_slurm(gpus=4)
        yield site


@pytest.fixture
def lab(slurm):
    for earlier in slurm.work.glob("rank-*.json"):
        earlier.unlink()
    shutil.rmtree(slurm.work / "runs", ignore_errors=True)
    return slurm


def test_the_shipped_batch_script_trains_on_both_nodes(lab):
    job = lab.run([*SUBMIT, "--ntasks-per-node=2", str(BATCH_SCRIPT), "--cpu", "train.py"]).strip()
    wait_until_over(lab)
    assert "JobState=COMPLETED" in lab.run(f"scontrol show job {job}"), (lab.work / "batch.log").read_text()
    lab.assert_trained(["node0", "node1"])
    (report,) = lab.work.glob("runs/*/report.json")
    assert json.loads(report.read_text())["outcome"] == "ok"


@pytest.mark.parametrize(
    ("request_", "gpus"),
    [
        ("--ntasks-per-node=4 --gpus-per-task=1", [4, 4]),
        ("--ntasks-per-node=1 --gpus-per-task=4", [4, 4]),
        ("--ntasks-per-node=2 --gpus-per-task=fake:2", [4, 4]),
        ("--ntasks-per-node=2 --gpus-per-task=1 --exclusive", [2, 2]),
        ("--ntasks=6 --gpus-per-task=1", [4, 2]),
        ("--gpus=8 --gpus-per-task=2 --ntasks=4", [4, 4]),
        ("--gres=gpu:4 --ntasks-per-node=4 --gpu-bind=single:1", [4, 4]),
        ("--gpus-per-node=3", [3, 3]),
        ("--gpus=6", [4, 2]),
        ("--gpus=8 --ntasks-per-gpu=1", [4, 4]),
    ],
)
def test_each_nodes_agent_sees_all_gpus_that_the_batch_job_asked_for(lab, request_, gpus):
    launch = "rankcall launch --no_preflight --nproc_per_node 1 tell.py"
    lab.run([*SUBMIT, "--nodes=2", *request_.split(), "--wrap", launch])
    wait_until_over(lab)
    seen = [len(devices.split(",")) for _, devices in lab.places("CUDA_VISIBLE_DEVICES")]
    assert seen == gpus, (lab.work / "batch.log").read_text()


def test_a_warning_signal_to_the_step_lets_every_rank_finish_its_save(lab):
    (lab.work / "saves.py").write_text(
        "import os, signal, sys, time\nrank = os.environ['RANK']\n"
        "signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(3), open(f'saved-{rank}', 'w'), sys.exit(0)))\n"
        "open(f'up-{rank}', 'w'); time.sleep(600)\n"
    )
    job = lab.run([*SUBMIT, "--nodes=2", "--wrap", "rankcall launch --cpu saves.py"]).strip()
    wait_until(lambda: len(list(lab.work.glob("up-*"))) == 2, "the ranks")
    lab.run(f"scancel --signal=USR1 {job}")
    wait_until_over(lab)
    assert len(list(lab.work.glob("saved-*"))) == 2, (lab.work / "batch.log").read_text()


def test_a_cancelled_batch_job_lets_every_rank_save(lab):
    job = lab.run([*SUBMIT, str(BATCH_SCRIPT), "--cpu", "tell.py", "wait"]).strip()
    wait_until(lambda: len(lab.ranks()) == 2, "the ranks")
    lab.run(f"scancel {job}")
    wait_until_over(lab)
    assert [path.read_text() for path in lab.work.glob("signal-*")] == ["SIGTERM"] * 2


def test_one_task_for_each_node_needs_no_node_flags(lab):
    lab.run("srun -N2 rankcall launch --cpu --num_processes 4 tell.py")
    assert lab.places("LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR") == [
        (host, local_rank, "4", "node0") for host in ("node0", "node1") for local_rank in "01"
    ]


def test_one_task_for_each_device_gives_each_task_one_rank(lab):
    lab.run("srun -N2 --ntasks-per-node=2 rankcall launch --cpu tell.py")
    assert lab.places("LOCAL_RANK", "LOCAL_WORLD_SIZE", "WORLD_SIZE") == [
        (host, local_rank, "2", "4") for host in ("node0", "node1") for local_rank in "01"
    ]


def test_torchrun_gets_its_node_rank_and_address_from_slurm(lab):
    lab.run("srun -N2 rankcall torchrun --nnodes 2 tell.py")
    assert lab.places("RANK", "MASTER_ADDR") == [("node0", "0", "node0"), ("node1", "1", "node0")]


def test_separate_jobs_on_each_node_stay_separate(lab):
    (lab.work / "size.py").write_text("import os; print('world', os.environ['WORLD_SIZE'], os.uname().nodename)")
    output = lab.run("srun -N2 rankcall torchrun size.py")
    assert "world 1 node0" in output and "world 1 node1" in output


def test_a_one_node_step_in_a_larger_allocation_stays_on_one_node(lab):
    lab.run("salloc -N2 srun -N1 -n1 -w node1 rankcall launch --cpu --num_processes 2 tell.py")
    assert lab.places("WORLD_SIZE") == [("node1", "2")] * 2


def test_more_nodes_than_the_allocation_has_is_explained(lab):
    output = lab.run("srun -N2 rankcall launch --cpu --num_machines 3 tell.py", status=2)
    assert "--num_machines asks for 3 nodes, but Slurm gave this command 2 nodes" in output


def test_commands_typed_in_an_interactive_shell_start_one_agent_on_each_node(lab):
    """A step or a batch job that is started from `srun --pty bash` inherits the variables of that shell's step."""
    launch = "rankcall launch --cpu size.py"
    (lab.work / "size.py").write_text("import os, sys; open(sys.argv[1], 'a').write(os.environ['WORLD_SIZE'])")
    (lab.work / "typed.sh").write_text(
        f'[ "$SLURM_PROCID" = 0 ] || exit 0\n{launch} bare\nsrun --overlap {launch} step\n'
        f"srun --overlap -N1 -n1 sbatch -N2 -n2 --wrap '{launch} batch; true'\n"
    )
    lab.run([sys.executable, "-c", "import pty; pty.spawn('srun -N2 --pty sh typed.sh'.split())"])
    wait_until_over(lab)
    assert [(lab.work / name).read_text() for name in ("bare", "step", "batch")] == ["22"] * 3
