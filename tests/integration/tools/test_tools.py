"""axolotl and LLaMA-Factory on two CPU ranks. The first run builds an environment for each, of 2 to 4 GB."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.tool_environments import AXOLOTL, LLAMA_FACTORY, environment

pytestmark = pytest.mark.slow

JOBS = Path(__file__).with_name("jobs")
STEPS = 8
TIMEOUT = 600  # A first run compiles thousands of modules.
OFFLINE = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK", "AXOLOTL_DO_NOT_TRACK", "WANDB_DISABLED")
COMMON = {"output_dir": "out", "max_steps": STEPS, "learning_rate": 0.02, "logging_steps": 1, "bf16": False}
GUILTY = {"CountTokens": "dist.all_reduce(", "AverageLoss": "dist.all_gather("}  # By callback.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    subprocess.run([sys.executable, JOBS / "tiny_model.py"], cwd=folder, check=True)
    return folder / "model"


@pytest.fixture
def project(bench, model):
    shutil.copytree(JOBS, bench.folder, dirs_exist_ok=True)
    shutil.copytree(model, bench.folder / "model")
    write_data(bench, ["a b c a b"] * 32)
    return bench


def write_data(project, texts):
    (project.folder / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def run(project, tool, command, config, **variables):
    """With the tool's environment activated, and rankcall installed outside it."""
    (project.folder / "config.yaml").write_text(json.dumps(COMMON | config))
    path = f"{environment(tool) / 'bin'}{os.pathsep}{os.environ['PATH']}"
    env = dict.fromkeys(OFFLINE, "1") | {"PATH": path, "HF_HOME": str(project.folder / "cache")}
    job = project.start(command, env | variables)
    job.process.wait(TIMEOUT)
    return job


def axolotl(project, *plugins, path=()):
    config = {
        "base_model": "model",
        "datasets": [{"path": "train.jsonl", "ds_type": "json", "type": "completion"}],
        "plugins": [f"plugins.{name}" for name in ("OnCpu", *plugins)],
        "sequence_len": 16,
        "micro_batch_size": 2,
        "gradient_accumulation_steps": 1,
        "optimizer": "adamw_torch",
        "dataset_num_proc": 1,
        "save_steps": STEPS,
    }
    command = f"axolotl train config.yaml -- --cpu --num_processes 2 --main_process_port {project.port}"
    return run(project, AXOLOTL, command, config, PYTHONPATH=os.pathsep.join(map(str, [project.folder, *path])))


def llama_factory(project, command="llamafactory-cli train"):
    sets = {"tiny": {"file_name": "train.jsonl", "columns": {"prompt": "text", "response": "text"}}}
    (project.folder / "dataset_info.json").write_text(json.dumps(sets))
    config = {
        "model_name_or_path": "model",
        "dataset_dir": ".",
        "dataset": "tiny",
        "template": "empty",
        "stage": "sft",
        "do_train": True,
        "finetuning_type": "full",
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "report_to": "none",
    }
    return run(project, LLAMA_FACTORY, f"{command} config.yaml", config, FORCE_TORCHRUN="1", NPROC_PER_NODE="2")


def assert_trained(project, job):
    assert job.succeeds().codes == [], job.stderr
    state = json.loads((project.folder / f"out/checkpoint-{STEPS}/trainer_state.json").read_text())
    losses = [entry["loss"] for entry in state["log_history"] if "loss" in entry]
    assert len(losses) == STEPS and losses[-1] < losses[0]
    assert (project.folder / f"out/checkpoint-{STEPS}/rng_state_1.pth").exists()  # So a second rank took part.


def assert_blames_the_callback(job, name):
    cause = job.fails("collective-mismatch")
    first = cause["locations"][0]
    assert (first["ranks"], Path(first["file"]).name) == ([0], "callbacks.py"), job.stderr
    assert first["text"].startswith(GUILTY[name]) and f"callbacks.py:{first['line']}" in cause["fix"], job.stderr


def test_axolotl_trains(project):
    assert_trained(project, axolotl(project))


def test_llama_factory_trains(project):
    assert_trained(project, llama_factory(project))


@pytest.mark.fires("collective-mismatch")
@pytest.mark.parametrize(("plugin", "installed"), [("CountTokens", False), ("AverageLoss", True)])
def test_callback_under_axolotl_that_communicates_on_one_rank_is_named(project, plugin, installed):
    (packages := project.folder / "site-packages").mkdir()
    if installed:
        shutil.move(project.folder / "callbacks.py", packages)
    assert_blames_the_callback(axolotl(project, plugin, path=[packages]), plugin)


@pytest.mark.fires("collective-mismatch")
def test_callback_under_llama_factory_that_communicates_on_one_rank_is_named(project):
    job = llama_factory(project, "torchrun --standalone --nproc_per_node 2 with_callback.py")
    assert_blames_the_callback(job, "CountTokens")


@pytest.mark.fires("rank-crashed")
def test_llama_factorys_line_is_named_and_not_that_of_a_library_below_it(project):
    write_data(project, ["a b c a b"] * 31 + ["a new c"])
    cause = llama_factory(project).fails("rank-crashed")
    [place] = cause["locations"]
    assert "IndexError" in cause["summary"] and len(cause["ranks"]) == 1
    assert place["file"].endswith("llamafactory/train/sft/trainer.py") and "compute_loss" in place["text"]
