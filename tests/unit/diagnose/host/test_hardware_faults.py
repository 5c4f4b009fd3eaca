"""When a GPU or a port is blamed for a failure or a stall, and when it is not."""

import pytest

from rankcall.diagnose.host.hardware_faults import explain, warnings
from rankcall.model.codes import Code
from rankcall.model.failures import Raised
from rankcall.model.finding import Finding, Severity
from rankcall.model.nodes import EventKind, GpuStatus, NodeEvent, NodeView
from rankcall.model.ranks import JobSnapshot, RankView

CUDA_ERROR = Raised(type="torch.AcceleratorError", message="CUDA error: unspecified launch failure")
OWN_ERROR = Raised(type="KeyError", message="'labels'")
PEER_GONE = Raised(type="torch.distributed.DistBackendError", message="ncclRemoteError: remote process exited")


def xid(number, gpu=1, age=1):
    return NodeEvent(
        kind=EventKind.XID, age=age, gpu=gpu, number=number, detail=f"NVRM: Xid (PCI:0000:11:00): {number},"
    )


def event(kind, gpu=1, age=1):
    return NodeEvent(kind=kind, age=age, gpu=gpu)


def node(*events, container=False, **rest):
    """Ranks 0 and 1 are on GPUs 0 and 1. Someone else's job is on GPU 2, which a container hides."""
    pids = [9000, 9001, 9002] if container else [100, 101, 555]
    gpus = [GpuStatus(index=index, pids=[pid], visible=index < 2 or not container) for index, pid in enumerate(pids)]
    return NodeView(host="gpu-a", gpus=gpus, events=events, **rest)


def judged(hardware, code, raised=None, severity=Severity.ERROR, still=0, backend="nccl"):
    """`code` is what the other rules have said of rank 1."""
    ranks = [
        RankView(
            rank=rank, host="gpu-a", pid=100 + rank, backends=[backend], raised=raised if rank else None, still=still
        )
        for rank in (0, 1)
    ]
    finding = Finding(code=code, severity=severity, summary="rank 1 is in trouble", ranks=[1], fix="As before.")
    return explain(finding, JobSnapshot(world=2, ranks=ranks, nodes=[hardware]))


@pytest.mark.fires("gpu-fault")
@pytest.mark.parametrize(
    ("fault", "certainty"),
    [
        (xid(79), "proven"),
        (xid(48), "proven"),
        (event(EventKind.GPU_LOST), "proven"),
        (xid(94), "likely"),
        (event(EventKind.ECC), "likely"),
        (event(EventKind.NVLINK_DOWN), "likely"),
    ],
)
def test_cuda_error_on_a_faulty_gpu_is_the_hardwares(fault, certainty):
    cause = judged(node(xid(45), fault), Code.RANK_CRASHED, CUDA_ERROR)
    assert (cause.code, cause.certainty.value, cause.nodes, cause.ranks) == ("gpu-fault", certainty, ["gpu-a"], [1])
    assert cause.summary.startswith("GPU 1 on gpu-a") and "--exclude=gpu-a" in cause.fix


@pytest.mark.fires("gpu-fault")
def test_in_a_container_the_gpu_is_only_the_likely_cause():
    cause = judged(node(xid(79), container=True), Code.RANK_CRASHED, CUDA_ERROR)
    assert (cause.code, cause.certainty.value, cause.ranks) == ("gpu-fault", "likely", [1])


@pytest.mark.fires("gpu-fault")
def test_lost_gpu_explains_a_long_stall_and_leaves_it_a_warning():
    lost = node(event(EventKind.GPU_LOST, gpu=0, age=600))
    told = judged(lost, Code.RANK_STUCK, severity=Severity.WARNING, still=595)
    assert (told.code, told.severity, told.ranks) == ("gpu-fault", Severity.WARNING, [0])


@pytest.mark.spares("gpu-fault")
@pytest.mark.parametrize(
    ("hardware", "code", "raised"),
    [
        pytest.param(node(xid(79)), Code.RANK_CRASHED, OWN_ERROR, id="the script's own error"),
        pytest.param(node(xid(79, gpu=2)), Code.RANK_CRASHED, CUDA_ERROR, id="another job's GPU"),
        pytest.param(node(xid(79, gpu=2), container=True), Code.RANK_CRASHED, CUDA_ERROR, id="a hidden GPU"),
        pytest.param(node(xid(94, age=3600)), Code.RANK_CRASHED, CUDA_ERROR, id="a fault that the job outlived"),
        pytest.param(node(xid(45)), Code.RANK_CRASHED, CUDA_ERROR, id="an Xid that follows any kill"),
        pytest.param(node(xid(79)), Code.COLLECTIVE_MISMATCH, None, id="a mismatch"),
    ],
)
def test_unrelated_event_changes_nothing(hardware, code, raised):
    cause = judged(hardware, code, raised)
    assert (cause.code, list(cause.evidence), cause.fix) == (code, [], "As before.")


@pytest.mark.spares("gpu-fault")
@pytest.mark.parametrize(
    ("hardware", "code", "raised", "words"),
    [
        (node(xid(31)), Code.RANK_CRASHED, CUDA_ERROR, "usually the program's fault"),
        (node(event(EventKind.ECC, gpu=0)), Code.RANK_CRASHED, CUDA_ERROR, "GPU 0 on gpu-a"),
        (node(event(EventKind.ROW_REMAP_PENDING)), Code.RANK_STUCK, None, "row of memory"),
        (node(ras=["DEAD: 1 job process"]), Code.RANK_STUCK, None, "RAS reports DEAD"),
        (node(driver_silent=40), Code.RANK_STUCK, None, "has not answered for 40 s"),
    ],
)
def test_event_that_proves_nothing_is_only_evidence(hardware, code, raised, words):
    cause = judged(hardware, code, raised)
    assert cause.code is code and [words in line for line in cause.evidence] == [True]


@pytest.mark.fires("rdma-fault")
def test_port_that_went_down_is_the_likely_cause_only_where_nothing_else_is_known():
    down = node(NodeEvent(kind=EventKind.PORT_DOWN, age=20, port="mlx5_0:1"))
    cause = judged(down, Code.CAUSE_UNKNOWN, PEER_GONE)
    assert (cause.code, cause.certainty.value, cause.nodes) == ("rdma-fault", "likely", ["gpu-a"])
    assert judged(down, Code.RANK_STUCK).evidence == ["RDMA port mlx5_0:1 on gpu-a went down."]
    assert judged(down, Code.CAUSE_UNKNOWN, PEER_GONE, backend="gloo").code is Code.CAUSE_UNKNOWN


@pytest.mark.fires("gpu-fault")
def test_moving_job_gets_one_warning_for_each_faulty_gpu():
    told = warnings(node(xid(48), event(EventKind.ECC), xid(63), xid(13, gpu=0), xid(79, gpu=2), container=True))
    assert [(each.severity, "Xid 48" in each.summary) for each in told] == [(Severity.WARNING, True)]
