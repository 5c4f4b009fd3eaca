"""Runs every test that needs a GPU, and prints a summary to send to rankcall's maintainers.

    python tests/gpu_summary.py [pytest's arguments] > summary.md

The summary leaves out secrets, IP addresses, and the names of the host, the user and the home folder. pytest's own
output goes to standard error as it is. Exits 0 only if some test passed and none failed.
"""

import getpass
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from rankcall.model.secrets import redact
from rankcall.report.terminal import harmless

ROOT = Path(__file__).resolve().parent.parent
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
        name = f"{case.get('classname')}::{case.get('name')}"
        verdict = next((child for child in case if child.tag in OUTCOMES), None)
        if verdict is None:
            yield name, "passed", ""
        else:
            yield name, OUTCOMES[verdict.tag], verdict.get("message") if verdict.tag == "skipped" else verdict.text


def summary(results, machine):
    counts = Counter(outcome for _, outcome, _ in results)
    yield f"# GPU tests: {counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped\n"
    yield f"```text\n{machine.strip()}\n```\n"
    for name, outcome, why in results:
        yield f"- {outcome}: `{name}`" + f" ({why})" * (outcome == "skipped")
    for name, outcome, why in results:
        if outcome == "failed":
            yield "\n".join([f"\n## {name}\n\n```text", *(why or "").splitlines()[-LAST_LINES:], "```"])


def main(arguments):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.xml")
        flags = ["-m", "gpu", "--tb=short", "--continue-on-collection-errors", f"--junitxml={path}"]
        status = subprocess.run([sys.executable, "-m", "pytest", *flags, *arguments], cwd=ROOT, stdout=sys.stderr)
        if not path.exists():
            sys.exit("pytest did not run. docs/platforms.md says what to install.")
        results = list(read_results(path))
    env = [Path(sys.executable).with_name("rankcall"), "env"]
    machine = subprocess.run(env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    print(anonymous("\n".join(summary(results, machine))))
    return 0 if status.returncode == 0 and any(outcome == "passed" for _, outcome, _ in results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
