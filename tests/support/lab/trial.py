"""Runs one scenario under one launcher and records what a user would have seen."""

from __future__ import annotations

import json
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support.lab.cluster import Cluster, Host, cluster

PORT = 29610
JOBS = Path(__file__).parent / "jobs"


@dataclass(frozen=True)
class Scenario:
    name: str
    stage: str
    about: str
    # The set-up.
    job: str = "healthy.py short"
    jobs: Path = JOBS
    nodes: int = 2
    per_node: int = 1
    settings: Mapping[int, Mapping[str, object]] = field(default_factory=dict)
    late: Mapping[int, float] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    prefix: tuple[str, ...] = ()
    c10d: bool = False  # The same torchrun command on every node, with no node rank.
    arrange: Callable[[Cluster], object] | None = None
    strike: Callable[[Trial], object] | None = None  # Called once every rank is training.
    # What must come of it. With no `error`, the job must train.
    error: str = ""  # Accepted codes, separated by spaces.
    warning: str = ""
    culprits: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()  # The nodes at fault; the culprits' by default.
    told: tuple[int, ...] | None = None  # The nodes that must name the cause; all by default.
    dead: tuple[int, ...] = ()  # Nodes whose launcher the scenario kills.
    within: float = 10


@dataclass
class Trial:
    scenario: Scenario
    folder: Path
    cluster: Cluster
    launchers: dict[int, subprocess.Popen[bytes]] = field(default_factory=dict)
    fault_at: float = 0
    named_at: dict[int, float] = field(default_factory=dict)
    ended_at: float = 0
    exits: dict[int, int | None] = field(default_factory=dict)
    orphans: int = 0

    def pid_of_rank(self, rank: int) -> int:
        return int((self.folder / f"training-{rank}").read_text())

    def report(self, node: int) -> dict[str, Any]:
        path = self.cluster.hosts[node].home / "run" / "report.json"
        return json.loads(path.read_text()) if path.exists() else {"outcome": "no report", "findings": []}


def command(launcher: str, scenario: Scenario, node: int, host: Host, main: Host) -> list[str]:
    if scenario.c10d:
        flags = f"--nnodes={scenario.nodes} --nproc_per_node={scenario.per_node} --rdzv_backend=c10d"
        flags += f" --rdzv_endpoint={main.name}:{PORT} {scenario.job}"
        return ["rankcall"] * (launcher == "rankcall") + ["torchrun", *flags.split()]
    given = {
        "machine_rank": node,
        "num_machines": scenario.nodes,
        "main_process_ip": main.address,
        "main_process_port": PORT,
        **scenario.settings.get(node, {}),
    }
    if launcher == "torchrun":
        flags = "--node_rank={machine_rank} --nnodes={num_machines} --master_addr={main_process_ip}"
        flags += f" --master_port={{main_process_port}} --nproc_per_node={scenario.per_node}"
        return ["torchrun", *flags.format(**given).split(), *scenario.job.split()]
    # Without MPI, Accelerate starts several ranks only as MULTI_GPU.
    on_cpu = launcher != "accelerate"
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "MULTI_CPU" if on_cpu else "MULTI_GPU",
        "use_cpu": on_cpu,
        "num_processes": int(str(given["num_machines"])) * scenario.per_node,
        "mixed_precision": "no",
        "rdzv_backend": "static",
        "same_network": True,
        **given,
    }
    (host.home / "config.yaml").write_text("".join(f"{key}: {json.dumps(value)}\n" for key, value in config.items()))
    return [launcher, "launch", "--config_file", "config.yaml", *scenario.job.split()]


def prepare(scenario: Scenario, folder: Path, network: Cluster) -> Trial:
    for host in network.hosts:
        for source in (JOBS / "common.py", scenario.jobs / scenario.job.split()[0]):
            shutil.copyfile(source, host.home / source.name)
    if scenario.arrange:
        scenario.arrange(network)
    return Trial(scenario, folder, network)


def run(scenario: Scenario, launcher: str, folder: Path, cap: float) -> Trial:
    with cluster(folder, scenario.nodes) as network:
        trial = prepare(scenario, folder, network)
        before = {pid for host in network.hosts for pid in host.processes()}
        launch(trial, launcher)
        watch(trial, cap)
        time.sleep(2)
        trial.orphans = len({pid for host in network.hosts for pid in host.processes()} - before)
    return trial


def launch(trial: Trial, launcher: str) -> None:
    scenario, hosts = trial.scenario, trial.cluster.hosts
    began = time.time()
    for node in sorted(range(scenario.nodes), key=lambda node: scenario.late.get(node, 0)):
        time.sleep(max(0, began + scenario.late.get(node, 0) - time.time()))
        host = hosts[node]
        env = {"LAB_DIR": str(trial.folder), "RANKCALL_RUN_DIR": str(host.home / "run"), **scenario.env}
        argv = [*scenario.prefix, *command(launcher, scenario, node, host, hosts[0])]
        trial.launchers[node] = host.start(argv, "launcher.log", env)
    trial.fault_at = time.time()


def watch(trial: Trial, cap: float) -> None:
    scenario, strike = trial.scenario, trial.scenario.strike
    sign, struck = trial.folder / "fault", False
    while True:
        trial.exits = {node: launcher.poll() for node, launcher in trial.launchers.items()}
        if strike and len(list(trial.folder.glob("training-*"))) == scenario.nodes * scenario.per_node:
            sign.touch()
            strike(trial)
            strike = None
        if sign.exists() and not struck:
            struck, trial.fault_at = True, sign.stat().st_mtime
            trial.named_at.clear()
        for node in trial.launchers:
            if any(finding["code"] in scenario.error.split() for finding in trial.report(node)["findings"]):
                trial.named_at.setdefault(node, time.time())
        trial.ended_at = time.time()
        if None not in trial.exits.values() or trial.ended_at > trial.fault_at + cap:
            return
        time.sleep(0.05)
