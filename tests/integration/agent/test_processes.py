"""One launcher as a Unix program: streams, signals, and nothing left behind."""

import os
import pty
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support.launching import is_alive, until

TWO = "torchrun --nproc_per_node 2"


@pytest.mark.spares("rank-crashed", "rank-killed", "interrupted", "cause-unknown", "watch-degraded")
def test_output_passes_through_byte_for_byte(bench):
    bench.script(r"""
        if RANK == 0:
            os.write(1, b"50%\r100%\n\x1b[1m\xff")
            os.write(2, b"Traceback (most recent call last):\n")
    """)
    run = bench.start(f"{TWO} job.py").succeeds()
    assert run.out.read_bytes() == b"50%\r100%\n\x1b[1m\xff"
    assert "Traceback (most recent call last):\n" in run.stderr
    assert not {"rank-crashed", "watch-degraded"} & set(run.codes)


def test_rank_sees_the_terminal_and_reads_a_prompt(bench):
    bench.script("""
        answer = input("continue? ")
        pathlib.Path("answer").write_text(f"{answer} {sys.stdout.isatty()}")
    """)
    ours, theirs = pty.openpty()
    run = bench.start("torchrun job.py", prefix=["setsid", "--ctty"], stdin=theirs, stdout=theirs, stderr=theirs)
    seen = b""
    while b"continue? " not in seen:
        seen += os.read(ours, 1024)
    os.write(ours, b"yes\n")
    assert run.wait() == 0
    assert (bench.folder / "answer").read_text() == "yes True"


def test_tee_labels_the_screen_and_keeps_plain_logs(bench):
    bench.script("print(f'one {RANK}\\ntwo'); print('trouble', file=sys.stderr)")
    run = bench.start(f"{TWO} --tee 1 --redirects 2 --local_ranks_filter 1 --log_dir logs job.py").succeeds()
    assert run.stdout == "[default1]:one 1\n[default1]:two\n"
    assert "trouble" not in run.stderr
    (attempt,) = bench.folder.glob("logs/*/attempt_0")
    assert (attempt / "0" / "stdout.log").read_text() == "one 0\ntwo\n"
    assert (attempt / "1" / "stderr.log").read_text() == "trouble\n"


def test_deepspeed_logs_have_a_file_per_rank(bench):
    bench.script("print('out', RANK, flush=True); print('err', file=sys.stderr)")
    bench.start(f"deepspeed --num_gpus 2 --master_port {bench.port} --enable_each_rank_log logs job.py").succeeds()
    (log,) = bench.folder.glob("logs/*_rank1.log")
    assert log.read_text() == "out 1\nerr\n"


@pytest.mark.fires("interrupted")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_reaches_the_ranks_and_they_may_finish_saving(bench, number):
    bench.script(f"""
        def save(*_):
            time.sleep(0.5)
            up("saved")
            sys.exit(0)
        signal.signal({number}, save)
        up(); hold()
    """)
    run = bench.start(f"{TWO} job.py")
    bench.pids(2)
    run.process.send_signal(number)
    assert number.name in run.fails("interrupted", 128 + number)["summary"]
    assert len(list(bench.folder.glob("saved-*"))) == 2


def test_rank_that_ignores_the_signal_is_killed_after_the_grace_period(bench):
    bench.script("signal.signal(signal.SIGTERM, signal.SIG_IGN); up(); hold()")
    run = bench.start(f"{TWO} --shutdown_timeout 1 job.py")
    pids = bench.pids(2)
    run.process.terminate()
    run.fails("interrupted", 143)
    assert not any(map(is_alive, pids))


def test_second_ctrl_c_cuts_the_grace_period_short(bench):
    bench.script("signal.signal(signal.SIGINT, lambda *_: up('heard')); up(); hold()")
    run = bench.start(f"{TWO} --shutdown_timeout 1000 job.py")
    bench.pids(2)
    run.process.send_signal(signal.SIGINT)
    bench.pids(2, "heard")
    time.sleep(0.6)
    run.process.send_signal(signal.SIGINT)
    run.fails("interrupted", 130)


