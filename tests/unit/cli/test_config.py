import io

import pytest
import yaml
from accelerate.commands.config.config_args import load_config_from_file

from rankcall.cli import config
from rankcall.cli.main import main
from rankcall.config.reader import read_request


@pytest.fixture(autouse=True)
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.setattr(config, "_devices", lambda: 4)
    return tmp_path / "accelerate/default_config.yaml"


@pytest.mark.parametrize("name", ["c.yaml", "c.json"])
def test_accelerate_reads_a_config_written_from_flags(tmp_path, name):
    flags = "--use_fsdp --fsdp_version 2 --mixed_precision no --dynamo_backend eager --gpu_ids 0,1"
    assert main(["config", "--config_file", str(tmp_path / name), *flags.split()]) == 0
    theirs = load_config_from_file(str(tmp_path / name))
    assert (theirs.distributed_type, theirs.num_processes, theirs.mixed_precision) == ("FSDP", 2, "no")
    assert (theirs.fsdp_config, theirs.dynamo_config) == ({"fsdp_version": 2}, {"dynamo_backend": "EAGER"})
    ours = read_request("launch", ["--config_file", str(tmp_path / name)], {}, len, needs_program=False)
    assert (ours.exports["FSDP_VERSION"], ours.warnings) == ("2", [])


def test_a_wrong_answer_is_asked_again(path, monkeypatch, capsys):
    answers = ["2", "1", "/not/a/host", "node0", "", "deepsped", "deepspeed", "3", "", "bf16"]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(answers) + "\n"))
    assert main(["accelerate", "config"]) == 0
    assert "Did you mean deepspeed?" in capsys.readouterr().out
    written = load_config_from_file(str(path))
    assert (written.num_processes, written.machine_rank, written.main_process_ip) == (8, 1, "node0")
    assert written.deepspeed_config == {"zero_stage": 3, "deepspeed_multinode_launcher": "standard"}


def test_nothing_is_written_when_the_answers_end_early(path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n"))
    assert main(["config"]) == 2 and not path.exists()


def test_an_existing_config_is_never_lost(path):
    assert main(["config", "default"]) == 0
    first = path.read_text()
    assert main(["config", "default", "--cpu"]) == 0 and path.read_text() == first
    assert main(["config", "update", "--mixed_precision", "bf16"]) == 0
    assert yaml.safe_load(path.read_text()) == yaml.safe_load(first) | {"mixed_precision": "bf16"}
    assert path.with_suffix(".yaml.bak").read_text() == first
    assert yaml.safe_load(first)["distributed_type"] == "MULTI_GPU"


def test_an_update_changes_only_what_it_names(path):
    kept = {"distributed_type": "MULTI_XPU", "same_network": True, "rdzv_backend": "c10d", "enable_cpu_affinity": True}
    path.parent.mkdir()
    path.write_text(yaml.safe_dump(kept | {"num_processes": 2}))
    assert main(["config", "update", "--num_processes", "4"]) == 0
    assert yaml.safe_load(path.read_text()).items() >= (kept | {"num_processes": 4}).items()
