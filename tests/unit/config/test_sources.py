"""Where the config file, the interpreter and the logs are found."""

import sys
from pathlib import Path

import pytest

from support.asking import TWO_GPUS, ask


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    Path(path).chmod(0o755)
    return str(Path(path).absolute())


@pytest.mark.parametrize(
    ("folder", "environ"),
    [("home/.cache/huggingface", {}), ("xdg/huggingface", {"XDG_CACHE_HOME": "xdg"}), ("hf", {"HF_HOME": "hf"})],
)
def test_the_default_config_is_found_where_accelerate_keeps_it(folder, environ):
    write(f"{folder}/accelerate/default_config.yaml", TWO_GPUS)
    assert str(ask("accelerate s.py", **environ).shape.ranks.origin).endswith("default_config.yaml:2")
    assert ask("accelerate --cpu s.py", **environ).shape.ranks.value == 1


def test_launchs_count_for_each_node_beats_a_config_for_one_process():
    request = ask("launch --nproc_per_node 3 s.py", "distributed_type: 'NO'\nmixed_precision: bf16\n")
    assert (request.shape.ranks.value, request.protocol) == (3, "torchrun")
    assert request.exports["ACCELERATE_MIXED_PRECISION"] == "bf16"


@pytest.mark.parametrize(
    "head",
    [
        "#!{python}\n",
        "#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\n",
        "#!/usr/bin/env python\n",
        "#!/bin/bash\n",
    ],
    ids=["pip", "long path", "env", "shim"],
)
def test_the_ranks_run_on_the_named_launchers_python(head):
    python = write("rankcall env/bin/python" if "exec" in head else "rankcall/bin/python", "")
    write(Path(python).with_name("torchrun"), head.format(python=python))
    write("stand-in/torchrun", f'#!/bin/sh\nexec {sys.executable} -m rankcall torchrun "$@"\n')
    path = f"stand-in:{Path(python).parent}"
    assert ask("torchrun s.py", PATH=path).python.value == python
    assert ask("launch s.py", PATH=path).python.value == sys.executable


def test_without_torch_of_our_own_the_python_on_path_is_taken(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    python = write("bin/python3", "")
    assert ask("launch s.py", PATH="bin").python.value == python


def test_the_python_flag_beats_its_variable_and_python_exec():
    first, second, third = (write(f"bin/{name}", "") for name in "abc")
    assert ask("torchrun --python bin/a s.py", RANKCALL_PYTHON=second).python.value == first
    assert ask("torchrun s.py", RANKCALL_PYTHON=second, PYTHON_EXEC=third).python.value == second


def test_logs_follow_each_launchers_flags():
    logs = ask("torchrun --nproc_per_node 2 -r3 --tee 0:1 --log-dir out --local-ranks-filter 0 s.py").logs
    assert (logs.folder, logs.shown, logs.teed) == ("out", {0}, {0: {"stdout"}})
    assert logs.redirected == {0: {"stderr"}, 1: {"stdout", "stderr"}}
    logs = ask("deepspeed --enable_each_rank_log out s.py").logs
    assert (logs.folder, logs.layout, logs.redirected) == ("out", "deepspeed", {0: {"stdout", "stderr"}})


def test_torchruns_rendezvous_flags_give_the_job_id_and_the_join_timeout():
    options = ask("torchrun --rdzv_id 7 --rdzv_conf join_timeout=60 s.py").options
    assert (options.job_id, options.join_timeout) == ("7", 60)
    assert ask("torchrun --rdzv_id 7 --job_id mine s.py").options.job_id == "mine"


def test_the_scripts_arguments_are_its_own():
    assert ask("torchrun -- s.py --m x -- --help").program.arguments == ["--m", "x", "--", "--help"]
