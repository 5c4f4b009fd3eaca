"""Releases of the original launchers other than the installed ones."""

from pathlib import Path

import pytest

from support.asking import ask, refusal, shape


def test_flags_of_torchrun_2_14_and_2_16_are_taken():
    request = ask("torchrun --log-line-prefix-template '${hostname}: ' --exit-barrier-timeout 12.5 --tee 3 s.py")
    assert (request.logs.prefix, request.exit_barrier_timeout) == ("${hostname}: ", 12.5)
    assert ask("accelerate s.py", gpus=2, TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT="7").exit_barrier_timeout == 7
    assert "rankcall completion" in refusal("torchrun --print-completion zsh")


@pytest.mark.parametrize(("release", "port"), [("2.6.0", 29500), ("2.11.0+cu128", 29500), ("2.12.0", 0)])
def test_one_node_takes_the_port_that_its_release_of_torchrun_would(release, port):
    Path(f"env/lib/python3.12/site-packages/torch-{release}.dist-info").mkdir(parents=True)
    Path("env/bin").mkdir()
    Path("env/bin/python").touch(0o755)
    request = ask("torchrun --python env/bin/python s.py")
    assert (shape(request)[-1], request.shape.spare_port) == (port, True)
    assert shape(ask("torchrun --python env/bin/python --standalone s.py"))[-1] == 0


@pytest.mark.parametrize(
    ("command", "offered"),
    [
        (
            "torchrun --new-flag 3 --hang_timeout 5m s.py --python 'a b'",
            "--hang_timeout 5m -- torchrun --new-flag 3 s.py --python 'a b'",
        ),
        ("torchrun --new-switch s.py --run_dir mine", "-- torchrun --new-switch s.py --run_dir mine"),
        ("accelerate --dry_run --new=1 -m pkg", "-- accelerate launch --new=1 -m pkg"),
        ("launch --nnodes 2 --new 1 s.py", "-- torchrun --nnodes 2 --new 1 s.py"),
        ("launch --new 1 s.py", "-- YOUR COMMAND"),
        ("deepspeed --bind_cores_to_rank s.py", "-- deepspeed --bind_cores_to_rank s.py"),
        (
            "torchrun --notify http://a/b --new s.py --token abcdefg",
            "--notify '<redacted>' -- torchrun --new s.py --token '<redacted>'",
        ),
    ],
)
def test_refusal_of_a_flag_gives_the_same_command_under_watch(command, offered):
    assert refusal(command).endswith(f": rankcall watch {offered}")
