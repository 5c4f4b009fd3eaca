"""Runs a job of several NCCL ranks on one GPU.

NCCL refuses two ranks on one device only if they also have the same host id. So each rank is a node of its own on
loopback, with its own NCCL_HOSTID, and NCCL connects the ranks through sockets. Each has LOCAL_RANK=0, so unedited
Trainer and DeepSpeed scripts run too. This tests torch's NCCL backend, and not NVLink, shared memory or RDMA.
"""

import contextlib
import os
import random
import shlex
import socket
import sys
import time
from pathlib import Path

import psutil

from support.launching import Run

JOBS = Path(__file__).parent / "jobs"
TIMEOUT = 150  # Seconds for a healthy job, and for a faulty one to get as far as its fault.
# Below the kernel's ephemeral ports, many of which NCCL takes for the jobs that run beside this one.
PORTS = range(20000, 28000)
TORCHRUN = "--nnodes {nodes} --node_rank {node} --nproc_per_node 1 --master_addr 127.0.0.1 --master_port {port}"
ACCELERATE = (
    "--num_machines {nodes} --machine_rank {node} --num_processes {nodes} "
    "--main_process_ip 127.0.0.1 --main_process_port {port}"
)
COMMANDS = {
    "torchrun": f"rankcall torchrun {TORCHRUN}",
    "accelerate": f"rankcall accelerate launch {ACCELERATE}",
    "test": f"rankcall test {ACCELERATE}",
    "unwatched": f"{shlex.quote(sys.executable)} -m torch.distributed.run {TORCHRUN}",
}


def on_cpu():
    return os.environ.get("LAB_DEVICE") == "cpu"


def unused_port():
    while True:
        with contextlib.suppress(OSError), socket.create_server(("", port := random.SystemRandom().choice(PORTS))):
            return port


class Job:
    """One launcher for each rank. `folder` gets each node's output and run folder, and is the ranks' LAB_DIR."""

    def __init__(self, folder, launcher, arguments, nodes, env):
        self.folder, self.nodes, port = folder, [], unused_port()
        folder.mkdir(parents=True)
        shared = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
        shared |= {"LAB_DIR": str(folder), "RANKCALL_KEEP_DUMPS": "1"}
        for node in range(nodes):
            command = shlex.split(COMMANDS[launcher].format(nodes=nodes, node=node, port=port)) + arguments
            self.nodes.append(Run(folder, f"node{node}", command, {**shared, "NCCL_HOSTID": f"node{node}", **env}))

    @property
    def statuses(self):
        """None for a launcher that still runs."""
        return [node.process.poll() for node in self.nodes]

    @property
    def stdout(self):
        return "".join(node.stdout for node in self.nodes)

    @property
    def output(self):
        """The end of what each node printed, for a failed test's message."""
        tails = ["\n".join(node.stderr.splitlines()[-25:]) for node in self.nodes]
        return "\n".join(f"--- node {node} ---\n{tail}" for node, tail in enumerate(tails))

    def wait(self):
        deadline = time.monotonic() + TIMEOUT
        while None in self.statuses and time.monotonic() < deadline:
            time.sleep(0.1)
        assert set(self.statuses) == {0}, f"the launchers' statuses are {self.statuses}\n{self.output}"
        return self

    def close(self):
        """Ends what still runs. The launchers get SIGTERM first, so that they complete their run folders."""
        launchers = [node.process for node in self.nodes if node.process.poll() is None]
        family = []
        for launcher in launchers:
            with contextlib.suppress(psutil.Error):
                family += [process := psutil.Process(launcher.pid), *process.children(recursive=True)]
            launcher.terminate()
        for process in psutil.wait_procs(family, timeout=4)[1]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        for launcher in launchers:
            launcher.wait()
