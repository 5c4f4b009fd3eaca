import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.lab.cluster import cluster
from support.launching import Bench
from support.marks import pytest_runtest_call  # noqa: F401

# Tests run the `rankcall`, `torchrun` and `python` of the environment that runs pytest.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

# A shell's background job ignores SIGINT, nohup ignores SIGHUP, and the launchers under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)


@functools.cache
def can_build_hosts():
    tools = all(map(shutil.which, ["ip", "nft", "unshare"]))
    return tools and os.geteuid() == 0 and subprocess.run(["unshare", "--net", "--mount", "true"]).returncode == 0


@functools.cache
def has_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("netns") and not can_build_hosts():
        pytest.skip("needs root, iproute2 and nftables")
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def private_state(tmp_path_factory, monkeypatch):
    """Keeps run folders out of the developer's own state folder."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.getbasetemp() / "state"))


@pytest.fixture
def hosts(tmp_path):
    """`hosts(n)` builds a lab.cluster.Cluster of n hosts, which lasts until the test ends."""
    with contextlib.ExitStack() as undo:
        yield lambda size: undo.enter_context(cluster(tmp_path, size))


@pytest.fixture
def bench(tmp_path):
    """Starts real launchers on this host, and ends those that the test leaves running."""
    with contextlib.closing(Bench(tmp_path)) as opened:
        yield opened
