"""Runs healthy jobs under pressure, and counts those that rankcall stops or accuses.

    python benchmarks/soak.py FOLDER [--jobs 6] [--seed 0] [--spare_memory 2] [--once] [--kinds KIND ...]

Each job has two hosts of its own, joined by a link with delay, jitter and loss. The jobs are each other's CPU
pressure, and one more process holds all memory but --spare_memory GiB. Results go to FOLDER/results.jsonl as they
come, and the same command goes on from there. The folder of a run that was stopped or accused is kept.

Needs root, and Debian's iproute2, nftables, vde-switch, vde-wirefilter and g++. Exits 1 unless every run is clean.
"""

import argparse
import contextlib
import json
import mmap
import multiprocessing
import os
import random
import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import psutil

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

from support.lab import judge, trial  # noqa: E402
from support.lab.cluster import Cluster, cluster, ip  # noqa: E402

# How often each function of soak_jobs.py runs: the cheap ones most.
KINDS = {
    "ddp": 14, "long_save": 15, "pdb": 13, "fork_loader": 14, "late_node": 11, "slow_start": 11, "spawn_loader": 7,
    "fsdp2": 7, "trainer": 4, "deepspeed": 4, "torch_compile": 4,
    "producer_thread": 12, "listener_thread": 12, "caught_timeout": 12, "hook_exits_zero": 12,
    # Look-alikes of jobs that slow down or stall.
    "evaluates_and_saves": 6, "evaluates_without_optimizer": 6, "all_download": 5, "all_wait_for_children": 5,
    # Look-alikes of jobs that train wrongly, from tests/support/training/healthy.py.
    "local_sgd": 2, "post_local_sgd": 2, "zero_redundancy_optimizer": 2, "optimizer_sharded_by_hand": 2,
    "tensor_parallel": 2, "pipeline_parallel": 2, "experts": 2, "gan": 2, "lora": 2, "ema_on_the_main_rank": 2,
    "fp16": 2, "accumulation_and_validation": 2, "fsdp2_with_replicas": 2,
}  # fmt: skip
# What may truly be said of a healthy job. Any other code is an accusation, and so is any error.
NOTICES = {"rank-stuck", "rank-busy", "rank-slow", "node-missing", "main-unreachable", "link-slow"}
LOOK_ALIKES = [HERE.parent / "tests/support/training" / name for name in ("healthy.py", "kit.py")]
ALSO_TRUE = {"caught_timeout": "collective-mismatch"}  # As a warning: its ranks are out of step until the timeout.
TOOLS = ["ip", "nft", "vde_switch", "wirefilter", "g++"]
CAP = 900  # Seconds after which a run counts as hung.
GIB = 1 << 30

TYPIST = """{ until grep -qF '(Pdb)' "$LAB_DIR"/node*/launcher.log; do sleep 1; done
sleep "$SOAK_PAUSE"; echo continue; } | "$@" """
ROUND_TRIP = """import socket, sys, time
def refused():
    began = time.monotonic()
    socket.socket().connect_ex((sys.argv[1], 9))
    return time.monotonic() - began
print(round(1000 * min(refused() for _ in range(3))))"""

Result = dict[str, Any]


class Run(NamedTuple):
    name: str
    kind: str
    pause: int  # Seconds.
    laggard: int
    delay: int  # Milliseconds each way, give or take a third.
    loss: int  # Packets in a thousand, each way.


def plan(seed: int) -> list[Run]:
    rng, runs = random.Random(seed), []
    for kind, count in KINDS.items():
        for number in range(count):
            pause, delay, loss = rng.choice([7, 7, 12, 12, 35]), rng.choice([3, 9, 30]), rng.choice([2, 10, 30])
            runs.append(Run(f"{kind}-{seed}-{number}", kind, pause, rng.randrange(2), delay, loss))
    return rng.sample(runs, len(runs))


