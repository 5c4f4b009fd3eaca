"""How fast `rankcall explain` reads a long log, and in how much memory, beside `grep` on the same file.

    python benchmarks/explain.py [--megabytes 1000] [--folder DIR]

Exits 1 if a log is read at under 50 MB/s, in 200 MB of memory or more, or to the wrong cause.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

LEAST_RATE, MAX_MEMORY = 50, 200  # MB/s and MB.
GREP = ["grep", "-ciE", "error|timeout|traceback|killed"]
CAUSE = (
    '[rank5]: Traceback (most recent call last):\n[rank5]:   File "/home/user/train.py", line 88, in <module>\n'
    "[rank5]:     train(model)\n[rank5]: KeyError: 'labels'\n"
)
END = (
    "E0311 10:00:00.100000 900 torch/distributed/elastic/multiprocessing/api.py:869] failed (exitcode: 1) "
    "local_rank: 5 (pid: 1005) of binary: /opt/env/bin/python\n"
)


def training(rng: random.Random) -> str:
    step, rank = rng.randrange(10**6), rng.randrange(8)
    return rng.choice([
        f"{rank}: {{'loss': {rng.random():.4f}, 'grad_norm': {rng.random():.4f}, 'epoch': {rng.random():.2f}}}\n",
        f"{rank}: \x1b[32m[2025-03-11 10:00:00,123] [INFO]\x1b[0m step={step}, skipped=0, lr=[0.0001], mom=[0.9]\n",
        f"\r 62%|██████▏   | {step}/1000000 [8:37:30<5:15:50,  5.00s/it]",
    ])  # fmt: skip


def nccl_debug(rng: random.Random) -> str:
    rank = rng.randrange(8)
    return rng.choice([
        f"gpu-a:70{rank}:90{rank} [{rank}] NCCL INFO AllReduce: opCount {rng.randrange(10**6):x} count 4096\n",
        f"gpu-a:70{rank}:90{rank} [{rank}] NCCL INFO Channel 0{rank}/0 : {rank}[{rank}] -> 0[0] via P2P/CUMEM\n",
    ])  # fmt: skip


def caught_errors(rng: random.Random) -> str:
    return (
        'Traceback (most recent call last):\n  File "/home/user/data.py", line 12, in load\n    return decode(path)\n'
        f"OSError: cannot identify image file '{rng.randrange(10**9)}.jpg'\n{training(rng).strip()}\n"
    )


def write_log(path: Path, line: Callable[[random.Random], str], megabytes: int) -> None:
    """The cause stands a few megabytes before the end, so reading the tail alone does not find it."""
    rng = random.Random(7)
    block = "".join(line(rng) for _ in range(20_000)).encode() + b"\n"
    with path.open("wb") as log:
        while log.tell() < megabytes * 1e6:
            log.write(block)
        log.write((CAUSE + "0: waiting for the other ranks\n" * 100_000 + END).encode())


def measure(command: list[str]) -> tuple[float, float, bytes]:
    """Seconds, peak resident MB, and the output."""
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        output = process.stdout.read()
        usage = os.wait4(process.pid, 0)[2]
    return time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6, output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--folder", help="where the log is written; the temporary folder by default")
    options = parser.parse_args()
    rankcall, passed = str(Path(sys.executable).with_name("rankcall")), True
    print(f"{'log':<15}{'MB':>6}{'MB/s':>8}{'peak MB':>9}{'grep MB/s':>11}{'times grep':>12}  cause")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for line in (training, nccl_debug, caught_errors):
            write_log(path := Path(folder, "job.log"), line, options.megabytes)
            size, peer = path.stat().st_size / 1e6, measure([*GREP, str(path)])[0]
            seconds, memory, output = measure([rankcall, "explain", "--json", str(path)])
            cause = json.loads(output)["findings"][0]["summary"]
            figures = f"{size:>6.0f}{size / seconds:>8.0f}{memory:>9.0f}{size / peer:>11.0f}{seconds / peer:>12.1f}"
            print(f"{line.__name__:<15}{figures}  {cause}", flush=True)
            passed &= size / seconds >= LEAST_RATE and memory < MAX_MEMORY and "rank 5" in cause and "labels" in cause
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
