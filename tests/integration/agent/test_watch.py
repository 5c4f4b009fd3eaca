"""`rankcall watch` around the real launchers."""

import signal

import pytest

from support.launching import read_report, until

SKIPS_A_GATHER = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if RANK == 0 and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        dist.all_gather([torch.empty(1) for _ in range(dist.get_world_size())], torch.ones(1))
    dist.barrier()
"""
# Accelerate starts several ranks only as --multi_gpu, which also runs without a GPU.
ONE_NODE = {
    "torchrun": "torchrun --nproc_per_node 2 --master_port {port}",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --main_process_port {port}",
    "deepspeed": "deepspeed --num_gpus 2 --master_port {port}",
}
TWO_NODES = {
    "torchrun": "torchrun --nnodes 2 --node_rank {node} --master_addr node0",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 --num_machines 2 --machine_rank {node} "
    "--main_process_ip node0 --main_process_port 29500",
    "deepspeed": "deepspeed --hostfile hostfile --no_ssh --node_rank {node} --master_addr node0",
}
SLOW_ONES = [pytest.param(name, marks=pytest.mark.slow) for name in ("accelerate", "deepspeed")]


def names_both_lines(cause, bench):
    assert cause["code"] == "collective-mismatch"
    assert {place["line"] for place in cause["locations"]} == {bench.line_of("all_gather"), bench.line_of("barrier")}


@pytest.mark.parametrize("launcher", SLOW_ONES)
def test_hang_under_another_launcher_is_named_and_ended(bench, launcher):
    bench.script(SKIPS_A_GATHER)
    run = bench.start(f"watch -- {ONE_NODE[launcher].format(port=bench.port)} job.py")
    assert run.wait() != 0
    names_both_lines(run.cause, bench)


def test_torchrun_restarts_after_we_end_its_hung_ranks_and_its_success_stands(bench):
    # torchrun keeps its store over a restart, where a rank may read its peer's old address.
    own_store = '"gloo", f"file://{os.getcwd()}/store-{os.environ[\'TORCHELASTIC_RESTART_COUNT\']}", None, 2, RANK'
    bench.script(SKIPS_A_GATHER.replace('"gloo"', own_store))
    run = bench.start("watch -- torchrun --standalone --nproc_per_node 2 --max_restarts 1 job.py").succeeds()
    (attempt,) = run.report["attempts"]
    names_both_lines(attempt["cause"], bench)


@pytest.mark.netns
@pytest.mark.parametrize("launcher", ["torchrun", *SLOW_ONES])
def test_watchdogs_of_two_nodes_meet_and_give_one_cause(bench, hosts, launcher):
    bench.script(SKIPS_A_GATHER)
    network, launchers = hosts(2), []
    for node, host in enumerate(network.hosts):
        (host.home / "hostfile").write_text("node0 slots=1\nnode1 slots=1\n")
        command = f"rankcall watch --run_dir run -- {TWO_NODES[launcher].format(node=node)} {bench.folder}/job.py"
        launchers.append(host.start(command.split(), "log"))
    assert 0 not in [launcher.wait(180) for launcher in launchers]
    for host in network.hosts:
        names_both_lines(read_report(host.home / "run")["findings"][0], bench)


def test_crash_is_named_and_the_launchers_own_status_stands(bench):
    bench.script("raise KeyError('labels')")
    run = bench.start("watch -- sh -c 'RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 python job.py; exit 42'")
    assert run.fails("rank-crashed", 42)["locations"][0]["line"] == bench.line_of("raise")


@pytest.mark.fires("cause-unknown")
def test_command_that_starts_no_rank_is_said_to_be_unwatched(bench):
    assert "no rank was ever watched" in bench.start("watch -- true").succeeds().stderr
    assert "status 3" in bench.start("watch -- sh -c 'exit 3'").fails("cause-unknown", 3)["summary"]


def test_signal_is_passed_on_to_the_command(bench):
    bench.script("signal.signal(signal.SIGTERM, lambda *_: sys.exit(9)); up(); hold()")
    run = bench.start("watch -- python job.py")
    bench.pids(1)
    until(lambda: run.report["outcome"])
    run.process.send_signal(signal.SIGTERM)
    run.fails("interrupted", 9)


def test_launcher_that_tolerates_a_rank_out_of_memory_keeps_its_other_ranks(bench):
    bench.script("""
        if RANK == 0:
            import torch  # Only then does its probe speak.
        up()
        if RANK == 1:
            while not os.path.exists("up-0"):
                time.sleep(0.02)
            raise MemoryError
        hold()
    """)
    ranks = "export WORLD_SIZE=2; RANK=1 LOCAL_RANK=1 python job.py & RANK=0 LOCAL_RANK=0 python job.py"
    run = bench.start(f"watch -- sh -c '{ranks}'")
    run.finding("host-out-of-memory")
    bench.go()
    assert "ending rank" not in run.succeeds().stderr


def test_command_that_dies_of_a_signal_is_not_said_to_have_exited(bench):
    assert "died of signal 9" in bench.start("watch -- sh -c 'kill -9 $$'").fails("cause-unknown", 137)["summary"]


def test_ignored_cause_is_not_printed(bench):
    run = bench.start("watch --ignore cause-unknown -- false")
    assert (run.wait(), run.codes[0], "cause-unknown" in run.stderr) == (1, "cause-unknown", False)


def test_status_that_only_the_other_launcher_saw_is_not_said_to_be_zero(bench):
    bench.script("""
        import torch.distributed as dist
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=RANK, world_size=2)
        dist.barrier()
        if RANK == 1:
            raise SystemExit(3)
        dist.barrier()
    """)
    ranks = "export WORLD_SIZE=2; RANK=1 LOCAL_RANK=1 python job.py & RANK=0 LOCAL_RANK=0 python job.py"
    cause = bench.start(f"watch -- sh -c '{ranks}; exit 1'").fails("rank-left-early")
    assert (cause["ranks"], "status is 0" in " ".join(cause["evidence"])) == ([1], False)
