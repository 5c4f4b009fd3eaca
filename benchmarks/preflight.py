"""What preflight adds to a healthy launch, and how soon it warns of a broken path.

    python benchmarks/preflight.py

Needs root, for its test hosts. Exits 1 if a target is missed.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from rig import cluster, judge, scenarios, trial, verdict

PAIRS = 11
FAULTS = ["only-main-port-open", "interface-set-to-loopback", "switch-drops-jumbo-frames"]


def launch(hosts, flags):
    """Seconds until every launcher has ended, with ranks that do nothing."""
    shape = f"--nnodes {len(hosts)} --master_addr {hosts[0].address} --master_port {trial.PORT} {flags}"
    began = time.perf_counter()
    launchers = [
        host.start(f"rankcall torchrun --node_rank {node} {shape} empty.py".split(), "launcher.log")
        for node, host in enumerate(hosts)
    ]
    if any(launcher.wait() for launcher in launchers):
        sys.exit((hosts[0].home / "launcher.log").read_text())
    return time.perf_counter() - began


def cost(nodes):
    with tempfile.TemporaryDirectory() as folder, cluster.cluster(Path(folder), nodes) as network:
        for host in network.hosts:
            (host.home / "empty.py").touch()
        pairs = [(launch(network.hosts, ""), launch(network.hosts, "--no_preflight")) for _ in range(PAIRS)]
    checked, bare = map(statistics.median, zip(*pairs, strict=True))
    figure = f"preflight adds {checked - bare:.3f} s on {nodes} node(s): {checked:.3f} s against {bare:.3f} s"
    return verdict(f"{figure} (target: 0.3 s)", checked - bare <= 0.3)


def warning(name):
    scenario = next(scenario for scenario in scenarios.SCENARIOS if scenario.name == name)
    with tempfile.TemporaryDirectory() as folder:
        seconds = judge.seconds_to_name(trial.run(scenario, "rankcall", Path(folder), 60))
    if seconds is None:
        return verdict(f"{name}: never named", False)
    return verdict(
        f"{name}: {scenario.error} on every node {seconds:.1f} s after the launch (target: 5 s)", seconds <= 5
    )


if __name__ == "__main__":
    sys.exit(not all([cost(1), cost(2), *map(warning, FAULTS)]))
