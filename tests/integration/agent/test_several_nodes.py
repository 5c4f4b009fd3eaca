"""Several launchers on loopback: the roll call, one cause for all, and restarts."""

import json
import os
import random
import signal
import socket
import time

import pytest

from support.launching import is_alive, read_report, until

SHOW = "print(RANK, os.environ['WORLD_SIZE'], os.environ['GROUP_RANK'], os.environ.get('RANKCALL_TOKEN'))"
TOKEN = {"RANKCALL_TOKEN": "correct horse battery staple"}


@pytest.mark.spares("config-mismatch", "duplicate-node-rank", "port-in-use", "name-unresolvable")
def test_nodes_may_differ_in_size_and_in_their_name_for_the_main_node(bench):
    bench.script(SHOW)
    third = bench.node(2, nodes=3, address="::1")
    second = bench.node(1, "--nproc_per_node 2", nodes=3, address="localhost")
    first = bench.node(0, nodes=3)
    assert [run.succeeds().stdout.count("\n") for run in (first, second, third)] == [1, 2, 1]
    assert (first.stdout, third.stdout) == ("0 4 0 None\n", "3 4 2 None\n")


def test_c10d_deals_out_node_ranks_even_on_one_host(bench):
    bench.script(SHOW)
    command = f"torchrun --nnodes 3 --rdzv_backend c10d --rdzv_endpoint localhost:{bench.port} job.py"
    runs = [bench.start(command) for _ in range(3)]
    assert sorted(run.succeeds().stdout for run in runs) == ["0 3 0 None\n", "1 3 1 None\n", "2 3 2 None\n"]


@pytest.mark.fires("main-unreachable", "node-missing")
def test_each_waiting_node_says_for_whom_and_where(bench):
    bench.script(SHOW)
    worker = bench.node(1, nodes=3)
    seen = worker.finding("main-unreachable")
    assert f"127.0.0.1:{bench.port}" in seen["summary"]
    assert "refused" in seen["evidence"][0]
    assert "--master_port" in seen["evidence"][1]
    assert "this host's own, but its node rank is 1 (--node_rank)" in seen["evidence"][2]
    main = bench.node(0, nodes=3)
    for run in (main, worker):
        until(lambda run=run: f"waiting for node 2 to join at 127.0.0.1:{bench.port}" in run.stderr)
    for run in (bench.node(2, nodes=3), main, worker):
        run.succeeds()


@pytest.mark.fires("config-mismatch")
def test_different_totals_are_quoted_with_their_files_and_lines(bench):
    bench.script(SHOW)
    for rank, total in enumerate([2, 4]):
        (bench.folder / f"{rank}.yaml").write_text(
            f"distributed_type: MULTI_CPU\nnum_processes: {total}\nnum_machines: 2\nmachine_rank: {rank}\n"
            f"main_process_ip: 127.0.0.1\nmain_process_port: {bench.port}\n"
        )
    runs = [bench.start(f"launch --config_file {rank}.yaml job.py") for rank in range(2)]
    first, second = (run.fails("config-mismatch") for run in runs)
    assert first == second
    assert "2 (num_processes in 0.yaml:2)" in first["evidence"][0]
    assert "4 (num_processes in 1.yaml:2)" in first["evidence"][1]


@pytest.mark.fires("port-in-use")
def test_holder_of_the_main_port_is_named(bench):
    bench.script(SHOW)
    with socket.create_server(("", bench.port)):
        cause = bench.node(0).fails("port-in-use")
    assert f"process {os.getpid()} " in " ".join(cause["evidence"])


@pytest.mark.spares("node-missing", "main-unreachable", "main-address-not-local", "port-mismatch")
def test_strangers_and_other_jobs_do_no_harm(bench):
    bench.script(SHOW)
    main = bench.node(0, "--job_id ours")
    other = bench.node(1, "--job_id theirs")
    assert "another job_id" in other.finding("main-unreachable")["evidence"][0]
    junk = random.Random(0)
    greeting = b"RANKCALL?\x02\x00\r\n\r\n"
    visits = [b"", b"GET / HTTP/1.1\r\n\r\n", junk.randbytes(4096), greeting + b"\xff" * 4, greeting + b"\0\0\0\3abc"]
    strangers = [socket.create_connection(("127.0.0.1", bench.port)) for _ in visits]
    for stranger, words in zip(strangers, visits, strict=True):
        stranger.sendall(words)
    assert bench.node(1, "--job_id ours").succeeds().stdout == "1 2 1 None\n"
    assert "Traceback" not in main.succeeds().stderr
    assert other.process.poll() is None


def test_wrong_token_is_refused_and_the_job_goes_on(bench):
    bench.script(SHOW)
    main = bench.node(0, env=TOKEN)
    assert "different values" in bench.node(1, env={"RANKCALL_TOKEN": "a guess"}).fails("config-mismatch")["summary"]
    assert "only one of the two" in bench.node(1).fails("config-mismatch")["summary"]
    assert bench.node(1, env=TOKEN).succeeds().stdout == "1 2 1 None\n"
    main.succeeds()


def test_node_may_be_interrupted_in_the_roll_call_and_come_back(bench):
    bench.script(SHOW)
    main, worker = bench.node(0, nodes=3), bench.node(1, nodes=3)
    worker.finding("node-missing")
    worker.process.send_signal(signal.SIGINT)
    worker.fails("interrupted", 130)
    for run in [bench.node(1, nodes=3), bench.node(2, nodes=3), main]:
        run.succeeds()


