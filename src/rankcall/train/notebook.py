"""Runs a function of a notebook on several ranks, under the launcher and its watchdog.

The ranks are fresh processes that get the function by cloudpickle. Nothing is forked, so the notebook may already
have used CUDA or made an `Accelerator`.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from rankcall.train import environment, unsupported
from rankcall.train.availability import require
from rankcall.train.settings.enums import PrecisionType


def notebook_launcher(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str = "no",
    use_port: str | int | None = None,
    master_addr: str = "127.0.0.1",
    node_rank: int = 0,
    num_nodes: int = 1,
    rdzv_backend: str = "static",
    rdzv_endpoint: str = "",
    rdzv_conf: Mapping[str, Any] | None = None,
    rdzv_id: str = "none",
    max_restarts: int = 0,
    monitor_interval: float = 0.1,
    log_line_prefix_template: None = None,
) -> None:
    """Call `function(*args)` on `num_processes` ranks of this node, by default one for each GPU."""
    if log_line_prefix_template is not None:
        unsupported.refuse("`log_line_prefix_template`", "Use rankcall.logging, which names the rank.")
    variables = {"ACCELERATE_MIXED_PRECISION": PrecisionType(mixed_precision).value}
    ranks = num_processes or max(1, torch.accelerator.device_count())
    if ranks == num_nodes == 1:
        with environment.patch_environment(**variables):
            function(*args)
        return
    flags = {
        "nproc-per-node": ranks,
        "nnodes": num_nodes,
        "max-restarts": max_restarts,
        "monitor-interval": monitor_interval,
        "master-port": use_port,
        "rdzv-endpoint": rdzv_endpoint or None,
        "rdzv-conf": ",".join(f"{key}={value}" for key, value in (rdzv_conf or {}).items()) or None,
        "rdzv-id": None if rdzv_id == "none" else rdzv_id,
        "rdzv-backend": None if rdzv_backend == "static" else rdzv_backend,
    }
    if num_nodes > 1:
        flags |= {"node-rank": node_rank, "master-addr": master_addr}
    _launch(function, args, [f"--{name}={value}" for name, value in flags.items() if value is not None], variables)


def debug_launcher(function: Callable[..., Any], args: Sequence[Any] = (), num_processes: int = 2) -> None:
    """The same on CPU ranks, whatever devices the machine has."""
    variables = {"ACCELERATE_USE_CPU": "true", "ACCELERATE_MIXED_PRECISION": "no"}
    _launch(function, args, [f"--nproc-per-node={num_processes}"], variables)


def _launch(function: Callable[..., Any], args: Sequence[Any], flags: list[str], variables: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory(prefix="rankcall-") as private:
        call = Path(private) / "call.pickle"
        call.write_bytes(pickle.dumps(sys.path) + require("cloudpickle", "notebook_launcher").dumps((function, args)))
        # The file travels in a variable: the nodes of a job compare their command lines.
        variables |= {"NOTEBOOK_LAUNCHER_CALL": str(call), "RANKCALL_PYTHON": sys.executable, "PYTHONUNBUFFERED": "1"}
        status, ending = _relay([sys.executable, "-m", "rankcall", "torchrun", *flags, "-m", __name__], variables)
    if status != 0:
        raise RuntimeError(f"The job failed with status {status}. Its output ended:\n{ending}")


def _relay(command: list[str], variables: dict[str, str]) -> tuple[int, str]:
    """Run the launcher and copy its output to `sys.stdout`, which is what a notebook shows."""
    ending = ""
    # Its own session: Jupyter interrupts the kernel's whole process group, and the launcher should hear it once.
    with subprocess.Popen(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    ) as launcher:
        assert launcher.stdout is not None
        try:
            for text in io.TextIOWrapper(launcher.stdout, "utf-8", errors="replace", newline=""):
                print(text, end="", flush=True)
                ending = (ending + text)[-2000:]
        except BaseException:
            launcher.send_signal(signal.SIGINT)
            launcher.communicate()
            raise
    return launcher.returncode, ending


def _run_rank() -> None:
    with open(os.environ["NOTEBOOK_LAUNCHER_CALL"], "rb") as call:
        sys.path[:] = pickle.load(call)  # The function may refer to modules that the notebook found there.
        function, args = pickle.load(call)
    function(*args)


if __name__ == "__main__":
    _run_rank()
