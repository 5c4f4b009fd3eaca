"""Runs the lab's watchdog scenarios with the ranks on other releases of torch, and prints a table of the results.

    python tests/torch_releases.py 2.9 2.16                      # every watchdog scenario, on two releases
    python tests/torch_releases.py 2.9 --only shapes-differ      # some scenarios
    python tests/torch_releases.py 2.9 --build-only              # print the interpreter's path, and run nothing

Each release gets an environment of its own, which is built once and then reused. It is conda-forge's CPU build (1.5 GB)
where micromamba is installed and conda-forge has the release, and otherwise PyPI's build (up to 6 GB). Only the ranks
run in it: the launcher is the one beside this Python. The scenarios need root, iproute2 and nftables.
"""

import argparse
import dataclasses
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from support.lab import judge, trial
from support.lab.scenarios import SCENARIOS

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankcall-tests")
BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
WATCHDOG = [scenario.name for scenario in SCENARIOS if scenario.stage == "watchdog"]
TIMEOUT = 120  # Seconds after the fault. How soon a cause is named is measured by benchmarks/watchdog.py.
UV = [sys.executable, "-m", "uv", "--quiet"]


def from_conda_forge(release, folder):
    """Returns whether it built the environment."""
    if not shutil.which("micromamba"):
        return False
    packages = [f"pytorch={release}.*=cpu_generic*", "python>=3.10,<3.14", "numpy"]
    create = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--override-channels", "--channel", "conda-forge"]
    return subprocess.run([*create, "--prefix", folder, *packages], stdout=sys.stderr).returncode == 0


def from_pypi(release, folder):
    subprocess.run([*UV, "venv", "--clear", "--python", sys.executable, folder], check=True)
    install(folder, [f"torch=={release}.*", "numpy"])


def install(folder, packages):
    subprocess.run([*UV, "pip", "install", "--python", folder / "bin/python", *packages], check=True)


def environment(release, cache, packages=()):
    """Builds the environment of a release unless it is there. Returns its interpreter and torch's full version."""
    folder = cache / f"torch-{release}"
    python, built = folder / "bin/python", folder / "torch-version"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / f"torch-{release}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            print(f"Building an environment for torch {release} in {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)  # What an interrupted build left.
            if not from_conda_forge(release, folder):
                print(f"No build of torch {release} came from conda-forge, so PyPI's is used.", file=sys.stderr)
                from_pypi(release, folder)
            # The lab's ranks share this environment, so the first import also compiles torch's modules for them.
            env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
            ask = "import torch, torch._dynamo; print(torch.__version__)"
            built.write_text(subprocess.check_output([python, "-c", ask], env=env, text=True).strip())
        if packages:
            install(folder, packages)
    return python, built.read_text()


def run_scenario(name, python, folder):
    """What fell short. The lab names its hosts after the process, so each process runs one scenario at a time."""
    scenario = BY_NAME[name]
    scenario = dataclasses.replace(scenario, env={**scenario.env, "RANKCALL_PYTHON": str(python)}, within=TIMEOUT)
    shutil.rmtree(folder, ignore_errors=True)
    shortfalls = "; ".join(judge.shortfalls(trial.run(scenario, "rankcall", folder, cap=TIMEOUT)))
    print(f"{folder.parent.name} {name}: {shortfalls or 'passed'}", file=sys.stderr)
    return shortfalls


def table(names, columns):
    yield f"| Scenario | {' | '.join(columns)} |"
    yield "|---" * (len(columns) + 1) + "|"
    for row, name in enumerate(names):
        yield f"| {name} | {' | '.join(results[row] or 'passed' for results in columns.values())} |"


def release_number(text):
    if not all(part.isdigit() for part in text.split(".")) or "." not in text:
        raise argparse.ArgumentTypeError(f"'{text}' is not a release of torch, such as 2.9")
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("releases", nargs="+", type=release_number, metavar="RELEASE")
    parser.add_argument("--only", nargs="+", choices=BY_NAME, default=WATCHDOG, metavar="SCENARIO")
    parser.add_argument("--at-once", type=int, default=2, help="scenarios that run side by side (default: 2)")
    parser.add_argument("--build-only", action="store_true")
    parser.add_argument("--install", nargs="+", default=[], metavar="PACKAGE", help="add these to each environment")
    parser.add_argument("--cache", type=Path, default=CACHE, help=f"where the environments are kept (default: {CACHE})")
    parser.add_argument("--keep", type=Path, help="a folder for each scenario's output and run folders")
    options = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    columns = {}
    with tempfile.TemporaryDirectory() as temporary, ProcessPoolExecutor(options.at_once) as pool:
        for release in options.releases:
            try:
                python, version = environment(release, options.cache.resolve(), options.install)
            except subprocess.CalledProcessError:
                sys.exit(f"The environment for torch {release} could not be built. The installer's error is above.")
            if options.build_only:
                print(python, flush=True)
                continue
            kept = (options.keep or Path(temporary)).resolve() / release
            runs = [pool.submit(run_scenario, name, python, kept / name) for name in options.only]
            columns[version] = [run.result() for run in runs]
    if columns:
        print(*table(options.only, columns), sep="\n")
    return int(any(any(results) for results in columns.values()))


if __name__ == "__main__":
    sys.exit(main())
