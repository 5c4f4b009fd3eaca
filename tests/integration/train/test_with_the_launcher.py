"""The API under `rankcall launch`: findings in its own words, and the launcher's settings."""

import json
import os
import subprocess
import textwrap
from pathlib import Path

import pytest

from rankcall import Accelerator, notebook_launcher

from integration.train.ranks import JOBS, clean_environment

PRELUDE = "import torch\nfrom rankcall import Accelerator\naccelerator = Accelerator()\n"


def launch(folder, body, *flags):
    (folder / "train.py").write_text(PRELUDE + textwrap.dedent(body).lstrip())
    command = ["rankcall", "launch", "--cpu", "--num_processes", "2", "--run_dir", "run", *flags, "train.py"]
    env = clean_environment() | {"PYTHONPATH": str(JOBS)}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=400)
    return result, json.loads((folder / "run" / "report.json").read_text())["findings"]


SAVES_ON_RANK_0 = """
    if accelerator.is_main_process:
        accelerator.save_state("state")
    accelerator.wait_for_everyone()
    """


@pytest.mark.slow
def test_save_state_on_rank_0_only_works_under_ddp(tmp_path):
    result, findings = launch(tmp_path, SAVES_ON_RANK_0)
    assert result.returncode == 0 and (tmp_path / "state" / "rankcall.json").exists(), result.stderr
    assert not [finding for finding in findings if finding["severity"] == "error"]


def test_save_state_on_rank_0_only_is_named_under_fsdp(tmp_path):
    result, findings = launch(tmp_path, SAVES_ON_RANK_0, "--use_fsdp")
    assert result.returncode == 1, result.stderr
    assert findings[0]["code"] == "collective-mismatch", result.stderr
    assert "`save_state`" in findings[0]["summary"] and "`if`" in findings[0]["fix"]
    assert {place["line"] for place in findings[0]["locations"]} == {5, 6}


def test_different_models_are_named(tmp_path):
    result, findings = launch(tmp_path, "accelerator.prepare(torch.nn.Linear(2, 2 + accelerator.process_index))")
    assert result.returncode == 1, result.stderr
    assert "`prepare` got different models" in findings[0]["summary"], result.stderr
    assert findings[0]["code"] == "model-mismatch", result.stderr
    assert {place["line"] for place in findings[0]["locations"]} == {4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("FSDP", ["--use_fsdp", "--fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP"]),
        ("DEEPSPEED", ["--use_deepspeed", "--zero_stage", "3"]),
    ],
)
def test_the_launchers_flags_shard_on_the_cpu_and_draw_no_error(tmp_path, kind, flags):
    body = f"""
        import warnings, rankcall.utils
        from common import Net, Run, bare_torch
        warnings.simplefilter("error", rankcall.utils.RankcallWarning)
        run = Run().epoch(save_at=2, folder="state")
        assert run.accelerator.distributed_type == {kind!r}
        run.accelerator.load_state("state")
        run.epoch(skip=2).assert_weights(bare_torch()[0])
        run.accelerator.end_training()
        """
    result, findings = launch(tmp_path, body, *flags)
    assert result.returncode == 0, result.stderr
    assert not [finding for finding in findings if finding["severity"] == "error"]


def test_notebook_launcher_runs_a_closure_and_the_watchdog_explains_its_hang(tmp_path, capsys):
    pytest.importorskip("cloudpickle")
    Accelerator()  # Accelerate's launcher refuses a notebook that has made one.

    def train(folder):
        accelerator = Accelerator()
        Path(folder, str(accelerator.process_index)).write_text(accelerator.mixed_precision)
        accelerator.print(f"{accelerator.num_processes} ranks")
        if accelerator.is_main_process:
            accelerator.check_trigger()
        accelerator.wait_for_everyone()

    with pytest.raises(RuntimeError, match=r"collective-mismatch.*check_trigger"):
        notebook_launcher(train, (tmp_path,), num_processes=2, mixed_precision="bf16")
    assert [(tmp_path / rank).read_text() for rank in sorted(os.listdir(tmp_path))] == ["bf16", "bf16"]
    assert "2 ranks" in capsys.readouterr().out


@pytest.mark.slow
def test_notebook_launcher_returns_after_a_healthy_job(tmp_path):
    pytest.importorskip("cloudpickle")

    def train():
        accelerator = Accelerator()
        accelerator.save(accelerator.gather_for_metrics([accelerator.process_index]), tmp_path / "ranks.pt")
        accelerator.end_training()

    notebook_launcher(train, num_processes=2)
    assert pytest.importorskip("torch").load(tmp_path / "ranks.pt") == [0, 1]
