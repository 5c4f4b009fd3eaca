"""`rankcall attach` on one host. test_attach_hosts.py has the hangs."""

import json
import os
import shutil
import subprocess

import pytest

from support.servers import needs

pytestmark = needs("py-spy")


@pytest.fixture
def start(bench):
    """Starts a rank as another launcher would."""
    started = []

    def start(world=1, rank=0):
        env = {**os.environ, "RANK": str(rank), "WORLD_SIZE": str(world), "MY_TOKEN": "hunter2-hunter2"}
        started.append(subprocess.Popen(["python", "job.py"], cwd=bench.folder, env=env))
        bench.pids(len(started))
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.wait()


def attach(bench, pid, **options):
    run = bench.start(f"attach --json --html page.html {pid}", **options)
    assert run.wait() == 0, run.stderr
    assert "hunter2" not in run.stdout + (bench.folder / "page.html").read_text()
    return json.loads(run.stdout)


def test_rank_that_works_is_not_accused_and_the_ranks_elsewhere_are_asked_for(bench, start):
    bench.script("up()\nwhile True: pass")
    report = attach(bench, start(world=3))
    assert report["outcome"] == "running"
    assert [finding["summary"] for finding in report["findings"]] == ["ranks 1-2 were not found"]


@pytest.mark.netns  # It needs root too, in order to take a right away.
def test_stall_is_found_and_where_tracing_is_forbidden_the_rest_is_still_told(bench, start):
    bench.script("up(); time.sleep(len('hunter2-hunter2') * 100)")
    pid = start()
    (cause,) = attach(bench, pid)["findings"]
    assert (cause["code"], cause["locations"][0]["line"]) == ("job-stalled", bench.line_of("hunter2"))
    (bench.folder / "py-spy").write_text("#!/bin/sh\nexec setpriv --reuid 65534 " + shutil.which("py-spy") + ' "$@"\n')
    (bench.folder / "py-spy").chmod(0o755)
    (warning,) = attach(bench, pid, env={"PATH": f"{bench.folder}:{os.environ['PATH']}"})["findings"]
    assert "is idle. It waits for a sleep to end." in warning["evidence"][0] and "ptrace_scope" in warning["fix"]


def test_process_without_ranks_is_refused_with_the_reason(bench):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        run = bench.start(f"attach {other.pid}")
        assert (run.wait(), "no rank was found" in run.stderr) == (2, True)
