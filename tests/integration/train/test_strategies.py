"""Each fixture runs one real job, which makes many checks. They are in jobs/, under the names shown here."""

from importlib.util import find_spec

import pytest

from integration.train.ranks import JOBS, assert_passed, checks_in, run

needs_deepspeed = pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs DeepSpeed")


@pytest.fixture(scope="module")
def ddp_job(tmp_path_factory):
    # As under torchrun: nothing says that the ranks run on the CPU.
    env = {"ACCELERATE_USE_CPU": "false", "CUDA_VISIBLE_DEVICES": ""}
    return run(tmp_path_factory.mktemp("ddp"), 2, JOBS / "ddp_checks.py", env=env, check=False)


@pytest.fixture(scope="module")
def fsdp_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fsdp")


@pytest.fixture(scope="module")
def fsdp_job(fsdp_folder):
    return run(fsdp_folder, 2, JOBS / "fsdp_checks.py", check=False)


@pytest.fixture(scope="module")
def zero_job(tmp_path_factory):
    return run(tmp_path_factory.mktemp("zero"), 2, JOBS / "zero_checks.py", check=False)


@pytest.fixture(scope="module")
def two_node_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    nodes = [folder / "a", folder / "b"]
    for node in nodes:
        node.mkdir()
    return run(folder, 2, JOBS / "node_checks.py", node_folders=nodes, check=False)


@pytest.fixture(scope="module")
def main_rank_job(tmp_path_factory):
    return run(tmp_path_factory.mktemp("main"), 2, JOBS / "main_rank_checks.py", check=False)


@pytest.fixture(scope="module")
def mesh_job(tmp_path_factory):
    return run(tmp_path_factory.mktemp("mesh"), 4, JOBS / "mesh_checks.py", check=False)


@pytest.mark.parametrize("name", checks_in("main_rank_checks.py"))
def test_saving_without_a_collective(main_rank_job, name):
    assert_passed(main_rank_job, name)


def test_a_late_rank_adds_its_state_after_rank_0_and_its_store_have_ended(tmp_path):
    script = """
import os, psutil, time
from rankcall import Accelerator
accelerator = Accelerator()
main = psutil.Process(int(accelerator.gather_for_metrics([os.getpid()])[0]))
while not accelerator.is_main_process and main.is_running():
    time.sleep(0.05)
accelerator.save_state("state")
"""
    run(tmp_path, 2, "-c", script)
    assert (tmp_path / "state" / "random_states_1.pkl").exists()


@pytest.mark.parametrize("name", checks_in("mesh_checks.py"))
def test_mesh(mesh_job, name):
    assert_passed(mesh_job, name)


@pytest.mark.slow
def test_a_transformers_model_trains_and_saves_on_a_mesh(tmp_path):
    pytest.importorskip("transformers")
    run(tmp_path, 4, JOBS / "llama_on_a_mesh.py")


@pytest.mark.parametrize("name", checks_in("ddp_checks.py"))
def test_ddp(ddp_job, name):
    assert_passed(ddp_job, name)


@pytest.mark.parametrize("name", checks_in("fsdp_checks.py"))
def test_fsdp(fsdp_job, name):
    assert_passed(fsdp_job, name)


@pytest.mark.slow  # DeepSpeed compiles two extensions on first use.
@needs_deepspeed
@pytest.mark.parametrize("name", checks_in("zero_checks.py"))
def test_zero(zero_job, name):
    assert_passed(zero_job, name)


@pytest.mark.parametrize("name", checks_in("node_checks.py"))
def test_nodes_without_a_shared_disk(two_node_job, name):
    assert_passed(two_node_job, name)


@pytest.mark.parametrize(
    ("size", "fsdp"), [(3, "true"), (None, "false"), pytest.param(None, "true", marks=pytest.mark.slow)]
)
def test_fsdp_checkpoints_load_on_another_number_of_ranks(fsdp_job, fsdp_folder, tmp_path, size, fsdp):
    assert_passed(fsdp_job, "sharded_and_whole_checkpoints_resume")
    folders = [fsdp_folder / "sharded", fsdp_folder / "whole"]
    run(tmp_path, size, JOBS / "resume_elsewhere.py", *folders, env={"ACCELERATE_USE_FSDP": fsdp})


@pytest.mark.slow
@needs_deepspeed
def test_zero_resumes_on_nodes_without_a_shared_disk(tmp_path):
    script = """
from common import Net, Run, bare_torch
from rankcall.utils import DeepSpeedPlugin, ProjectConfiguration
for stage in (2, 3):
    def start(seed):
        project = ProjectConfiguration(save_on_each_node=True)
        return Run(Net(seed), deepspeed_plugin=DeepSpeedPlugin(zero_stage=stage), project_config=project)
    start(0).epoch(save_at=2, folder="state")
    resumed = start(5)
    resumed.accelerator.load_state("state")
    resumed.epoch(skip=2).assert_weights(bare_torch()[0])
resumed.accelerator.end_training()
"""
    nodes = [tmp_path / "a", tmp_path / "b"]
    for node in nodes:
        node.mkdir()
    run(tmp_path, 2, "-c", script, env={"PYTHONPATH": JOBS}, node_folders=nodes)
