"""Settings whose effect only a real launch shows."""

import subprocess
import sys
from pathlib import Path

import pytest


def test_four_cpu_ranks_of_the_real_accelerate_stay_in_step():
    Path("s.py").write_text(
        "import torch\nfrom accelerate import Accelerator\n"
        "accelerator = Accelerator()\ntorch.manual_seed(accelerator.process_index)\n"
        "model = torch.nn.Linear(3, 1)\n"
        "model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))\n"
        "accelerator.backward(model(torch.randn(8, 3)).square().mean())\noptimizer.step()\n"
        "told = accelerator.num_processes, accelerator.state.backend, [p.tolist() for p in model.parameters()]\n"
        "open(f'rank{accelerator.process_index}', 'w').write(repr(told))\naccelerator.end_training()\n"
    )
    subprocess.run(
        ["rankcall", "accelerate", "launch", "--cpu", "--num_processes", "4", "s.py"], check=True, timeout=400
    )
    (told,) = {Path(f"rank{rank}").read_text() for rank in range(4)}
    assert told.startswith("(4, 'gloo'")


@pytest.mark.parametrize(
    "command", ["torchrun --nproc_per_node 2", "launch --cpu --num_processes 2", "deepspeed --num_gpus 2"]
)
def test_a_plain_launch_counts_no_devices_and_loads_nothing_heavy(command):
    dialect, *argv = command.split()
    program = (
        "import sys; from rankcall.config.reader import read_request;"
        f"read_request({dialect!r}, {[*argv, 's.py']!r}, {{'HOME': '.'}}, None);"
        "print(*{'torch', 'yaml', 'charset_normalizer', 'difflib', 'argparse'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"
