"""Turns a run folder into a test: python tests/support/keep_recording.py RUN NAME

It copies the run's recording to tests/data/recordings/NAME, with plain names in place of the recording machine's
hosts and folders, and writes the stored report's verdict to expected.json. Correct that file if the verdict was wrong.
"""

import gzip
import json
import re
import shutil
import sys
from pathlib import Path

from rankcall.cli.replay import replay_run
from rankcall.record import segments

RECORDINGS = Path(__file__).parents[1] / "data" / "recordings"
# The rules tell a library's line from the user's by these parts of a path, so they stay.
LANDMARKS = {
    r"/(?:site|dist)-packages/": "/venv/lib/python3/site-packages/",
    r"/lib(?:64)?/python3[\d.]*t?/": "/usr/lib/python3/",
    r"/src/rankcall/": "/venv/lib/python3/site-packages/rankcall/",
    r"/pytorch/(?=third_party/|torch/csrc/|c10/|aten/)": "/pytorch/",
    r"/bin/(?=[^/]*$)": "/venv/bin/",
}
SYSTEM = ("/dev/", "/proc/", "/sys/", "/etc/")
PATH = re.compile(r"(?<![\w/.:\]])(?:/[\w.+@=-]+){2,}")


def clean_path(path):
    for landmark, plain in LANDMARKS.items():
        *before, rest = re.split(landmark, path)
        if before:
            return plain + rest
    return path if path.startswith(SYSTEM) else "/job/" + path.rpartition("/")[2]


def clean(text, hosts):
    text = PATH.sub(lambda match: clean_path(match[0]), text)
    return re.sub(r"[\w.-]*\w", lambda match: hosts.get(match[0], match[0]), text)


def verdict(report):
    """What a replay must repeat. `warnings` are codes that it must draw among any others."""
    expected = {"outcome": report["outcome"]}
    if report["outcome"] == "failed":
        cause = report["findings"][0]
        lines = sorted({f"{place['file'].rpartition('/')[2]}:{place['line']}" for place in cause["locations"]})
        expected |= {"code": cause["code"], "ranks": cause["ranks"], "lines": lines}
    warnings = {finding["code"] for finding in report["findings"] if finding["severity"] == "warning"}
    return expected | {"warnings": sorted(warnings)}


def keep(run, target):
    logs = [list(segments.read(folder)) for folder in sorted(run.glob("nodes/*/events"))]
    if not logs:
        sys.exit(f"{run} holds no recording. Name the main node's run folder.")
    plans = [json.loads(lines[0])["plan"] for log in logs for _, lines in log if lines]
    names = dict.fromkeys(member["host"] for plan in plans for member in plan["members"])
    hosts = {name: f"node{number}" for number, name in enumerate(names)}
    shutil.rmtree(target / "nodes", ignore_errors=True)
    for node, log in enumerate(logs):
        folder = target / "nodes" / f"node{node}" / "events"
        folder.mkdir(parents=True)
        for number, lines in log:
            text = clean("".join(f"{line.decode()}\n" for line in lines), hosts)
            (folder / f"{number:08}.jsonl.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
    before, after = ([found.code for found in replay_run([path]).report.findings] for path in (run, target))
    if before != after:
        sys.exit(f"Cleaning changed the verdict from {before} to {after}. Add to LANDMARKS what the rules read.")
    report = json.loads((run / "report.json").read_text())
    (target / "expected.json").write_text(json.dumps(verdict(report), indent=2) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3 or not re.fullmatch(r"\w[\w.-]*", sys.argv[2]):
        sys.exit(__doc__)
    keep(Path(sys.argv[1]), RECORDINGS / sys.argv[2])