def test_node_that_has_finished_still_learns_of_a_later_failure(bench):
    bench.script("""
        up()
        if RANK == 0:
            hold()
            raise OSError("cannot save")
    """)
    runs = [bench.node(0), bench.node(1)]
    finished = bench.pids(2)[1]
    until(lambda: not is_alive(finished))
    bench.go()
    first, second = (run.fails("rank-crashed") for run in runs)
    assert first == second


@pytest.mark.parametrize(("victim", "env"), [(0, {}), (1, TOKEN)])
def test_death_of_a_launcher_ends_the_job_though_no_rank_would_notice(bench, victim, env):
    bench.script("up(); hold()")
    runs = [bench.node(rank, nodes=3, env=env) for rank in range(3)]
    pids = bench.pids(3)
    runs.pop(victim).process.kill()
    for run in runs:
        cause = run.fails("node-lost")
        assert (cause["certainty"], cause["ranks"]) == ("proven", [victim])
    assert not any(map(is_alive, pids))


@pytest.mark.spares("node-lost")
def test_job_survives_launchers_that_are_suspended_for_a_while(bench):
    bench.script("up(); hold()")
    main, worker = bench.node(0), bench.node(1)
    bench.pids(2)
    main.process.send_signal(signal.SIGSTOP)
    assert "no contact" in worker.finding("watch-degraded")["summary"]
    main.process.send_signal(signal.SIGCONT)
    bench.go()
    assert "node-lost" not in main.succeeds().codes + worker.succeeds().codes


def test_preemption_signal_reaches_every_node(bench):
    bench.script("""
        signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(0.5), up("saved"), sys.exit(0)))
        up(); hold()
    """)
    main, worker = (bench.node(rank, "--signals-to-handle SIGTERM,SIGUSR1") for rank in range(2))
    bench.pids(2)
    worker.process.send_signal(signal.SIGUSR1)
    assert worker.fails("interrupted", 128 + signal.SIGUSR1) == main.fails("interrupted")
    assert len(list(bench.folder.glob("saved-*"))) == 2


def test_nodes_may_share_a_run_folder(bench):
    bench.script("sys.exit(RANK)")
    for run in [bench.node(rank, "--run_dir shared") for rank in range(2)]:
        assert run.wait() == 1
    folders = [bench.folder / "shared", *(bench.folder / "shared" / "nodes").iterdir()]
    assert [read_report(folder)["findings"][0]["ranks"] for folder in folders] == [[1]] * 3


def test_all_nodes_restart_together_and_keep_each_cause(bench):
    bench.script("""
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt == 2:
            print("done", os.environ["TORCHELASTIC_MAX_RESTARTS"])
        elif RANK == attempt:
            raise ValueError(f"attempt {attempt}")
        else:
            hold()
    """)
    for run in [bench.node(rank, "--max_restarts 3") for rank in range(2)]:
        assert run.succeeds().stdout == "done 3\n"
        assert [(each["number"], each["cause"]["ranks"]) for each in run.report["attempts"]] == [(0, [0]), (1, [1])]


def test_restarts_run_out(bench):
    bench.script("print('start'); sys.exit(1)")
    run = bench.start("torchrun --max_restarts 2 job.py")
    run.fails("rank-crashed")
    assert (run.stdout, len(run.report["attempts"])) == ("start\n" * 3, 2)


def test_interrupt_is_not_retried(bench):
    bench.script("print('start', flush=True); up(); hold()")
    main, worker = (bench.node(rank, "--max_restarts 3") for rank in range(2))
    bench.pids(2)
    worker.process.terminate()
    main.fails("interrupted")
    assert main.stdout == "start\n"


RESUMES = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def train(first, last):
        for step in range(first, last):
            batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(2 * step + RANK))
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    if os.path.exists("checkpoint"):
        weights, moments = torch.load("checkpoint")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    else:
        train(0, 10)
        if RANK == 0:
            torch.save((model.state_dict(), optimizer.state_dict()), "checkpoint")
        dist.barrier()
    train(10, 20)
    print(json.dumps([parameter.tolist() for parameter in model.parameters()]), flush=True)
    dist.barrier()
    if RANK == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os.kill(os.getpid(), signal.SIGKILL)
    dist.barrier()
"""


def test_killed_rank_restarts_and_resumes_to_the_weights_of_an_unbroken_run(bench):
    bench.script("    import json" + RESUMES)
    for run in [bench.node(rank, "--max_restarts 1") for rank in range(2)]:
        unbroken, resumed = map(json.loads, run.succeeds().stdout.splitlines())
        assert resumed == unbroken
        assert [each["cause"]["code"] for each in run.report["attempts"]] == ["rank-killed"]


def test_slow_restart_of_one_node_holds_the_other_back(bench):
    bench.script("""
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            sys.exit(up("again"))
        signal.signal(signal.SIGTERM, lambda *_: up("asked"))
        up()
        while RANK == 0 and not os.path.exists("up-1"):
            time.sleep(0.02)
        sys.exit(1) if RANK == 0 else hold()
    """)
    runs = [bench.node(rank, "--max_restarts 1") for rank in range(2)]
    bench.pids(1, "asked")
    time.sleep(1)
    assert not list(bench.folder.glob("again-*"))
    bench.go()
    for run in runs:
        run.succeeds()
