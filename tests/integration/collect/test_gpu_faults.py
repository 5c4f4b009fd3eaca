"""A GPU that fails under a real launch. The driver is made up, and the ranks only say that they are on it."""

import pytest

from support.fake_nvml import change, fake_nvml, was_listed
from support.launching import until

JOB = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
up()
hold()
if RANK == 1:
    {trouble}
dist.barrier()
"""


def start(bench, trouble, flags=""):
    """Two nodes, with a GPU each. Returns their launchers and drivers once both ranks are up."""
    bench.script(JOB.format(trouble=trouble))
    drivers = [fake_nvml(bench.folder, 1) for _ in range(2)]
    env = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    nodes = [bench.node(n, flags, env={**env, **drivers[n], "NCCL_HOSTID": f"node{n}"}) for n in range(2)]
    for driver, pid in zip(drivers, bench.pids(2), strict=True):
        change(driver, 0, process=pid)
    # `status` makes each node read its driver, and a rank's GPU is known once the driver has listed its process.
    until(lambda: bench.start(f"status {nodes[0].run_dir}").wait() == 0 and all(map(was_listed, drivers)))
    return nodes, drivers


@pytest.mark.fires("gpu-fault")
def test_cuda_error_after_a_memory_error_is_blamed_on_the_gpu_on_every_node(bench):
    nodes, drivers = start(bench, 'raise RuntimeError("CUDA error: unspecified launch failure")')
    change(drivers[1], 0, ecc=1)
    bench.go()
    for node in nodes:
        cause = node.fails("gpu-fault")
        assert cause["ranks"] == [1] and "uncorrectable memory error" in cause["summary"]


@pytest.mark.fires("gpu-fault")
def test_stall_on_a_lost_gpu_is_blamed_on_it(bench):
    nodes, drivers = start(bench, "time.sleep(600)", "--notice_after 1 --hang_timeout 4")
    change(drivers[1], 0, lost=1)
    bench.go()
    assert nodes[0].fails("gpu-fault")["ranks"] == [1]


@pytest.mark.fires("gpu-fault")
def test_job_that_moves_is_warned_of_a_faulty_gpu_and_not_stopped(bench):
    nodes, drivers = start(bench, "pass")
    change(drivers[1], 0, remap_failed=1)
    bench.start(f"status {nodes[0].run_dir}").wait()
    assert nodes[0].finding("gpu-fault")["severity"] == "warning"
    bench.go()
    for node in nodes:
        node.succeeds()


@pytest.mark.spares("gpu-fault")
def test_cuda_error_on_a_healthy_gpu_is_the_scripts(bench):
    nodes, _ = start(bench, 'raise RuntimeError("CUDA error: unspecified launch failure")')
    bench.go()
    nodes[0].fails("rank-crashed")
    assert "gpu-fault" not in nodes[0].codes
