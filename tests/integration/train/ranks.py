"""Starts the scripts in jobs/ as real ranks on Gloo, without the launcher."""

import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from support import ROOT

JOBS = Path(__file__).parent / "jobs"
EXAMPLES = ROOT / "examples"
REDIRECT = JOBS / "redirect.py"


@dataclass
class Outcome:
    codes: list[int]
    outputs: list[str]

    @property
    def text(self):
        return "\n".join(f"--- rank {rank} ---\n{output[-6000:]}" for rank, output in enumerate(self.outputs))


def clean_environment():
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ACCELERATE_", "FSDP_"))}
    return inherited | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}


def run(folder, size, *command, env=None, node_folders=None, check=True, timeout=500):
    """Run `python *command` on `size` ranks, or with no launcher's variables if `size` is None.

    With `node_folders`, each rank is a node of its own, working in its own folder.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    processes, logs = [], [Path(folder) / f"rank{rank}.log" for rank in range(size or 1)]
    try:
        for rank, log in enumerate(logs):
            seat = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            seat |= {"LOCAL_RANK": 0 if node_folders else rank, "LOCAL_WORLD_SIZE": 1 if node_folders else size}
            # NCCL lets ranks share a GPU if it takes them for different hosts.
            seat |= {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo"} if node_folders else {}
            variables = {"ACCELERATE_USE_CPU": "true"} | (seat if size else {}) | (env or {})
            with log.open("w") as output:
                processes.append(
                    subprocess.Popen(
                        [sys.executable, *map(str, command)],
                        env=clean_environment() | {name: str(value) for name, value in variables.items()},
                        cwd=node_folders[rank] if node_folders else folder,
                        stdout=output,
                        stderr=subprocess.STDOUT,
                    )
                )
        deadline = time.monotonic() + timeout
        while None in (codes := [process.poll() for process in processes]) and time.monotonic() < deadline:
            if any(codes):  # The others get a moment to fail in their own words.
                deadline = min(deadline, time.monotonic() + 10)
            time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
    outcome = Outcome([process.wait() for process in processes], [log.read_text() for log in logs])
    assert not check or not any(outcome.codes), outcome.text
    return outcome


def checks_in(script):
    """The names of a job's `check_*` functions. One job runs them all, since starting ranks is what takes time."""
    return re.findall(r"^def check_(\w+)", (JOBS / script).read_text(), re.MULTILINE)


def assert_passed(outcome, name):
    assert all(f"passed: {name}\n" in output for output in outcome.outputs), outcome.text
