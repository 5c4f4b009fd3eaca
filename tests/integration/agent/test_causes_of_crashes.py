"""An exception is the cause even before it has ended its process, and a fault on many ranks names them all."""

import pytest

from support.launching import until
from support.on_hosts import failed, run

pytestmark = pytest.mark.slow

WORK = """
    import threading, torch, torch.distributed as dist

    def work():
        dist.barrier()
        if dist.get_rank() == 1:
            raise KeyError("labels")
        dist.all_reduce(torch.ones(1))
"""
JOIN = '    dist.init_process_group("gloo")'
TORCHRUN = "torchrun --standalone --nproc_per_node 2 --hang_timeout 15 job.py"
WAYS_OUT = {
    "a long finally block": f"""
{JOIN}
    try:
        work()
    finally:
        dist.destroy_process_group()
        time.sleep(600)
    """,
    "a teardown that blocks": f"""
{JOIN}
    try:
        work()
    finally:
        threading.Event().wait()
    """,
    "the script's own hook": f"""
{JOIN}
    sys.excepthook = lambda *_: print("Something went wrong")
    threading.Thread(target=time.sleep, args=[600]).start()
    work()
    """,
    "mp.spawn": """
    def main(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        work()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(main, nprocs=2)
    """,
}


@pytest.mark.fires("rank-crashed")
@pytest.mark.parametrize("way", WAYS_OUT)
def test_exception_on_its_way_out_is_the_cause_with_its_type_and_line(bench, way):
    bench.script(WORK + WAYS_OUT[way])
    cause = bench.start("python job.py" if way == "mp.spawn" else TORCHRUN).fails("rank-crashed")
    assert (cause["ranks"], cause["locations"][0]["line"]) == ([1], bench.line_of("raise KeyError"))
    assert "KeyError: 'labels'" in cause["summary"]


@pytest.mark.fires("rank-crashed")
def test_cause_is_printed_in_full_while_the_wrapper_still_runs(bench):
    bench.script("raise KeyError('labels')")
    job = bench.start("sh -c 'torchrun --standalone job.py; until [ -e go ]; do sleep 0.1; done; exit 1'")
    until(lambda: "more: rankcall explain rank-crashed" in job.stderr)
    bench.go()
    job.fails("rank-crashed")


@pytest.mark.netns
@pytest.mark.fires("rank-crashed")
@pytest.mark.parametrize(
    ("nodes", "each", "ranks", "shared"),
    [
        (2, 1, [0, 1], "That is every rank,"),
        (2, 2, [2, 3], "They are all on node1."),
        (3, 1, [1, 2], "They are on every node but the first, node0."),
    ],
)
def test_fault_on_many_ranks_names_them_all_and_what_they_share(hosts, nodes, each, ranks, shared):
    network = hosts(nodes)
    script = f"""\
import torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
assert dist.get_rank() not in {ranks}
dist.barrier()
"""
    for host in network.hosts:
        (host.home / "job.py").write_text(script)
    cause = failed(run(network, "launch", "--cpu job.py", ranks=each), "rank-crashed")
    assert cause["ranks"] == ranks and shared in "\n".join(cause["evidence"]), cause
