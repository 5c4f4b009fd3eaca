"""rankcall installed apart from the training environment, and run outside the checkout."""

import subprocess
import sys

import pytest

from support import ROOT

FAILS = "import torch.distributed as dist\ndist.init_process_group('gloo')\n{}['labels']\n"


def run(*command, cwd, check=True):
    return subprocess.run(command, cwd=cwd, check=check, capture_output=True, text=True)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_installed_rankcall_runs_a_job_on_another_python(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path, cwd=ROOT)
    requirement = next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}")
    run(sys.executable, "-m", "venv", "--without-pip", "own", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", "own/bin/python", "install", "--no-compile", requirement, cwd=tmp_path)
    (tmp_path / "job.py").write_text(FAILS)
    done = run(
        "own/bin/rankcall",
        "torchrun",
        "--run_dir",
        "run",
        "--python",
        sys.executable,
        "job.py",
        cwd=tmp_path,
        check=False,
    )
    assert (done.returncode, "job.py:3" in done.stderr) == (1, True), done.stderr
    assert f"the ranks run on {sys.executable}" in done.stderr
    assert "How it is known" in run("own/bin/rankcall", "explain", "rank-crashed", cwd=tmp_path).stdout
    assert run("own/bin/rankcall", "explain", "run", "--html", "page.html", cwd=tmp_path).returncode == 0
