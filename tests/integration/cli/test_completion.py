import subprocess

import pytest


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("tor", "torchrun"),
        ("accelerate l", "launch"),
        ("torchrun --nproc_p", "--nproc_per_node"),
        ("accelerate launch --cpu --num_m", "--num_machines"),
        ("explain port-m", "port-mismatch"),
        ("torchrun train.py --nproc_p", ""),
    ],
)
def test_bash_completes_commands_flags_and_codes(words, offered):
    script = f"""
        eval "$(rankcall completion bash)"
        COMP_WORDS=(rankcall {words}); COMP_CWORD={len(words.split())}
        _rankcall; echo "${{COMPREPLY[*]}}"
    """
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True).stdout.strip() == offered
