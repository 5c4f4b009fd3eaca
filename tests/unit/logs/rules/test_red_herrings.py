"""Model-composed logs in which a line that usually names the cause is beside the point."""
# ruff: noqa: E501 (Messages are kept whole, so that a search finds them.)

import pytest

from rankcall.model.finding import Certainty

from support import log_messages as m
from support.log_messages import C10D, DONE, STEPS, torchrun_fails, traceback, watchdog
from support.logs import explain, explain_text, verdict

GIT = "git@example.org: Permission denied (publickey).\nusing the cached copy\n"
SSH = "ssh: connect to host storage port 22: Connection timed out\nusing the cached copy\n"
PREPARING = "".join(f"reading shard {shard}\n" for shard in range(60))
TIME_LIMIT = m.cancelled("TIME LIMIT")
SECOND_BIND = (
    "[E socket.cpp:436] [c10d] The server socket has failed to listen on any local network address. "
    "(errno: 98 - Address already in use).\n"
)
XID = "[8812.1] NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.\n"
KERNEL_KILL = "[8812.1] Out of memory: Killed process 4242 (java) total-vm:9000kB\n"
PORT_EVENT = "gpu-a:7:9 [0] ib.cc:9 NCCL WARN NET/IB : mlx5_3:1 Got async event : port error\n"
COMPLETION = "NET/IB : Got completion from peer 198.51.100.11<41530> with status=12 opcode=0 len=0 vendor err 129"
REFUSED = "socketStartConnect: Connect to {}<40417> failed : Connection refused"
LOOKUP = "[W socket.cpp:601] [c10d] The IPv6 network addresses of (gpu-a, 29500) cannot be retrieved (gai error: -2)\n"
DIAL = "DistNetworkError: The client socket has timed out after 900s while trying to connect to (gpu-a, 29500)."
FRAGMENTED = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 4.00 GiB. GPU 0 has a total capacity of 79.15 GiB of "
    "which 1.02 GiB is free. Process 4242 has 78.10 GiB memory in use. Of the allocated memory 30.00 GiB is allocated by "
    "PyTorch, and 47.00 GiB is reserved by PyTorch but unallocated."
)
ARGUMENTS = "Namespace(nnodes=2, node_rank=0, lr=0.001)\n"


def crash(error, rank, *inner):
    return traceback(error, rank, *inner) + torchrun_fails(rank, 1)


def second_run(text):
    """The same launcher's output, with other pids."""
    return text.replace(" 900 ", " 950 ").replace(" 100", " 200")


def fingerprints(rank, op, other, other_op):
    return traceback(
        f"RuntimeError: Detected mismatch between collectives on ranks. Rank {rank} is running collective: "
        f"CollectiveFingerPrint(SequenceNumber=9, OpType={op}), but Rank {other} is running collective: "
        f"CollectiveFingerPrint(SequenceNumber=9, OpType={other_op}).",
        rank,
    )


# fmt: off
OVERRULED = {
    "srun refuses the next step after the time limit": (("interrupted", []), [
        STEPS + TIME_LIMIT + "srun: error: Unable to create step for job 7: Job/step already completing or completed\n"]),
    "srun refuses a step that asks for too much": (("config-invalid", []), [
        "srun: error: Unable to create step for job 7: More processors requested than permitted\n"]),
    "the script's own git fails, and the job goes on": (None, [GIT]),
    "the script's own ssh fails long before the time limit": (("interrupted", []), [SSH + PREPARING + TIME_LIMIT]),
    "c10d's second bind, long before the time limit": (("interrupted", []), [SECOND_BIND + PREPARING + TIME_LIMIT]),
    "an old Xid beside a job that finished": (None, [STEPS + DONE, XID]),
    "another program's kill beside a job that finished": (None, [STEPS + DONE, KERNEL_KILL]),
    "an old Xid beside a time limit": (("interrupted", []), [STEPS + TIME_LIMIT, XID]),
    "an idle port's event before a mismatch": (("collective-mismatch", [0]), [
        PORT_EVENT + watchdog(0, 5, "BROADCAST") + watchdog(1, 5) + watchdog(2, 5) + torchrun_fails(0, -6, ranks=3)]),
    "the rank's own allocator holds the memory, in a container": (("gpu-out-of-memory", [0]), [crash(FRAGMENTED, 0)]),
    "Gloo refuses an argument": (("rank-crashed", [1]), [
        crash("RuntimeError: ProcessGroupGloo::allgather: invalid tensor size at index 0 (expected (2), got (3))", 1)]),
    "every rank says that it is done with an epoch": (("rank-stuck", [3]), [
        STEPS + "".join(f"rank {rank} finished epoch 2\n" for rank in range(4))
        + "".join(watchdog(rank, 5000) for rank in range(3)) + torchrun_fails(0, -6)]),
    "a majority of those who spoke is no majority of the job": (("collective-mismatch", []), [
        fingerprints(0, "BROADCAST", 2, "ALLREDUCE") + fingerprints(1, "BROADCAST", 2, "ALLREDUCE")
        + torchrun_fails(0, 1, ranks=8)]),
    "our Accelerator's debug mode raises on the innocent too": (("collective-mismatch", []), [
        crash("rankcall.train.errors.DistributedOperationException: The ranks do not agree on this collective:\n"
              "  ranks 0-1: [8]\n  ranks 2-3: [9]", 0)]),
    "an earlier run in the same nohup.out": (("gpu-out-of-memory", [1]), [
        crash("KeyError: 'labels'", 2) + STEPS + second_run(crash("RuntimeError: CUDA out of memory.", 1))]),
    "the script prints its unused defaults on each node": (None, [ARGUMENTS + PREPARING, ARGUMENTS + PREPARING]),
}

