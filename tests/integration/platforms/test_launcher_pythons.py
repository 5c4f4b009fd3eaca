"""rankcall's wheel on the oldest and the newest Python. The ranks run on the tests' own."""

import os
import subprocess
import sys

import pytest

from integration.platforms import stories

pytestmark = pytest.mark.slow

IMPORTS_ALL = """
import importlib, pkgutil, rankcall
packages = "agent cli collect config coordinator diagnose logs model preflight record remote report selftest wire"
for package in packages.split():
    for module in pkgutil.walk_packages(importlib.import_module(name := "rankcall." + package).__path__, name + "."):
        importlib.import_module(module.name)
"""


def test_launcher_imports_with_its_declared_dependencies_and_no_warning(launcher_bin):
    done = subprocess.run([launcher_bin / "python", "-W", "error", "-c", IMPORTS_ALL], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_two_nodes_name_a_stall_and_a_hang_and_explain_them(launcher_bin, bench):
    env = {"PATH": f"{launcher_bin}{os.pathsep}{os.environ['PATH']}", "RANKCALL_TOKEN": "a shared secret of the test"}
    bench.script(stories.TRAINS + stories.STALLS + stories.HANGS)
    flags = f"--notice_after 1 --python {sys.executable}"
    worker = bench.node(1, flags, env=env)
    worker.finding("main-unreachable")  # Timeouts are where asyncio differs most between these Pythons.
    main = bench.node(0, flags, env=env)
    stories.see_stall_out(bench, main)
    for run in (main, worker):
        stories.see_hang_named(bench, run)
        assert "watch-degraded" not in run.codes
        assert "Warning:" not in run.stderr
    explained = bench.start(f"explain {main.run_dir} --html page.html", env=env)
    assert explained.wait() == 0, explained.stderr
    assert "collective-mismatch" in (bench.folder / "page.html").read_text()


def test_probe_finds_the_line_of_a_crash_on_that_python(launcher_bin, bench):
    bench.script('def step():\n    {}["labels"]\nstep() if RANK == 1 else hold()\n')
    env = {"PATH": f"{launcher_bin}{os.pathsep}{os.environ['PATH']}"}
    run = bench.start(f"torchrun --nproc_per_node 2 --python {launcher_bin / 'python'} job.py", env=env)
    stories.see_crash_named(bench, run)
