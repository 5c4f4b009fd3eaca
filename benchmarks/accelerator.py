"""What `Accelerator` adds to a training step and to importing torch, beside Accelerate, in one run.

    python benchmarks/accelerator.py

The model is tiny so that the step is mostly overhead. The three loops take turns, and each keeps its fastest round.
Exits 1 if a target is missed.
"""

import argparse
import compileall
import importlib
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from rig import verdict
from torch.utils.data import DataLoader, TensorDataset

LIBRARIES = ("accelerate", "rankcall")
IMPORT = """
import time, torch
start = time.perf_counter()
from {0} import Accelerator
import {0}.utils
print(time.perf_counter() - start)
"""


def make_problem(steps: int) -> tuple:
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(steps, 4), torch.randn(steps, 1)), batch_size=1)
    return model, optimizer, loader, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)


def bare_loop(steps: int) -> Callable[[], torch.nn.Module]:
    model, optimizer, loader, scheduler = make_problem(steps)

    def epoch() -> torch.nn.Module:
        for inputs, targets in loader:
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        return model

    return epoch


def library_loop(name: str, steps: int) -> Callable[[], torch.nn.Module]:
    accelerator = importlib.import_module(name).Accelerator(cpu=True)
    model, optimizer, loader, scheduler = accelerator.prepare(*make_problem(steps))

    def epoch() -> torch.nn.Module:
        for inputs, targets in loader:
            with accelerator.accumulate(model):
                accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return model

    return epoch


def step_times(steps: int, rounds: int) -> dict[str, float]:
    loops = {"torch": bare_loop(steps)} | {name: library_loop(name, steps) for name in LIBRARIES}
    best, weights = dict.fromkeys(loops, float("inf")), {}
    for _ in range(rounds):
        for name, epoch in loops.items():
            start = time.perf_counter()
            weights[name] = epoch().weight
            best[name] = min(best[name], (time.perf_counter() - start) / steps)
    if not all(torch.equal(each, weights["torch"]) for each in weights.values()):
        raise SystemExit("The loops ended with different weights, so they did not do the same work.")
    return best


def import_time(name: str, rounds: int) -> float:
    """Both libraries are timed with their bytecode cached, as pip leaves an installed package."""
    compileall.compile_dir(importlib.import_module(name).__path__[0], quiet=1)
    command = [sys.executable, "-c", IMPORT.format(name)]
    return min(float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(rounds))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--imports", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)

    times = step_times(args.steps, args.rounds)
    added = {name: times[name] - times["torch"] for name in LIBRARIES}
    imports = {name: import_time(name, args.imports) for name in LIBRARIES}
    ratio = added["rankcall"] / added["accelerate"]
    step = (
        f"a step of {times['torch'] * 1e6:.0f} us: rankcall adds {added['rankcall'] * 1e6:.0f} us, "
        f"Accelerate {added['accelerate'] * 1e6:.0f} us, ratio {ratio:.2f} (target: 0.5)"
    )
    start = f"the import: rankcall adds {imports['rankcall']:.3f} s, Accelerate {imports['accelerate']:.3f} s"
    return int(not all([verdict(step, ratio <= 0.5), verdict(f"{start} (target: 0.1 s)", imports["rankcall"] <= 0.1)]))


if __name__ == "__main__":
    sys.exit(main())
