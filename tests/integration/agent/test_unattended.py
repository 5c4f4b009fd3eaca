"""Jobs that nobody watches: stalls, signals, alerts, metrics and the list of runs."""

import contextlib
import http.server
import json
import os
import signal
import socket
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.launching import free_port, until


@pytest.fixture
def endpoint():
    """A server on loopback that takes Apprise's JSON messages: its URL, and the messages."""
    received = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://127.0.0.1:{server.server_port}/s3cr3t-path", received
        server.shutdown()


def files_of(run):
    return "".join(path.read_text() for path in run.run_dir.rglob("*.json")) + run.stderr


@pytest.mark.fires("job-stalled")
def test_stalled_job_is_restarted_and_each_turn_is_told_once_for_all_nodes(bench, endpoint):
    url, received = endpoint
    os.mkfifo(bench.folder / "share")
    bench.script("""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            open("share").read()
    """)
    hook = "--on_finding 'echo $RANKCALL_EVENT $RANKCALL_NODE_RANK $RANKCALL_JOB_ID $RANKCALL_RUN_DIR >> s3cr3t-log'"
    runs = [bench.node(n, f"--hang_timeout 4 --max_restarts 1 --job_id 77 --notify {url} {hook}") for n in range(2)]
    for node, run in enumerate(runs):
        (attempt,) = run.succeeds().report["attempts"]
        assert [place["line"] for place in attempt["cause"]["locations"]] == [bench.line_of("share")]
        assert f"restart {node} 77 {run.run_dir}\n" in (bench.folder / "s3cr3t-log").read_text()
        assert "s3cr3t" not in files_of(run) + str(received)
    titles = ["job.py (job 77) was restarted: job-stalled", "job.py (job 77) finished"]
    assert [message["title"] for message in received] == titles
    assert "wait for the other end of a pipe" in received[0]["message"]


@pytest.mark.fires("rank-crashed")
def test_failure_is_told_once_for_all_nodes_and_each_runs_its_command_at_the_stop(bench, endpoint):
    bench.script("""
        if RANK == 1:
            raise KeyError("labels")
        hold()
    """)
    hook = "--on_finding 'echo $RANKCALL_EVENT $RANKCALL_NODE_RANK $RANKCALL_RUN_ID >> log'"
    for run in [bench.node(node, f"--notify {endpoint[0]} {hook}") for node in range(2)]:
        run.fails("rank-crashed")
    (message,) = endpoint[1]
    assert message["title"] == "job.py failed: rank-crashed" and "KeyError" in message["message"]
    first, second = sorted(line.split() for line in (bench.folder / "log").read_text().splitlines() if "stop" in line)
    assert (first[:2], second[:2], first[2]) == (["stop", "0"], ["stop", "1"], second[2])


QUIET_WORK = {
    "computes": "sum(range(100_000))",
    "reads slowly": "open(__file__).read(1); time.sleep(0.5)",
    "downloads slowly": "download.recv(10)",
    "waits for a child that computes": "child.wait()",
}


@pytest.mark.spares("job-stalled")
def test_ranks_that_compute_read_or_download_are_not_stalled(bench):
    with socket.create_server(("127.0.0.1", 0)) as server:
        runs = []
        for number, work in enumerate(QUIET_WORK.values()):
            body = f"""
                import socket, subprocess
                end = time.time() + 12
                if {"download" in work}:
                    download = socket.create_connection({server.getsockname()})
                if {"child" in work}:
                    child = subprocess.Popen([sys.executable, "-c", f"import time\\nwhile time.time() < {{end}}: pass"])
                while time.time() < end:
                    {work}
            """
            bench.script(body, f"job{number}.py")
            runs.append(bench.start(f"torchrun --standalone --hang_timeout 2 job{number}.py"))
        with server.accept()[0] as connection, contextlib.suppress(OSError):
            while any(run.process.poll() is None for run in runs):
                connection.send(b"x")
                threading.Event().wait(0.2)
    for run in runs:
        run.succeeds()


