"""torch 2.16 records nccl2 through its common hook. Here that hook records a backend that completes late, as a GPU
does, under each of NCCL's names. The ranks are real, and run on CPUs."""

import pytest
import torch_releases

from support.hangs.rig import run

pytestmark = pytest.mark.slow  # It needs an environment with that torch.

BACKEND = """
    class Queued(dist.Work):
        def __init__(self):
            super().__init__()
            self.outcome = torch.futures.Future()
        def wait(self, timeout=None):
            return True  # As on a GPU, where it only orders streams.
        def get_future_result(self):
            return self.outcome

    class Late(torch._C._distributed_c10d.Backend):
        def __init__(self, store, rank, size, timeout):
            super().__init__(rank, size)
            self.gloo, self.count = dist.ProcessGroupGloo(store, rank, size, timeout), 0
            self.works = []
        def getBackendName(self):
            return "nccl2"
        def _get_sequence_number_for_group(self):
            return self.count
        def queue(self, transfer):
            self.count += 1
            self.works.append(work := Queued())
            transfer.get_future().add_done_callback(lambda _: work.outcome.set_result(0))
            return work
        def allreduce(self, tensors, options):
            return self.queue(self.gloo.allreduce(tensors))
        def barrier(self, options):
            return self.queue(self.gloo.barrier())

    def synchronize():
        backend = backends[0]
        while not all(work.outcome.done() for work in backend.works):
            sum(range(10_000)), time.sleep(0.005)

    backends = []
    dist.Backend.register_backend(NAME, lambda *given: backends.append(Late(*given)) or backends[-1], devices=["cpu"])
    dist.init_process_group("cpu:" + NAME, "file://" + os.path.abspath("store"), rank=RANK, world_size=WORLD)
    for _ in range(5):
        dist.all_reduce(torch.ones(2))
    synchronize()
"""


@pytest.fixture(scope="module")
def launch():
    python, _ = torch_releases.environment("2.16", torch_releases.CACHE)

    def start(folder, source, name="nccl2", **options):
        return run(folder, f"    NAME = {name!r}{BACKEND}{source}", joined=False, python=str(python), **options)

    return start


@pytest.mark.parametrize("name", ["nccl", "nccl2", "nccl-lazy"])
def test_a_mismatch_is_proven_at_the_lines_that_issued_it(tmp_path, launch, name):
    source = """
    if RANK == 0:
        dist.all_reduce(torch.ones(8))  # blame
    else:
        dist.barrier()  # blame
    synchronize()
    """
    outcome = launch(tmp_path, source, name)
    assert (outcome.cause.code, list(outcome.cause.ranks)) == ("collective-mismatch", [0]), outcome.log
    assert outcome.lines(outcome.cause) == outcome.marked()


def test_cpus_that_run_ahead_of_a_late_rank_draw_a_notice_and_finish(tmp_path, launch):
    source = """
    time.sleep(6 if RANK == 2 else 0)
    for size in range(1, 40):
        dist.all_reduce(torch.ones(size))
    synchronize()
    """
    outcome = launch(tmp_path, source, notice_after=1)
    assert outcome.succeeded and set(outcome.codes) == {"rank-stuck"}, (outcome.findings, outcome.log)
    assert list(outcome.findings[0].ranks) == [2]
