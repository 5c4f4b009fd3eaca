"""Healthy jobs that look stalled or out of step, on real Gloo ranks. Each pause lasts for several snapshots."""

import pytest

from support.hangs.rig import run

LEGAL = {
    "sizes that differ by design": """
        nap = lambda: time.sleep(1.6 if RANK == 2 else 0)
        sent, received = [RANK + 1] * WORLD, [peer + 1 for peer in range(WORLD)]
        dist.all_reduce(torch.ones(2, 3) if RANK else torch.ones(6))
        dist.broadcast(torch.ones(2) if RANK == 0 else torch.zeros(8, dtype=torch.uint8), 0)
        dist.gather(torch.ones(3), [torch.ones(3) for _ in range(WORLD)] if RANK == 1 else None, dst=1)
        dist.scatter(torch.ones(3), [torch.ones(3) for _ in range(WORLD)] if RANK == 0 else None, src=0)
        dist.all_gather_object([None] * WORLD, "x" * 100 * RANK)
        dist.monitored_barrier()
        nap()
        dist.all_to_all_single(torch.empty(sum(received)), torch.ones(sum(sent)), received, sent)
    """,
    "asynchronous calls on two groups in opposite orders": """
        groups = [None, dist.new_group()][:: -1 if RANK else 1]
        first = dist.all_reduce(torch.ones(1), group=groups[0], async_op=True)
        time.sleep(2.5 if RANK else 0)
        dist.all_reduce(torch.ones(1), group=groups[1])
        first.wait()
    """,
    "a pipeline with a recv from any rank": """
        if RANK:
            dist.recv(torch.ones(1), RANK - 1 if RANK == 1 else None)
        time.sleep(2.5 if RANK == 0 else 0)
        if RANK < WORLD - 1:
            for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, torch.ones(1), RANK + 1)]):
                work.wait()
        dist.barrier()
    """,
    "a pending call while its rank waits elsewhere for a slow one": """
        pair, other = dist.new_group([0, 1]), dist.new_group([0, 2])
        if RANK == 0:
            work = dist.barrier(pair, async_op=True)
            dist.monitored_barrier(other)
            dist.send(torch.ones(1), 1)
            work.wait()
        elif RANK == 1:
            dist.recv(torch.ones(1), 0)
            dist.barrier(pair)
        else:
            time.sleep(2.5)
            dist.monitored_barrier(other)
    """,
    "a subgroup that goes on after another rank has finished": """
        pair = dist.new_group([0, 1])
        if RANK < 2:
            time.sleep(2.5 * RANK)
            dist.barrier(pair)
    """,
    "groups made again, at different times": """
        dist.all_reduce(torch.ones(5))
        time.sleep(2 if RANK == 2 else 0)
        dist.destroy_process_group()
        join("again")
        dist.barrier()
    """,
    "uneven batches under join, with other models in other groups": """
        groups = [dist.new_group([0, 1]), dist.new_group([2])]
        DDP(torch.nn.Linear(2, 2 + RANK // 2), process_group=groups[RANK // 2])
        model = DDP(torch.nn.Linear(2, 2))
        with model.join():
            for step in range(1 + RANK):
                time.sleep(2 if step == 2 else 0)
                model(torch.ones(2)).sum().backward()
    """,
}


@pytest.mark.spares(
    "collective-mismatch", "model-mismatch", "rank-left-early", "rank-stuck", "rank-busy", "rank-frozen"
)
@pytest.mark.parametrize("case", LEGAL)
def test_a_legal_job_is_neither_stopped_nor_accused(tmp_path, case):
    outcome = run(tmp_path, LEGAL[case], notice_after=60)
    assert outcome.succeeded, (outcome.findings, outcome.log)
    assert outcome.findings == []


def test_the_probe_leaves_threads_random_numbers_and_the_compiler_alone(tmp_path):
    source = """
        import random, warnings
        state, threads = random.getstate(), threading.active_count()
        time.sleep(2 * RANK)
        dist.barrier()
        assert (random.getstate(), threading.active_count(), threads) == (state, 1, 1)
        def step(data):
            dist.all_reduce(data)
            return data * 2
        assert torch.compile(step, backend="eager", fullgraph=True)(torch.ones(1)).item() == 4
        def exchange(data):
            (dist.isend if RANK else dist.irecv)(data + 1, 1 - RANK).wait()
            return data * 2
        with warnings.catch_warnings(record=True) as caught:
            torch.compile(exchange, backend="eager")(torch.ones(1))
        assert not any("probe" in warning.filename + str(warning.message) for warning in caught)
        assert not any("probe" in str(reason) for reason in torch._dynamo.utils.counters["graph_break"])
    """
    outcome = run(tmp_path, source, world=2, notice_after=60)
    assert outcome.succeeded and not outcome.findings, (outcome.findings, outcome.log)


def test_a_child_with_the_same_rank_and_a_default_group_of_its_own_is_not_compared(tmp_path):
    """As torch's asynchronous checkpointing starts one. It ends while the ranks still wait for each other."""
    source = """
        import multiprocessing
        context = multiprocessing.get_context("fork")
        joined = context.Event()
        def checkpoint():
            joined.wait()
            join("checkpoint")
            time.sleep(2 if RANK == 1 else 0)
            dist.all_reduce(torch.ones(7))
        child = context.Process(target=checkpoint)
        child.start()
        join()
        time.sleep(0.3)
        joined.set()
        if RANK == 0:
            child.join()
            time.sleep(1)
        dist.barrier()
        child.join()
        assert child.exitcode == 0
    """
    outcome = run(tmp_path, source, joined=False, notice_after=60)
    assert outcome.succeeded and not outcome.findings, (outcome.findings, outcome.log)