@pytest.mark.fires("interrupted")
def test_signal_finds_where_every_nodes_ranks_were(bench):
    bench.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        up()
        if RANK == 0:
            dist.barrier()
        time.sleep(600)
    """)
    runs = [bench.node(node) for node in range(2)]
    bench.pids(2)
    runs[0].finding("rank-stuck")
    runs[1].process.send_signal(signal.SIGTERM)
    for run, status in zip(runs, [1, 143], strict=True):
        cause = run.fails("interrupted", status)
        assert [place["line"] for place in cause["locations"]] == [bench.line_of("barrier"), bench.line_of("600")]
        assert run.report["exit_status"] == status


def test_dead_or_wrong_endpoint_costs_a_warning(bench):
    bench.script("print('trained')")
    urls = f"json://127.0.0.1:{free_port()}/s3cr3t-path,nosuchservice://s3cr3t-too"
    run = bench.start(f"torchrun --standalone --notify {urls} --metrics_file job.py/metrics job.py").succeeds()
    for warning in ("could not be delivered", "cannot use URL 2", "job.py/metrics cannot be written"):
        assert run.stderr.count(warning) == 1
    assert "s3cr3t" not in files_of(run)


def test_step_rate_reaches_the_metrics_file_the_status_top_and_the_page(bench):
    bench.script("""
        import torch
        weight = torch.nn.Parameter(torch.ones(1))
        optimizer = torch.optim.SGD([weight], 0.1)
        while not os.path.exists("go"):
            weight.sum().backward()
            optimizer.step()
            time.sleep(0.1)
    """)
    run, path = bench.start("torchrun --standalone --metrics_file job.prom job.py"), bench.folder / "job.prom"

    def metrics():
        families = text_string_to_metric_families(path.read_text() if path.exists() else "")
        return {sample.name: sample.value for family in families for sample in family.samples}

    first = until(lambda: "rankcall_rank_steps_per_second" in (now := metrics()) and now)
    assert 0 < first["rankcall_rank_steps_per_second"] < 12 and first["rankcall_running"] == 1
    status, top = bench.start(f"status --json {run.run_dir}"), bench.start(f"top {run.run_dir}")
    assert (status.wait(), top.wait()) == (0, 0)
    assert json.loads(status.stdout)["ranks"][0]["steps"] > 0
    assert json.loads(status.stdout)["rows"][0]["file"].endswith("job.py")
    assert "job.py:" in top.stdout and "step/s" in top.stdout
    until(lambda: metrics()["rankcall_updated_timestamp_seconds"] > first["rankcall_updated_timestamp_seconds"])
    bench.go()
    run.succeeds()
    assert (metrics()["rankcall_running"], metrics()["rankcall_failed"]) == (0, 0)
    assert bench.start(f"explain {run.run_dir} --html page.html").wait() == 0
    assert "Step time over the run" in (bench.folder / "page.html").read_text()


def test_runs_lists_a_failed_a_running_and_a_killed_run_and_last_names_the_newest(bench):
    env = {"RANKCALL_RUN_DIR": "", "XDG_STATE_HOME": str(bench.folder)}

    def runs():
        asked = bench.start("runs --json", env)
        assert asked.wait() == 0, asked.stderr
        return {each["program"]: each for each in json.loads(asked.stdout)}

    bench.script("raise KeyError('labels')", "fails.py")
    assert bench.start("torchrun --standalone --job_id 12 fails.py --hf_token hunter2-hunter2", env).wait() == 1
    failed = runs()["fails.py"]
    assert failed["command"][-2:] == ["--hf_token", "<redacted>"] and failed["folder"] == str(bench.folder)
    assert (failed["job_id"], failed["exit_status"], failed["cause"]["code"]) == ("12", 1, "rank-crashed")
    for name in ("last", failed["name"]):
        explained = bench.start(f"explain {name}", env)
        assert explained.wait() == 0 and "KeyError" in explained.stdout
    bench.script("up(); hold()")
    held = bench.start("watch --run_dir named -- python job.py", env)  # It has no reaper to record its death.
    bench.pids(1)
    until(lambda: runs().get("job.py", {}).get("outcome") == "running")
    held.process.kill()
    held.wait()
    bench.go()
    assert runs()["job.py"]["outcome"] == "killed"


NAN = """
    import torch
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], 0.1)
    for step in range(8):
        (weight.sum() * (float("nan") if step == 3 else 1)).backward()
        optimizer.step()
    if "GO_ON" in os.environ:
        hold()
        print("the script's last words", file=sys.stderr)
"""


@pytest.mark.fires("not-finite")
def test_training_warning_is_sent_and_is_the_last_thing_on_the_screen(bench, endpoint):
    bench.script(NAN)
    run = bench.start(f"torchrun --standalone --notify {endpoint[0]} job.py", {"GO_ON": "1"})
    run.finding("not-finite")
    bench.go()
    assert run.succeeds().stderr.partition("last words")[2].endswith("rankcall explain not-finite\n")
    assert [message["title"] for message in endpoint[1]] == [
        "job.py is training wrongly: not-finite",
        "job.py finished",
    ]


@pytest.mark.parametrize(
    "start",
    [
        "torchrun --standalone --stop_on not-finite",
        "watch --stop_on not-finite -- env RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 python",
    ],
)
def test_stop_on_fails_even_a_job_of_a_few_steps(bench, start):
    bench.script(NAN)
    bench.start(f"{start} job.py").fails("not-finite")


def test_stop_on_holds_for_warnings_of_preflight_and_of_the_roll_call(bench):
    bench.script("hold()")
    alone = bench.node(1, "--stop_on main-unreachable")
    bench.start("torchrun --standalone --stop_on env-typo job.py", {"NCC_DEBUG": "INFO"}).fails("env-typo")
    alone.fails("main-unreachable")