@pytest.mark.spares("interrupted")
def test_job_under_nohup_survives_its_terminal(bench):
    bench.script("up(); hold()")
    run = bench.start(f"{TWO} job.py", prefix=["nohup"])
    for pid in [*bench.pids(2), run.process.pid]:
        os.kill(pid, signal.SIGHUP)
    time.sleep(0.5)
    bench.go()
    run.succeeds()


@pytest.mark.fires("node-lost")
def test_nothing_outlives_a_killed_launcher_even_behind_a_shell(bench):
    bench.script("""
        import subprocess
        worker = subprocess.Popen(["sleep", "900"])
        pathlib.Path(f"worker-{RANK}").write_text(str(worker.pid))
        up(); hold()
    """)
    # `timeout` moves its command to another process group.
    run = bench.start(f"{TWO} --no_python sh -c 'timeout 900 python job.py; true'", {"TMPDIR": str(bench.folder)})
    pids = [*bench.pids(2), *bench.pids(2, "worker")]
    (bench.folder / "msgspec.py").write_text("raise SystemExit")  # The user's files must not shadow ours.
    run.process.kill()
    until(lambda: not any(map(is_alive, pids)))
    until(lambda: "more: rankcall explain node-lost" in run.stderr)
    assert run.cause["certainty"] == "proven"
    assert not list(bench.folder.glob("rankcall-*"))


UPLOAD = """
    import subprocess
    upload = "until [ -e go ]; do sleep 0.05; done; echo last part; touch uploaded"
    pathlib.Path("worker-0").write_text(str(subprocess.Popen(["sh", "-c", upload]).pid))
"""


@pytest.mark.parametrize("flags", ["", "--tee 3 --log_dir logs"])
def test_upload_left_by_a_successful_job_goes_on(bench, flags):
    bench.script(UPLOAD)
    run = bench.start(f"torchrun {flags} job.py")
    try:
        run.succeeds()
    finally:
        bench.go()
    until((bench.folder / "uploaded").exists)
    (log,) = bench.folder.glob("logs/*/*/0/stdout.log") if flags else [run.out]
    until(lambda: log.read_text() == "last part\n")


def test_worker_left_by_a_failed_rank_ends_with_the_job(bench):
    bench.script(UPLOAD + "    sys.exit(1)")
    bench.start("torchrun job.py").fails("rank-crashed")
    assert not is_alive(bench.pids(1, "worker")[0])


SAVES = """
    def save(number, _):
        with open(f"signals-{RANK}", "a") as heard:
            heard.write(signal.Signals(number).name)
        up("saving"); hold(); print("written", flush=True); up("saved")
        os._exit(0)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, save)
    up(); time.sleep(900)
"""
BEHIND_A_SHELL = "--no_python sh -c 'python job.py; true'"


def finish_saving(bench):
    """Lets the ranks' save take a while, and returns the signals that each rank got."""
    bench.pids(2, "saving")
    time.sleep(2.5)
    bench.go()
    bench.pids(2, "saved")
    return [path.read_text() for path in sorted(bench.folder.glob("signals-*"))]


@pytest.mark.parametrize(("number", "program"), [(signal.SIGUSR1, "job.py"), (signal.SIGUSR2, BEHIND_A_SHELL)])
def test_save_begun_by_a_schedulers_warning_is_neither_signalled_again_nor_cut_short(bench, number, program):
    bench.script(SAVES)
    run = bench.start(f"{TWO} {program}")
    bench.pids(2)
    for process in [psutil.Process(run.process.pid), *psutil.Process(run.process.pid).children(recursive=True)]:
        process.send_signal(number)
    assert finish_saving(bench) == [number.name] * 2
    run.fails("interrupted", 128 + number)


def test_ranks_with_no_handler_for_a_warning_get_sigterm(bench):
    bench.script("signal.signal(signal.SIGTERM, lambda *_: (up('saved'), sys.exit(0))); up(); hold()")
    run = bench.start(f"{TWO} job.py")
    bench.pids(2)
    run.process.send_signal(signal.SIGUSR1)
    run.fails("interrupted", 128 + signal.SIGUSR1)
    assert len(list(bench.folder.glob("saved-*"))) == 2


