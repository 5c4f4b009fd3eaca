"""Runs every test that needs a GPU, and prints a summary to send to rankcall's maintainers. One GPU is enough.

    python tests/gpu_summary.py --recordings recordings.tar.xz > summary.md
    python tests/gpu_summary.py -k 'ddp or trainer'      # a part; other arguments go to pytest too

It tests the rankcall of this checkout, which need not be installed. The summary leaves out secrets, IP addresses, and
the names of the host, the user and the home folder. pytest's own output goes to standard error as it is. Exits 0 only
if some test passed and none failed.
"""

import argparse
import getpass
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import psutil

sys.path.insert(1, str(Path(__file__).resolve().parent.parent / "src"))

from rankcall.model.secrets import redact
from rankcall.report.terminal import harmless

from gpu import archive
from support import ROOT

MEASURED = ROOT / "tests/gpu/test_cost.py"  # It needs the machine to itself.
CORES_PER_JOB = 3  # A job has three ranks, and an NCCL rank spins while it waits.
NONE_SELECTED = 5  # pytest's status.
LAST_LINES = 40  # Of each failure.
OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}
_ADDRESS = re.compile(
    r"(?<![\w.])(?:\d{1,3}\.){3}\d{1,3}(?!\.?\w)"
    r"|(?<![\w:])(?:(?:[0-9a-f]{1,4}:){7}|(?:[0-9a-f]{1,4}:){1,6}:(?:[0-9a-f]{1,4}:){0,5})[0-9a-f]{1,4}(?![\w:])"
)


def anonymous(text):
    host = socket.gethostname()
    names = [
        (str(Path.home()), "~"),
        (host, "<host>"),
        (host.partition(".")[0], "<host>"),
        (getpass.getuser(), "<user>"),
    ]
    text = _ADDRESS.sub("<address>", redact(text, os.environ))
    for name, stand_in in names:
        text = re.sub(rf"(?<![\w<]){re.escape(name)}(?!\w)", stand_in, text) if len(name) > 1 else text
    return harmless(text)


def read_results(path):
    """Each test's name, outcome and explanation, from pytest's JUnit file."""
    for case in ElementTree.parse(path).iter("testcase"):
        if not case.get("name"):  # It was running when pytest was interrupted.
            continue
        name = f"{case.get('classname')}::{case.get('name')}"
        verdict = next((child for child in case if child.tag in OUTCOMES), None)
        outcome = "passed" if verdict is None else OUTCOMES[verdict.tag]
        remarks = [each.get("value") for each in case.iter("property")]
        remarks += [verdict.get("message")] if outcome == "skipped" else []
        yield name, outcome, "; ".join(remarks), verdict.text or "" if outcome == "failed" else ""


def summary(results, machine, notes):
    counts = Counter(outcome for _, outcome, _, _ in results)
    yield f"# GPU tests: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped\n"
    yield from (f"{note}\n" for note in notes)
    yield f"```text\n{machine.strip()}\n```\n"
    for name, outcome, remarks, _ in sorted(results):
        yield f"- {outcome}: `{name}`" + f" ({remarks})" * bool(remarks)
    for name, outcome, _, failure in sorted(results):
        if outcome == "failed":
            yield "\n".join([f"\n## {name}\n\n```text", *failure.splitlines()[-LAST_LINES:], "```"])


def files_with_gpu_tests():
    """Only these are collected, since other test files import packages that a GPU machine may lack."""
    files = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()]
    return sorted(files, key=lambda path: path.name != "test_scenarios.py")  # It has the longest test.


def environment(scratch):
    (program := scratch / "bin/rankcall").parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m rankcall "$@"\n')
    program.chmod(0o755)
    env = {**os.environ, "TEST_RECORDINGS": str(scratch / "recordings")}
    for name, folder in {"PATH": program.parent, "PYTHONPATH": ROOT / "src"}.items():
        env[name] = os.pathsep.join(filter(None, [str(folder), env.get(name)]))
    return env


def run_pytest(arguments, folder, env, deadline):
    """Returns the results and pytest's status, which is None if the deadline ended it."""
    folder.mkdir()
    path = folder / "results.xml"
    flags = ["-m", "gpu", "--tb=short", "--continue-on-collection-errors", "--no-summary", f"--basetemp={folder}/tmp"]
    flags += [f"--junitxml={path}", "-o", "junit_family=legacy"]
    pytest = subprocess.Popen(
        [sys.executable, "-m", "pytest", *flags, *arguments], cwd=ROOT, env=env, stdout=sys.stderr
    )
    try:
        status = pytest.wait(deadline and max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        # As Ctrl-C would: xdist's workers must get it too, to end the jobs that they have started.
        workers = psutil.Process(pytest.pid).children() if "--numprocesses" in arguments else []
        for process in [*workers, pytest]:
            process.send_signal(signal.SIGINT)
        pytest.wait()
        status = None
    if not path.exists() and status is not None:
        sys.exit("pytest did not run. docs/platforms.md says what to install.")
    return list(read_results(path)) if path.exists() else [], status


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--files", nargs="+", type=Path, help="test files; by default, all that have GPU tests")
    parser.add_argument("--recordings", type=Path, help="a .tar.xz to write, with each job's output and run folders")
    parser.add_argument("--at-once", type=int, help="tests that run side by side; by default, one for three cores")
    parser.add_argument("--time-limit", type=float, metavar="SECONDS", help="then stop, and report what has run")
    options, arguments = parser.parse_known_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # In a background job pytest would inherit SIG_IGN.
    files = [path.resolve() for path in options.files or files_with_gpu_tests()]
    at_once = options.at_once or min(6, len(os.sched_getaffinity(0)) // CORES_PER_JOB)
    side_by_side = ["--numprocesses", str(at_once), "--maxschedchunk", "1"] if at_once > 1 else []
    parts = [([path for path in files if path != MEASURED], side_by_side), ([MEASURED] * (MEASURED in files), [])]
    deadline = options.time_limit and time.monotonic() + options.time_limit

    results, statuses, notes = [], [], []
    with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        env = environment(scratch)
        for number, (paths, flags) in enumerate(parts):
            if paths and None not in statuses:
                found, status = run_pytest([*paths, *flags, *arguments], scratch / str(number), env, deadline)
                results, statuses = results + found, [*statuses, status]
        if None in statuses:
            notes.append("The time limit ended the run, so some tests are missing here.")
        if options.recordings and (scratch / "recordings").exists():
            left_out = archive.pack(scratch / "recordings", options.recordings)
            notes += [f"Too large for the archive: {', '.join(left_out)}."] if left_out else []
        told = subprocess.run(["rankcall", "env"], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(anonymous("\n".join(summary(results, told.stdout, notes))))
    none_failed = set(statuses) <= {0, NONE_SELECTED}
    return 0 if none_failed and any(outcome == "passed" for _, outcome, _, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main())