UNPROVEN = {
    "a node that prints no progress loses a peer over RDMA": [
        m.nccl_starts("gpu-b", "bond0", "198.51.100.12", 1, route="NET/IB/0") + m.nccl_error(COMPLETION, 1)],
    "an overlay's interface, and a peer that has died": [
        m.nccl_starts("gpu-a", "flannel.1", "198.51.100.11"),
        m.nccl_starts("gpu-b", "flannel.1", "198.51.100.12", 1) + m.nccl_error(REFUSED.format("198.51.100.11"), 1)],
    "a link-local address, and a peer that has died": [m.nccl_error(REFUSED.format("fe80::1%ib0"), 1)],
    "one failed lookup, and then a firewall": [LOOKUP + m.launcher_error(DIAL)],
    "an Xid of unknown age": [STEPS + watchdog(0, 5000) + torchrun_fails(0, -6), XID],
    "a kernel's kill of unknown age": [STEPS + watchdog(0, 5000) + torchrun_fails(0, -6), KERNEL_KILL],
    "launchers that disagree, and have not yet timed out": [m.torchrun_settings(0), m.torchrun_settings(0)],
    "an ssh error that no launcher has passed on": [SSH],
}
# fmt: on


@pytest.mark.parametrize("name", OVERRULED)
def test_red_herring_does_not_hide_what_happened(tmp_path, name):
    expected, logs = OVERRULED[name]
    assert verdict(explain_text(tmp_path, *logs)) == expected


@pytest.mark.parametrize("name", UNPROVEN)
def test_guess_is_called_a_guess(tmp_path, name):
    cause = explain_text(tmp_path, *UNPROVEN[name]).findings[0]
    assert (cause.is_error, cause.certainty) == (True, Certainty.LIKELY)


def test_nccl_on_dockers_bridge_is_proven_when_that_address_is_dialled(tmp_path):
    main = m.nccl_starts("gpu-a", "docker0", "203.0.113.1")
    other = m.nccl_starts("gpu-b", "eth0", "198.51.100.12", 1) + m.nccl_error(REFUSED.format("203.0.113.1"), 1)
    cause = explain_text(tmp_path, main, other).findings[0]
    assert (cause.code.value, cause.certainty, list(cause.nodes)) == ("wrong-interface", Certainty.PROVEN, ["gpu-a"])


def test_last_attempt_in_torchruns_log_folder_is_explained(tmp_path):
    for attempt, error in [(9, "KeyError: 'labels'"), (10, "RuntimeError: CUDA out of memory.")]:
        (folder := tmp_path / "none_abc" / f"attempt_{attempt}" / str(attempt % 2)).mkdir(parents=True)
        (folder / "stderr.log").write_text(STEPS * attempt + traceback(error, None, (C10D, "barrier")))
    report = explain(tmp_path)
    assert verdict(report) == ("gpu-out-of-memory", [0])
    assert "attempt_9" in report.findings[-1].evidence[0]


def test_log_that_is_named_twice_is_not_taken_for_two_nodes(tmp_path, monkeypatch):
    waited = "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined."
    (tmp_path / "job.log").write_text(m.launcher_error(waited))
    monkeypatch.chdir(tmp_path)
    assert verdict(explain(tmp_path, "job.log")) == ("node-missing", [])