@contextlib.contextmanager
def bad_link(network: Cluster, run: Run, folder: Path) -> Iterator[None]:
    """Leads node 1's cable through wirefilter, which unlike netem needs no kernel module."""
    for setting in ("link add detour up type bridge", "link set port1 master detour"):
        ip(f"-n {network.switch} {setting}")
    for tap, bridge in (("near", "detour"), ("far", "fabric")):
        ip(f"-n {network.switch} tuntap add {tap} mode tap")
        ip(f"-n {network.switch} link set {tap} master {bridge} up")
    with contextlib.ExitStack() as undo:
        log = undo.enter_context((folder / "link.log").open("wb"))

        def start(*command: str) -> None:
            inside = ["ip", "netns", "exec", network.switch, *command]  # Both end when their standard input does.
            process = undo.enter_context(subprocess.Popen(inside, stdin=subprocess.PIPE, stdout=log, stderr=log))
            undo.callback(process.kill)

        start("vde_switch", "--hub", "--tap", "near", "--sock", str(folder / "hub"))
        for _ in range(600):
            if (folder / "hub/ctl").exists():
                break
            time.sleep(0.1)
        start("wirefilter", "-v", f"{folder / 'hub'}:tap://far", "-d", f"{run.delay}+{run.delay // 3}")
        for host in network.hosts:
            host.filter_input(f"numgen random mod 1000 < {run.loss} counter drop")
        yield


def on_main_host(network: Cluster, *command: str) -> str:
    return subprocess.check_output(["ip", "netns", "exec", network.hosts[0].namespace, *command], text=True)


def scenario(run: Run, root: Path) -> trial.Scenario:
    env = {
        "SOAK_KIND": run.kind, "SOAK_PAUSE": str(run.pause), "SOAK_RANK": str(run.laggard), "OMP_NUM_THREADS": "1",
        "DS_ACCELERATOR": "cpu", "ACCELERATE_USE_CPU": "true", "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Only the first runs of a kind compile from nothing.
        "TORCH_EXTENSIONS_DIR": str(root / "cache/extensions"),
        "TORCHINDUCTOR_CACHE_DIR": str(root / "cache/inductor"), "TMPDIR": str(root / "cache"),
    }  # fmt: skip
    late = {run.laggard: run.pause} if run.kind == "late_node" else {}
    prefix = ("sh", "-c", TYPIST, "sh") if run.kind == "pdb" else ()
    return trial.Scenario(run.name, "soak", "", job=f"soak_jobs.py {run.kind}", env=env, late=late, prefix=prefix)


def carry_out(run: Run, root: Path) -> Result:
    folder, began, cpu = root / run.name, time.monotonic(), sum(os.times()[:4])
    shutil.rmtree(folder, ignore_errors=True)  # Left by a soak that was interrupted.
    with cluster(folder, 2) as network, bad_link(network, run, folder):
        round_trip = int(on_main_host(network, sys.executable, "-S", "-c", ROUND_TRIP, network.hosts[1].address))
        assert round_trip >= run.delay, f"the link of {run.name} has no delay"
        for host in network.hosts:
            for source in (trial.JOBS / "common.py", HERE / "soak_jobs.py", *LOOK_ALIKES):
                shutil.copy(source, host.home)
        job = trial.Trial(scenario(run, root), folder, network)
        trial.launch(job, "rankcall")
        trial.watch(job, CAP)
        dropped = int(re.findall(r"packets (\d+)", on_main_host(network, "nft", "list", "ruleset"))[0])
        available = psutil.virtual_memory().available / GIB
    # Both nodes record a notice; it counts once.
    said = {(one["code"], one["severity"], one["summary"]) for node in (0, 1) for one in job.report(node)["findings"]}
    allowed = {*NOTICES, ALSO_TRUE.get(run.kind)}
    accusations = {finding for finding in said if finding[0] not in allowed or finding[1] == "error"}
    if (outcome := judge.outcome(job)) == "trained" and not accusations:
        shutil.rmtree(folder)
    return run._asdict() | {
        "outcome": outcome,
        "accusations": sorted(accusations),
        "notices": sorted(said - accusations),
        "round_trip_ms": round_trip,
        "packets_dropped_at_main": dropped,
        "available_gib": round(available, 1),
        "seconds": round(time.monotonic() - began),
        "cpu_seconds": round(sum(os.times()[:4]) - cpu),
    }


