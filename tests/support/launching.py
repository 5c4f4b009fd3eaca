"""Runs the real `rankcall` command in a test's folder. Several of them on loopback stand for several nodes."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import textwrap
import time

import psutil

TIMEOUT = 120

# Every test script can use these. A rank shows that it is up with `up()`, and `hold()` waits for the test's word.
PRELUDE = """\
import os, pathlib, signal, sys, time
RANK = int(os.environ.get("RANK", 0))
def up(name="up"):
    pathlib.Path(f".{name}-{RANK}").write_text(str(os.getpid()))
    os.rename(f".{name}-{RANK}", f"{name}-{RANK}")
def hold():
    while not os.path.exists("go"):
        time.sleep(0.02)
"""


def until(condition, timeout=TIMEOUT):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_report(run_dir):
    path = run_dir / "report.json"
    return json.loads(path.read_text()) if path.exists() else {"outcome": None, "findings": []}


class Run:
    def __init__(self, folder, name, command, env, **options):
        self.run_dir, self.out, self.err = folder / f"run-{name}", folder / f"{name}.out", folder / f"{name}.err"
        env = {**os.environ, "RANKCALL_RUN_DIR": str(self.run_dir), "OMP_NUM_THREADS": "1", **env}
        with self.out.open("wb") as out, self.err.open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **options}
            self.process = subprocess.Popen(command, cwd=folder, env=env, **streams)

    @property
    def stdout(self):
        return self.out.read_text(errors="replace")

    @property
    def stderr(self):
        return self.err.read_text(errors="replace")

    @property
    def report(self):
        return read_report(self.run_dir)

    @property
    def codes(self):
        return [finding["code"] for finding in self.report["findings"]]

    @property
    def cause(self):
        first = self.report["findings"][0]
        assert (self.report["outcome"], first["severity"]) == ("failed", "error")
        assert self.stderr.endswith(f"more: rankcall explain {first['code']}\n"), self.stderr
        return first

    def finding(self, code):
        """Waits for a finding with this code."""
        return until(lambda: next((each for each in self.report["findings"] if each["code"] == code), None))

    def wait(self):
        return self.process.wait(TIMEOUT)

    def succeeds(self):
        assert self.wait() == 0, self.stderr
        assert self.report["outcome"] == "ok"
        assert all(finding["severity"] != "error" for finding in self.report["findings"])
        return self

    def fails(self, code, status=1):
        assert self.wait() == status, self.stderr
        assert self.cause["code"] == code, self.stderr
        return self.cause


class Bench:
    def __init__(self, folder):
        self.folder, self.port, self.runs = folder, free_port(), []

    def script(self, body, name="job.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(body))

    def line_of(self, text, name="job.py"):
        return next(n for n, line in enumerate((self.folder / name).read_text().splitlines(), 1) if text in line)

    def start(self, arguments, env=None, prefix=(), **options):
        command = [*prefix, "rankcall", *shlex.split(arguments)]
        self.runs.append(Run(self.folder, str(len(self.runs)), command, env or {}, **options))
        return self.runs[-1]

    def node(self, rank, flags="", nodes=2, address="127.0.0.1", script="job.py", **options):
        shape = f"--nnodes {nodes} --node_rank {rank} --master_addr {address} --master_port {self.port}"
        return self.start(f"torchrun {shape} {flags} {script}", **options)

    def pids(self, count, name="up"):
        """Waits until that many ranks have called `up`."""
        until(lambda: len(list(self.folder.glob(f"{name}-*"))) >= count)
        return [int(path.read_text()) for path in sorted(self.folder.glob(f"{name}-*"))]

    def go(self):
        (self.folder / "go").touch()

    def close(self):
        for run in self.runs:
            if run.process.poll() is None:
                for process in [*psutil.Process(run.process.pid).children(recursive=True), run.process]:
                    with contextlib.suppress(psutil.Error):
                        process.send_signal(signal.SIGKILL)
                run.process.wait()
