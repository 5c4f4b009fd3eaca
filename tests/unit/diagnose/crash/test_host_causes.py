import pytest

from rankcall.diagnose.crash.host_causes import host_cause
from rankcall.diagnose.host import risks
from rankcall.diagnose.host.checklist import findings
from rankcall.diagnose.network.in_use import in_use
from rankcall.model.calls import Frame
from rankcall.model.codes import Code
from rankcall.model.failures import Clue, ClueKind, Ending, Raised
from rankcall.model.finding import BrokenPath, Finding, PathEnd
from rankcall.model.hosts import Limits
from rankcall.model.ranks import JobSnapshot, RankView


def cause(message="", signal="", clue=None, status=1, ours=False, causes=(), suspects=()):
    ending = Ending(None if signal else status, signal, ours, [Clue(clue)] if clue else [])
    raised = Raised(*message.split(": ", 1), causes=causes) if message else None
    view = RankView(rank=3, host="gpu-a", ending=ending, raised=raised)
    return host_cause([view], JobSnapshot(world=4, ranks=[view], suspects=suspects))


@pytest.mark.fires("shm-too-small", "disk-full", "gpu-out-of-memory", "host-out-of-memory", "memlock-too-low")
@pytest.mark.fires("file-limit-too-low", "rdma-fault", "gpu-duplicate", "gpu-unavailable", "gpu-fault")
@pytest.mark.parametrize(
    ("evidence", "verdict"),
    [
        ({"signal": "SIGBUS", "clue": ClueKind.SHM_SHORT}, "shm-too-small proven"),
        ({"signal": "SIGBUS"}, "shm-too-small likely"),
        (
            {"message": "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error."},
            "shm-too-small likely",
        ),
        (
            {"message": "RuntimeError: unable to write to file </torch_1_2_0>: No space left on device"},
            "shm-too-small proven",
        ),
        ({"message": "OSError: [Errno 28] No space left on device: 'out/model.pt'"}, "disk-full proven"),
        (
            {"message": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB"},
            "gpu-out-of-memory proven",
        ),
        ({"message": "KeyError: 'x'", "causes": ["RuntimeError: CUDA out of memory."]}, "gpu-out-of-memory likely"),
        ({"signal": "SIGKILL", "clue": ClueKind.OOM_VICTIM}, "host-out-of-memory proven"),
        ({"status": 137, "clue": ClueKind.OOM_NEARBY}, "host-out-of-memory likely"),
        ({"message": "OSError: [Errno 24] Too many open files"}, "file-limit-too-low proven"),
        ({"message": "E: Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"}, "memlock-too-low likely"),
        ({"message": "E: Call to ibv_modify_qp failed with 101 Network is unreachable"}, "rdma-fault likely"),
        (
            {"message": "E: Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 17000"},
            "gpu-duplicate proven",
        ),
        ({"message": "RuntimeError: CUDA error: invalid device ordinal"}, "gpu-unavailable proven"),
    ],
)
def test_death_that_is_the_hosts_doing(evidence, verdict):
    finding = cause(**evidence)
    assert f"{finding.code} {finding.certainty.value}" == verdict
    assert (finding.ranks, finding.nodes) == ([3], ["gpu-a"])


@pytest.mark.spares("shm-too-small", "disk-full", "gpu-out-of-memory", "host-out-of-memory")
@pytest.mark.parametrize(
    "evidence",
    [
        {"signal": "SIGKILL"},
        {"signal": "SIGKILL", "ours": True, "clue": ClueKind.OOM_NEARBY},
        {"signal": "SIGBUS", "clue": ClueKind.SHM_ROOMY},
        {"signal": "SIGSEGV", "clue": ClueKind.SHM_SHORT},
        {"message": "KeyError: 'labels'", "clue": ClueKind.DISK_SHORT},
        {"message": "KeyError: 'labels'", "clue": ClueKind.OOM_NEARBY},
        {"message": "RuntimeError: CUDA error: an illegal memory access was encountered"},
    ],
)
def test_other_deaths_are_not_blamed_on_the_host(evidence):
    assert cause(**evidence) is None


def test_risk_that_a_rank_dies_of_lends_its_numbers():
    [warning] = findings({"files": {0: risks.open_files(Limits(64, 4096, None), 4)}}, ["gpu-a"])
    assert "ulimit -n 4096" in cause("OSError: [Errno 24] Too many open files", suspects=[warning]).fix


@pytest.mark.parametrize(
    ("second", "used"),
    [
        ({"backends": ["gloo"], "interfaces": {"GLOO_SOCKET_IFNAME": "lo"}}, True),
        ({"backends": ["gloo"], "interfaces": {"GLOO_SOCKET_IFNAME": "eth0"}}, False),
        ({"backends": ["nccl"], "interfaces": {"GLOO_SOCKET_IFNAME": "lo"}}, False),
        ({}, False),
        ({"raised": Raised("RuntimeError", "Gloo connectFullMesh failed")}, True),
    ],
)
def test_broken_path_counts_only_while_the_ranks_use_it(second, used):
    path = BrokenPath("gloo", [PathEnd(0, 0, ""), PathEnd(1, 1, "lo")])
    suspect = Finding(code=Code.WRONG_INTERFACE, summary="", fix="", paths=[path])
    assert in_use(suspect, [RankView(rank=0, host="a"), RankView(rank=1, host="b", **second)]) is used


def test_lock_that_finds_no_space_is_short_of_shared_memory_and_not_of_disk():
    stack = [Frame("/usr/lib/python3.11/multiprocessing/synchronize.py", 57, "__init__")]
    view = RankView(rank=0, host="gpu-a", raised=Raised("OSError", "[Errno 28] No space left on device", stack))
    assert host_cause([view], JobSnapshot(world=1, ranks=[view])).code is Code.SHM_TOO_SMALL


@pytest.mark.parametrize(
    ("cudas", "others"),
    [
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "the server is busy or unavailable"),
        ("CUDA error: system not yet initialized", "logging system not yet initialized"),
    ],
)
def test_cudas_words_from_another_library_accuse_no_gpu(cudas, others):
    assert cause(f"RuntimeError: {cudas}").code is Code.GPU_UNAVAILABLE
    assert cause(f"RuntimeError: {others}") is None
