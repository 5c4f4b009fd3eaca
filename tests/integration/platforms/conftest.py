"""Finds or builds the environments that users have. docs/platforms.md names the variables that choose them."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from support import ROOT
from support.launching import Bench

HERE = Path(__file__).parent
OLDEST_LAUNCHER = (3, 10)
OLD_RANKS = ["python=3.8", "pytorch=2.1.*=cpu_generic*", "numpy", "pip"]
OLD_ACCELERATE = "accelerate==0.26.1"


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


def must(*command):
    done = run(*command)
    assert done.returncode == 0, done.stdout + done.stderr


def pythons_by_version():
    on_path = [shutil.which(f"python3.{minor}") for minor in range(10, 30)]
    named = os.environ.get("TEST_PYTHONS", "").split(os.pathsep)
    # A pyenv shim exists for every installed version, and fails for those that are not selected.
    answers = {
        python: run(python, "-c", "import sys; print(*sys.version_info[:2])") for python in on_path + named if python
    }
    return {tuple(map(int, done.stdout.split())): python for python, done in answers.items() if done.returncode == 0}


@pytest.fixture(scope="session", params=["oldest", "newest"])
def launcher_bin(request, tmp_path_factory):
    """The `bin` of a new environment that holds rankcall's wheel and its dependencies, and no torch."""
    pythons = pythons_by_version()
    version = OLDEST_LAUNCHER if request.param == "oldest" else max(pythons, default=None)
    if version not in pythons or (request.param == "newest" and version < sys.version_info[:2]):
        pytest.skip(f"needs the {request.param} supported Python, on PATH as python3.N or in TEST_PYTHONS")
    folder = tmp_path_factory.mktemp(request.param)
    must(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT)
    must(pythons[version], "-m", "venv", folder)  # With its own pip: ours may be too old for that Python.
    install = ["install", "--no-compile", "--only-binary=:all:", *folder.glob("*.whl")]  # Few users have compilers.
    must(folder / "bin/python", "-m", "pip", "--disable-pip-version-check", *install)
    return folder / "bin"


@pytest.fixture(scope="session")
def old_python():
    """Python 3.8 with an old torch and an old Accelerate. It is built once, and kept in the user's cache folder."""
    if python := os.environ.get("TEST_OLD_PYTHON"):
        return python
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankcall-tests", "python3.8-torch2.1")
    if not (folder / "bin/accelerate").exists():
        if not shutil.which("micromamba"):
            pytest.skip("needs micromamba to build an old environment, or TEST_OLD_PYTHON")
        must(
            "micromamba", "create", "--yes", "--prefix", folder, "--override-channels", "-c", "conda-forge", *OLD_RANKS
        )
        must(folder / "bin/python", "-m", "pip", "install", OLD_ACCELERATE)
    return str(folder / "bin/python")


@pytest.fixture
def user_bench():
    """A Bench, and the options with which `start` runs rankcall as a user with no root, no ptrace and no py-spy."""
    if sys.platform != "linux":
        pytest.skip("forbids ptrace by seccomp, which only Linux has")
    prefix = [sys.executable, str(HERE / "unprivileged.py")]
    # Root's own Python may lie in a home that nobody else can enter. The system's will do, if it is of that version.
    candidates = [sys.executable, f"/usr/bin/python{sysconfig.get_python_version()}"]
    packages = sysconfig.get_path("purelib")
    python = next(
        (one for one in candidates if run(*prefix, one, "-c", f"import os; os.listdir({packages!r})").returncode == 0),
        None,
    )
    if python is None:
        pytest.skip(f"an ordinary user can run none of {candidates}, or cannot read {packages}")
    with tempfile.TemporaryDirectory() as name, closing(Bench(home := Path(name))) as bench:
        home.chmod(0o777)
        shutil.copytree(ROOT / "src/rankcall", home / "lib/rankcall")
        (program := home / "bin/rankcall").parent.mkdir()
        program.write_text(f"#!{python}\nfrom rankcall.cli.main import main\nraise SystemExit(main())\n")
        program.chmod(0o755)
        env = {"HOME": name, "XDG_STATE_HOME": name, "TMPDIR": name, "PATH": f"{program.parent}:/usr/bin:/bin"}
        yield bench, {"prefix": prefix, "env": {**env, "PYTHONPATH": f"{home / 'lib'}:{packages}"}}
