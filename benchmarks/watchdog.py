"""The watchdog's times and costs: how soon it names a hang, its CPU beside torchrun's, and its memory.

Usage: python benchmarks/watchdog.py [times] [cpu] [memory] [start] [scale] [--collectives N] [--steps N] [--rounds N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import rig  # First: it puts tests/ on the path.

from rankcall.agent.monitor.hub import BOOT
from rankcall.coordinator.watchdog import Watchdog
from rankcall.model.request import Policy

from support.hangs.snapshots import job, rank

PRELUDE = """
import os, pathlib, queue, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank = dist.get_rank()
def mark(name):
    pathlib.Path(name).touch()
def until(name):
    while not os.path.exists(name):
        time.sleep(0.01)
dist.barrier()
"""
# Before each fault, since ranks that move are watched less closely.
MOVING = "for _ in range(300):\n    dist.barrier(), time.sleep(0.01)\n"
# The code, the seconds allowed, and what rank 1 does while rank 0 is in a barrier.
FAULTS = {
    "different collectives": ("collective-mismatch", 3, "dist.all_reduce(torch.ones(1))"),
    "a cycle": ("collective-mismatch", 3, "dist.recv(torch.ones(1), 0)"),
    "a rank that left": ("rank-left-early", 3, "raise SystemExit"),
    "an idle rank": ("rank-stuck", 10, "queue.Queue().get()"),
    "a stopped rank": ("rank-frozen", 10, "os.kill(os.getpid(), 19)"),
    "a working rank": ("rank-busy", 32, "while True: pass"),
}
STEPS = """
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4))))
def steps(count):
    for _ in range(count):
        model(torch.ones(8, 64)).sum().backward()
        dist.all_reduce(torch.ones(1))
steps(1100)  # The recorder's ring fills.
os.mkfifo(f"go{{rank}}"); os.mkfifo(f"done{{rank}}"); mark(f"warm{{rank}}")
go, done = open(f"go{{rank}}", "rb", 0), open(f"done{{rank}}", "wb", 0)
while go.read(1):
    steps({count})
    done.write(b".")