@pytest.mark.parametrize(("number", "program"), [(signal.SIGTERM, BEHIND_A_SHELL), (signal.SIGKILL, "--tee 3 job.py")])
def test_ranks_get_their_grace_period_behind_a_shell_and_after_a_killed_launcher(bench, number, program):
    bench.script(SAVES)
    run = bench.start(f"{TWO} {program}")
    bench.pids(2)
    run.process.send_signal(number)
    assert finish_saving(bench) == ["SIGTERM"] * 2


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGKILL])
def test_no_rank_outlives_the_grace_period(bench, number):
    bench.script(SAVES)
    run = bench.start(f"{TWO} --shutdown_timeout 1 job.py")
    pids = bench.pids(2)
    run.process.send_signal(number)
    until(lambda: not any(map(is_alive, pids)))


def test_launcher_killed_during_the_grace_period_causes_no_second_signal(bench):
    bench.script(SAVES)
    run = bench.start(f"{TWO} job.py")
    bench.pids(2)
    run.process.terminate()
    bench.pids(2, "saving")
    run.process.kill()
    assert finish_saving(bench) == ["SIGTERM"] * 2


@pytest.mark.fires("rank-crashed")
def test_exception_is_traced_to_the_users_line_past_library_frames(bench):
    bench.script("""
        import json
        if RANK == 1:
            json.loads("{")
        hold()
    """)
    cause = bench.start(f"{TWO} job.py").fails("rank-crashed")
    assert cause["ranks"] == [1]
    assert "JSONDecodeError" in cause["summary"]
    assert [(place["line"], place["text"]) for place in cause["locations"]] == [
        (bench.line_of("json.loads"), 'json.loads("{")')
    ]


def test_single_process_without_rank_variables_gets_its_line_too(bench):
    bench.script("os.environ['RANK']")
    cause = bench.start("accelerate launch --cpu job.py").fails("config-invalid", status=2)
    assert (cause["locations"][0]["line"], "KeyError: 'RANK'" in cause["evidence"]) == (bench.line_of("['RANK']"), True)


def test_crashed_rank_may_finish_its_exit_handlers(bench):
    bench.script("""
        import atexit
        atexit.register(lambda: (time.sleep(1.5), up("uploaded")))
        raise ValueError("bad batch")
    """)
    bench.start("torchrun job.py").fails("rank-crashed")
    assert (bench.folder / "uploaded-0").exists()


@pytest.mark.parametrize("flags", ["", "--no_probe"])
def test_exit_status_is_named(bench, flags):
    bench.script("sys.exit(3) if RANK == 1 else hold()")
    cause = bench.start(f"{TWO} {flags} job.py").fails("rank-crashed")
    assert (cause["ranks"], "status 3" in cause["summary"]) == ([1], True)


@pytest.mark.fires("rank-killed")
def test_kill_from_outside_is_not_called_a_crash(bench):
    bench.script("up(); hold()")
    run = bench.start(f"{TWO} job.py")
    os.kill(bench.pids(2)[0], signal.SIGKILL)
    assert run.fails("rank-killed")["ranks"] == [0]


def test_program_that_cannot_be_started_is_bad_input(bench):
    (bench.folder / "job").write_text("no interpreter line")
    (bench.folder / "job").chmod(0o755)
    assert "./job" in bench.start(f"{TWO} --no_python ./job").fails("config-invalid", 2)["summary"]


def test_refused_config_is_reported_too(bench):
    assert "nowhere.py" in bench.start(f"{TWO} nowhere.py").fails("config-invalid", 2)["summary"]


def test_agent_never_imports_torch(bench):
    bench.script("import torch.distributed as dist; dist.init_process_group('gloo'); dist.barrier()")
    code = "import sys; from rankcall.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "torchrun", "job.py"], cwd=bench.folder, capture_output=True)
    assert done.stdout == b"0 False\n", done.stderr


def test_status_of_a_rank_that_is_slow_to_exit_is_named(bench):
    bench.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        class Heavy:
            def __del__(self, sleep=time.sleep, leave=os._exit):
                sleep(4.5)
                leave(3)  # On a busy machine, the rest of torch's teardown could outlast the verdict's timeout.
        if RANK == 1:
            sys.modules["heavy"] = Heavy()
            raise SystemExit(3)
        dist.barrier()
    """)
    cause = bench.start(f"{TWO} job.py").fails("rank-crashed")
    assert (cause["ranks"], "status 3" in cause["summary"]) == ([1], True)
