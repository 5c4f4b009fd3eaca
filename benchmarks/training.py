"""What all of rankcall's watching costs a DDP job of two ranks whose step takes 10 ms.

Usage: python benchmarks/training.py [--seconds 400]

Two runs of one job differ by more than 1%, so the cost is measured within one run, as CPU time, in two parts:

- In the training thread. The job takes a step with the probe's hooks in place, and one with them taken out, in turn.
  The figure is the mean difference after step 64, so it includes the steps at which the weights are sampled.
- Beside it. The probe's thread in each rank, the agent and its helpers are timed over the whole run, so that the
  watchdog's audits, which come at ever longer intervals, are all counted.

It needs Linux, and two idle cores.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

STEP = 0.010
RANKS = 2
BATCH = 16  # Collating hundreds of samples sets off full garbage collections, whose 0.1 s each would drown the figure.
TARGET = 0.01
PLAIN_SHARE = 0.15  # Of the time. These last steps all have the hooks, and give the time of a step.


def probe_hooks(train: Callable[[], object]) -> Callable[[bool], None]:
    """Finds every wrapper and hook of the probe's in torch that `train` calls, and returns a switch for them all."""

    def is_ours(value: Any) -> bool:
        return "/rankcall/probe/" in getattr(getattr(value, "__code__", None), "co_filename", "")

    def owners() -> Iterator[Any]:
        for name, module in list(sys.modules.items()):
            if name.split(".")[0] == "torch" and type(module) is type(sys):
                yield module
                yield from (value for value in list(vars(module).values()) if issubclass(type(value), type))

    function, called = type(is_ours), set()
    sys.setprofile(lambda frame, event, argument: called.add(id(frame.f_code)))
    train()
    sys.setprofile(None)
    wrappers = {
        (owner, name): value
        for owner in owners()
        for name, value in list(vars(owner).items())
        if type(value) is function and is_ours(value) and hasattr(value, "__wrapped__") and id(value.__code__) in called
    }
    optimizers = sys.modules["torch.optim.optimizer"]
    hooks = [
        (each, dict(each)) for each in (optimizers._global_optimizer_pre_hooks, optimizers._global_optimizer_post_hooks)
    ]
    assert wrappers and all(saved for _, saved in hooks), "the probe is not in this rank"

    def switch(on: bool) -> None:
        for (owner, name), value in wrappers.items():
            while not on and is_ours(value):
                value = value.__wrapped__
            setattr(owner, name, value)
        for registered, saved in hooks:
            registered.clear()
            registered.update(saved if on else {})

    return switch


def cpu_seconds(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def job(seconds: float) -> None:
    """Runs in each rank."""
    import psutil
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    block = sys.modules["_rankcall_probe.training.run"].PERIOD
    layers = [each for _ in range(6) for each in (torch.nn.Linear(192, 192), torch.nn.LayerNorm(192), torch.nn.GELU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randn(1 << 17, 192)

    def batches(length: int) -> Iterator[torch.Tensor]:
        data = torch.utils.data.TensorDataset(tokens[: len(tokens) // length * length].view(-1, length, 192))
        sampler = torch.utils.data.DistributedSampler(data)
        while True:
            sampler.set_epoch(sampler.epoch + 1)
            yield from (batch for (batch,) in torch.utils.data.DataLoader(data, BATCH, sampler=sampler, drop_last=True))

    def train(source: Iterator[torch.Tensor], steps: int, clock: Callable[[], float] = time.thread_time) -> float:
        began = clock()
        for _ in range(steps):
            model(next(source)).sub(1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return (clock() - began) / steps

    length, step = 4, torch.zeros(())
    for _ in range(16):  # Finds the length of a sample at which a step takes 10 ms.
        source = batches(length := round(min(128, max(1, length * STEP / step.item()))) if step else length)
        dist.broadcast(step.fill_(statistics.median(train(source, 1, time.perf_counter) for _ in range(block))), 0)

    agent = psutil.Process(os.getppid())
    helpers = [agent.pid, *(each.pid for each in agent.children(recursive=True) if "--rank" not in each.cmdline())]
    probe = sys.modules["_rankcall_probe.state"].process.session.thread

    def beside() -> list[float]:
        return [time.clock_gettime(time.pthread_getcpuclockid(probe)), sum(map(cpu_seconds, helpers))]

    began, at_first = time.perf_counter(), beside()
    switch, differences = probe_hooks(lambda: train(source, block)), []
    order = random.Random(0)  # The same on both ranks.
    outbox = sys.modules["_rankcall_probe.training.hooks"]._checks.outbox
    outbox.take = lambda take=outbox.take: 2 * take()  # Only every second step is watched, so each sample goes twice.
    for _ in range(max(2, round(seconds * (1 - PLAIN_SHARE) / (2 * block * step.item())))):
        times = {True: 0.0, False: 0.0}
        for on in (on for _ in range(block) for on in order.sample([True, False], 2)):
            switch(on)
            times[on] += train(source, 1)
        differences.append((times[True] - times[False]) / block)  # A block holds one sample.
    switch(True)
    del outbox.take

    wall = train(source, round(seconds * PLAIN_SHARE / step.item()), time.perf_counter)
    # These follow the clock and not the steps, so they are scaled to a step of exactly 10 ms.
    share = STEP / (time.perf_counter() - began)
    in_probe, in_agent = ((after - earlier) * share for after, earlier in zip(beside(), at_first, strict=True))
    figures = {"differences": differences, "probe": in_probe, "agent": in_agent, "step": wall}
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(figures))
    dist.barrier()
    dist.destroy_process_group()


def main() -> int:
    import rig

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=400)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = [
            "rankcall",
            "torchrun",
            f"--nproc_per_node={RANKS}",
            os.path.abspath(__file__),
            "--rank",
            str(seconds),
        ]
        env = {**os.environ, "OMP_NUM_THREADS": "1", "RANKCALL_RUN_DIR": str(folder / "run")}
        subprocess.run(command, cwd=folder, env=env, check=True)
        ranks = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(RANKS)]
        findings = json.loads((folder / "run" / "report.json").read_text())["findings"]
    if ended := [each["summary"] for each in findings if each["code"] == "watch-degraded"]:
        sys.exit(f"Not everything was watched: {ended}")
    pairs = [statistics.mean(pair) for pair in zip(*(rank["differences"] for rank in ranks), strict=True)]
    parts = {
        "hooks in the training thread": statistics.mean(pairs),
        "the probe's thread": statistics.mean(rank["probe"] for rank in ranks),
        "this rank's share of the agent and its helpers": ranks[0]["agent"] / RANKS,
    }
    for part, cost in parts.items():
        print(f"{cost * 1e6:7.1f} µs a step: {part}")
    share, error = sum(parts.values()) / STEP, statistics.stdev(pairs) / len(pairs) ** 0.5 / STEP
    method = f"standard error {error:.2%} over {len(pairs)} blocks; the steps took {ranks[0]['step'] * 1000:.1f} ms"
    figure = f"all watching costs {share:.2%} of a step of 10 ms ({method}; at most 1%, with two errors added)"
    return int(not rig.verdict(figure, share + 2 * error <= TARGET))


if __name__ == "__main__":
    sys.exit(job(float(sys.argv[2])) if sys.argv[1:2] == ["--rank"] else main())