"""
TURN = 100  # Steps, which take about a third of a second.
COLLECTIVES = """
one = torch.zeros(1)
for part in range(10):
    for _ in range({count} // 10):
        dist.all_reduce(one)
    (dist.send if rank else dist.recv)(one, 1 - rank, tag=part)
    time.sleep(2 * rank)  # Long enough to be looked at.
    dist.barrier()
    mark(f"part{{part}}-{{rank}}"); until(f"read{{part}}")
"""


@contextmanager
def launched(source: str, *prefix: str) -> Iterator[tuple[Path, psutil.Popen]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job.py").write_text(PRELUDE + source)
        env = {**os.environ, "OMP_NUM_THREADS": "1", "RANKCALL_RUN_DIR": str(folder / "run")}
        command = [*prefix, "torchrun", "--standalone", "--nproc-per-node=2", "job.py"]
        launcher = psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            yield folder, launcher
        finally:
            for process in family(launcher) if launcher.poll() is None else ():
                with suppress(psutil.NoSuchProcess):  # A proven hang is ending by itself.
                    process.kill()
            launcher.wait()


def family(launcher: psutil.Process) -> list[psutil.Process]:
    return [launcher, *launcher.children(recursive=True)]


def wait_for(launcher: psutil.Popen, *paths: Path) -> None:
    while not all(path.exists() for path in paths):
        if launcher.poll() is not None:
            sys.exit(f"The job ended with status {launcher.returncode} before {paths[0].name}.")
        time.sleep(0.05)


def times(_: argparse.Namespace) -> Iterator[bool]:
    for name, (code, allowed, action) in FAULTS.items():
        source = f"{MOVING}if rank:\n    mark('fault')\n    {action}\ndist.barrier()"
        with launched(source, "rankcall") as (folder, launcher):
            wait_for(launcher, folder / "fault", report := folder / "run" / "report.json")
            began = (folder / "fault").stat().st_mtime
            while time.time() - began < 60 and all(
                f["code"] != code for f in json.loads(report.read_text())["findings"]
            ):
                time.sleep(0.02)
            seconds = time.time() - began
        yield rig.verdict(f"{name}: {code} after {seconds:.1f} s (at most {allowed} s)", seconds <= allowed)


class Stepper:
    """A job of short steps that trains only when it is given a turn."""

    def __init__(self, stack: ExitStack, *prefix: str) -> None:
        folder, launcher = stack.enter_context(launched(STEPS.format(count=TURN), *prefix))
        wait_for(launcher, folder / "warm0", folder / "warm1")
        self.go = [stack.enter_context(open(folder / f"go{rank}", "wb", 0)) for rank in (0, 1)]  # noqa: SIM115
        self.done = [stack.enter_context(open(folder / f"done{rank}", "rb", 0)) for rank in (0, 1)]  # noqa: SIM115
        self.processes = family(launcher)

    def take_turn(self) -> None:
        for pipe in self.go:
            pipe.write(b".")
        if not all(pipe.read(1) for pipe in self.done):
            sys.exit("The job ended in the middle of its steps.")

    def cpu(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in self.processes)


def cpu_ratio(steps: int, ours_first: bool) -> float:
    """The CPU time of all processes under rankcall, over that under torchrun.

    A shared machine's speed drifts by a tenth within a minute, so both jobs are alive at once and take short turns.
    What a launcher spends during the other job's turns counts too.
    """
    with ExitStack() as stack:
        prefixes = [["rankcall"], []] if ours_first else [[], ["rankcall"]]
        steppers = [Stepper(stack, *prefix) for prefix in prefixes]
        before = [stepper.cpu() for stepper in steppers]
        for _ in range(steps // TURN):
            for stepper in steppers:
                stepper.take_turn()
        first, second = (stepper.cpu() - earlier for stepper, earlier in zip(steppers, before, strict=True))
    return first / second if ours_first else second / first


def cpu(options: argparse.Namespace) -> Iterator[bool]:
    ratios = [cpu_ratio(options.steps, ours_first=number % 2 == 0) for number in range(options.rounds)]
    mean, error = statistics.mean(ratios), statistics.stdev(ratios) / len(ratios) ** 0.5
    spread = f"standard error {error:.3f}; {min(ratios):.3f} to {max(ratios):.3f} over {len(ratios)} rounds"
    yield rig.verdict(f"CPU for short steps: {mean:.3f} of torchrun's ({spread}; at most 1.01)", mean <= 1.01)


def memory(options: argparse.Namespace) -> Iterator[bool]:
    sizes = []
    with launched(COLLECTIVES.format(count=options.collectives), "rankcall") as (folder, launcher):
        for part in range(10):
            wait_for(launcher, folder / f"part{part}-0", folder / f"part{part}-1")
            ranks = [process for process in family(launcher) if "job.py" in process.cmdline() and process != launcher]
            sizes.append([launcher.memory_info().rss, max(process.memory_info().rss for process in ranks)])
            (folder / f"read{part}").touch()
    for index, name in enumerate(["the agent", "a rank with its probe"]):
        first, last = sizes[2][index] / 2**20, sizes[-1][index] / 2**20
        figure = f"{name}: {first:.1f} MB after 30% of {options.collectives:,} collectives, {last:.1f} MB at the end"
        yield rig.verdict(f"{figure} (at most 2 MB more)", last - first <= 2)


def start(_: argparse.Namespace) -> Iterator[bool]:
    def once(env: dict[str, str]) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], env={**os.environ, **env}, check=True)
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        probed = {"PYTHONPATH": BOOT, "RANKCALL_PROBE": folder, "RANK": "0", "LOCAL_RANK": "0"}
        with_probe, without = map(min, zip(*((once(probed), once({})) for _ in range(40)), strict=True))
    added = (with_probe - without) * 1000
    yield rig.verdict(
        f"the probe adds {added:.1f} ms to a Python's {without * 1000:.1f} ms start (at most 3 ms)", added <= 3
    )


def scale(_: argparse.Namespace) -> Iterator[bool]:
    world = 16_384
    for name, culprit in {"a mismatch": {"op": "all_gather"}, "a stuck rank": {}}.items():
        progress, snapshot = job(*(rank(n, world, **(culprit if n == 77 else {"op": "barrier"})) for n in range(world)))
        watchdog = Watchdog(Policy(hang_timeout=2))
        watchdog.heard(progress, 0)
        watchdog.judge(snapshot, 1.5)
        began = time.perf_counter()
        [cause] = watchdog.judge(snapshot, 2)
        seconds = time.perf_counter() - began
        figure = f"the verdict on {name} among {world:,} ranks takes {seconds:.2f} s (at most 1 s)"
        yield rig.verdict(figure, seconds <= 1 and cause.ranks == [77])


def main() -> int:
    parts = {part.__name__: part for part in (times, cpu, memory, start, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--collectives", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=4000)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    return int(not all([met for name in options.parts or parts for met in parts[name](options)]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
