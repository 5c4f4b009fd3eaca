"""A healthy two-rank `rankcall test` beside an empty torch job under torchrun.

    python benchmarks/selftest.py

Exits 1 if the target is missed.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rig import verdict

PAIRS = 5
EMPTY = "import torch.distributed as dist\ndist.init_process_group('gloo')\ndist.destroy_process_group()\n"


def seconds(command, folder):
    began = time.perf_counter()
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - began


def main():
    commands = [
        "rankcall test --cpu --num_processes 2 --run_dir run",
        "torchrun --standalone --nproc_per_node 2 empty.py",
        "rankcall torchrun --run_dir run --standalone --nproc_per_node 2 empty.py",
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "empty.py").write_text(EMPTY)
        runs = [[seconds(command, folder) for command in commands] for _ in range(PAIRS)]
    test, theirs, ours = map(statistics.median, zip(*runs, strict=True))
    print(f"        the empty job takes {ours:.2f} s under rankcall: the test is {test / ours:.1f} times that")
    figure = f"the test takes {test:.2f} s, {test / theirs:.1f} times an empty job under torchrun ({theirs:.2f} s)"
    return verdict(f"{figure} (target: 3 times)", test <= 3 * theirs)


if __name__ == "__main__":
    sys.exit(not main())
