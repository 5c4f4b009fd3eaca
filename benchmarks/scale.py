"""How the coordinator scales: real agents in namespaces, and simulated jobs of up to 16,384 ranks.

    python benchmarks/scale.py [--agents 128]

The real agents need root. Exits 1 if their check fails, or if a verdict is wrong or takes a second.
"""

import argparse
import json
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import psutil
from rig import cluster, verdict

from rankcall.coordinator.driver import raise_gc_threshold
from rankcall.coordinator.supervisor import Supervisor
from rankcall.model.calls import Call, Frame, GroupView, ThreadView
from rankcall.model.plan import Member, Plan
from rankcall.model.ranks import Progress, RankView
from rankcall.report.terminal import render
from rankcall.wire import link, messages

PER_NODE = 8
WORLDS = [16, 160, 1640, 16384]
C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"


def real_agents(count: int) -> bool:
    """`rankcall check` on every host. The clock starts with the main node, once the others are up and dialling."""
    with tempfile.TemporaryDirectory() as scratch, cluster.cluster(Path(scratch), count) as network:
        main, *workers = network.hosts

        def start(host: cluster.Host):
            flags = f"--cpu --nnodes {count} --node_rank {network.hosts.index(host)} --master_addr {main.address}"
            return host.start(["rankcall", "check", "--run_dir", "run", *flags.split()], "log")

        launchers = [start(host) for host in workers]
        while not all((host.home / "run" / "report.json").exists() for host in workers):
            time.sleep(0.5)
        began, launcher, peak, agreed = time.monotonic(), start(main), 0, None
        watched = psutil.Process(launcher.pid)
        while launcher.poll() is None:
            peak, cpu = max(peak, watched.memory_info().rss), sum(watched.cpu_times()[:2])
            agreed = agreed or ((main.home / "run" / "plan.json").exists() and time.monotonic() - began)
            time.sleep(0.02)
        took = time.monotonic() - began
        statuses = {each.wait() for each in [launcher, *launchers]}
        report = json.loads((main.home / "run" / "report.json").read_text())
    codes = sorted({finding["code"] for finding in report["findings"]})
    unchecked = [row for row in report["checks"] if row["name"] == "Gloo path" and row["result"] != "passed"]
    figure = (
        f"{count} real agents: roll call {agreed or took:.1f} s, with preflight {took:.1f} s; "
        f"main agent {cpu:.1f} s of CPU and {peak / 1e6:.0f} MB; findings: {codes}"
    )
    return verdict(figure, statuses == {0} and bool(report["checks"]) and not unchecked)


def hung_view(rank: int, world: int) -> RankView:
    """One rank is in a gather, and all the others in a barrier."""
    op, line, shapes = ("all_gather", 88, ((1,),)) if rank == 5 else ("barrier", 93, ())
    stack = [Frame(C10D, 3000, op), *(Frame("/work/train.py", line + depth, "train", "step()") for depth in range(6))]
    earlier = [Call(op="all_reduce", number=n, done=True, inputs=((4096,),), dtype="Float") for n in (1202, 1203)]
    calls = [*earlier, Call(op=op, number=1204, inputs=shapes, dtype="Float" if shapes else "", stack=stack)]
    group = GroupView(name="0", backend="gloo", members=((0, world, 1),), issued=1204, calls=calls)
    thread = ThreadView(name="MainThread", stack=stack, inside=op, blocked=True)
    return RankView(rank=rank, host=f"gpu-{rank // PER_NODE}", groups=[group], threads=[thread], stack=stack, moves=7)


def simulate(world: int) -> tuple[float, float, int, messages.Stop]:
    """Feeds a supervisor each node's bytes. Returns the time for one beat of all nodes and for the deciding look."""
    members = [Member(f"gpu-{node}", node * PER_NODE, PER_NODE) for node in range(world // PER_NODE)]
    raise_gc_threshold(world)
    supervisor = Supervisor(Plan(run_id="", members=members, main_port=1), 0, range(len(members)), 0, linger=0)
    beats = [link.pack(messages.Beat(0, [Progress(rank, 7, True) for rank in member.ranks])) for member in members]
    for tick in range(1, 100):
        now, began = tick / 10, time.process_time()
        for node, beat in enumerate(beats):
            supervisor.heard(node, link.unpack(beat[4:]), now)
        sends = supervisor.tick(now)
        beat_time = time.process_time() - began
        answers = [
            (node, link.pack(messages.Views(look.number, [hung_view(rank, world) for rank in members[node].ranks])))
            for node, look in sends
            if isinstance(look, messages.TakeSnapshot)
        ]
        began = time.process_time()
        for node, answer in answers:
            for _, message in supervisor.heard(node, link.unpack(answer[4:]), now):
                if isinstance(message, messages.Stop):
                    return beat_time, time.process_time() - began, sum(len(each) for _, each in answers), message
    raise AssertionError("no verdict")


def simulated(world: int) -> bool:
    beat_time, verdict_time, traffic, stop = simulate(world)
    tracemalloc.start()
    simulate(world)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    figure = (
        f"{world:>6,} ranks: verdict in {verdict_time * 1000:.0f} ms from {traffic / 1e6:.2f} MB of evidence, "
        f"{peak / 1e6:.1f} MB of memory, {len(render(stop.cause).splitlines())} lines; "
        f"a beat of all nodes in {beat_time * 1000:.1f} ms"
    )
    return verdict(figure, verdict_time < 1 and list(stop.cause.ranks) == [5])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", type=int, default=128, help="0 leaves the real agents out")
    agents = parser.parse_args().agents
    return int(not all([*map(simulated, WORLDS), not agents or real_agents(agents)]))


if __name__ == "__main__":
    sys.exit(main())