def hold_memory(spare: float) -> None:
    """Takes and gives back memory as the jobs come and go. If the kernel must kill, it takes this process."""
    Path("/proc/self/oom_score_adj").write_text("1000")
    piece, held, parent = GIB // 16, [], os.getppid()
    while os.getppid() == parent:
        surplus = psutil.virtual_memory().available - spare * GIB
        if surplus > 4 * piece:
            held.append(mmap.mmap(-1, piece, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        elif surplus < 0 and held:
            held.pop().close()
        else:
            time.sleep(0.1)


def table(results: Sequence[Result]) -> Iterator[str]:
    yield "| Kind | Runs | Stopped | Accused | Notices | CPU s a run |\n|---|--:|--:|--:|--:|--:|"
    for kind in [*KINDS, "all"]:
        if rows := [result for result in results if kind in (result["kind"], "all")]:
            stopped = sum(row["outcome"] != "trained" for row in rows)
            accused = sum(bool(row["accusations"]) for row in rows)
            notices, cpu = sum(len(row["notices"]) for row in rows), sum(row["cpu_seconds"] for row in rows)
            yield f"| {kind} | {len(rows)} | {stopped} | {accused} | {notices} | {cpu / len(rows):.0f} |"
    codes = Counter(f"{severity}[{code}]" for result in results for code, severity, _ in result["notices"])
    yield "\nNotices: " + (", ".join(f"{count} {code}" for code, count in codes.most_common()) or "none")
    for measure in ("round_trip_ms", "packets_dropped_at_main", "available_gib"):
        values = [result[measure] for result in results]
        yield f"{measure}: {min(values)} to {max(values)}"


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a short path: sockets are made under it")
    parser.add_argument("--jobs", type=int, default=6, help="how many run at once")
    parser.add_argument("--seed", type=int, default=0, help="another seed adds other runs to the same results")
    parser.add_argument("--spare_memory", type=float, default=2, metavar="GIB")
    parser.add_argument("--once", action="store_true", help="one run of each kind")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS), metavar="KIND")
    options = parser.parse_args()
    if lacking := [tool for tool in TOOLS if not shutil.which(tool)] + ["root"] * (os.geteuid() != 0):
        parser.error(f"it needs {', '.join(lacking)}")
    return options


def main() -> int:
    options = parse_options()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    root = options.folder.resolve()
    (root / "cache").mkdir(parents=True, exist_ok=True)
    (path := root / "results.jsonl").touch()
    results = [json.loads(line) for line in path.read_text().splitlines()]
    done = {result["name"] for result in results}
    runs = [run for run in plan(options.seed) if run.kind in options.kinds and run.name not in done]
    runs = [run for run in runs if run.name.endswith("-0") or not options.once]
    multiprocessing.Process(target=hold_memory, args=[options.spare_memory], daemon=True).start()
    while psutil.virtual_memory().available > (options.spare_memory + 1) * GIB:
        time.sleep(0.5)
    pool = ProcessPoolExecutor(options.jobs)  # Processes, since a lab's namespaces are named after its pid.
    try:
        for future in as_completed([pool.submit(carry_out, run, root) for run in runs]):
            results.append(result := future.result())
            with path.open("a") as file:
                print(json.dumps(result), file=file)
            print(len(results), result["name"], result["outcome"], *result["accusations"], file=sys.stderr)
    finally:
        pool.shutdown(cancel_futures=True)
    print(*table(results), sep="\n")
    kept = [result["name"] for result in results if result["outcome"] != "trained" or result["accusations"]]
    print(*(f"Kept: {root / name}\n" for name in kept), sep="", end="")
    return 1 if kept else 0


if __name__ == "__main__":
    sys.exit(main())
