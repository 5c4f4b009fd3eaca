"""The launcher beside torchrun: start-up time, memory, and the time from a fault to its cause on every node.

    python benchmarks/launch.py

The last part needs root, for its test hosts. Exits 1 if a target is missed.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from rig import judge, scenarios, trial, verdict

PAIRS = 9
TWO_RANKS = ["torchrun", "--nproc_per_node", "2"]
HOLDS = """\
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
print(flush=True)
time.sleep(600)
"""
HELPERS = {"reaper": "reaper/daemon.py", "store": "programs/store.py"}
FAULTS = [
    "node-counts-differ", "both-rank-zero", "rank-raises", "rank-segfaults", "rank-killed", "ctrl-c", "launcher-killed",
]  # fmt: skip


def seconds(command: list[str]) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began


def start_up(folder: Path) -> bool:
    (script := folder / "empty.py").touch()
    ours = ["rankcall", *TWO_RANKS, "--run_dir", str(folder / "run"), str(script)]
    pairs = [(seconds(ours), seconds([*TWO_RANKS, str(script)])) for _ in range(PAIRS + 1)][1:]
    rankcall, torchrun = map(statistics.median, zip(*pairs, strict=True))
    figure = f"two empty ranks: {rankcall:.2f} s, torchrun {torchrun:.2f} s, ratio {rankcall / torchrun:.2f}"
    return verdict(figure, rankcall <= torchrun / 4)


def resident(command: list[str]) -> dict[str, float]:
    """Megabytes of the launcher and of its helpers, once both ranks have made their group."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as launcher:
        launcher.stdout.read(2)
        time.sleep(2)
        processes = {"launcher": (top := psutil.Process(launcher.pid))}
        for child in top.children():
            processes |= {name: child for name, file in HELPERS.items() if file in " ".join(child.cmdline())}
        sizes = {name: process.memory_info().rss / 1e6 for name, process in processes.items()}
        launcher.terminate()
    return sizes


def memory(folder: Path) -> bool:
    (script := folder / "holds.py").write_text(HOLDS)
    ours = resident(["rankcall", *TWO_RANKS, "--run_dir", str(folder / "run"), str(script)])
    torchrun = resident([*TWO_RANKS, str(script)])["launcher"]
    figure = (
        f"agent {ours['launcher']:.0f} MB, torchrun {torchrun:.0f} MB, ratio {ours['launcher'] / torchrun:.2f}; "
        f"reaper {ours['reaper']:.0f} MB; store, on the main node only, {ours['store']:.0f} MB"
    )
    return verdict(figure, ours["launcher"] <= torchrun / 4)


def time_to_cause(folder: Path, name: str) -> bool:
    scenario = next(row for row in scenarios.SCENARIOS if row.name == name)
    result = trial.run(scenario, "rankcall", folder / name, cap=60)
    if short := list(judge.shortfalls(result)):
        return verdict(f"{name}: {'; '.join(short)}", False)
    named = judge.seconds_to_name(result)
    proven = all(result.report(node)["findings"][0]["certainty"] == "proven" for node in judge.told(result))
    return verdict(
        f"{name}: {'proven' if proven else 'likely'} on every node after {named:.1f} s", proven and named <= 3
    )


def main() -> int:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        return int(not all([start_up(folder), memory(folder), *(time_to_cause(folder, name) for name in FAULTS)]))


if __name__ == "__main__":
    sys.exit(main())
