"""Model-composed logs of the kinds of fault that public reports show, and healthy logs that look like them."""
# ruff: noqa: E501 (Messages are kept whole, so that a search finds them.)

import pytest

from rankcall.model.finding import Certainty

from support import log_messages as m
from support.log_messages import C10D, DONE, PACKAGES, STEPS, labelled, torchrun_fails, traceback, watchdog
from support.logs import explain_text, verdict

DIAL = "The client socket has timed out after 900s while trying to connect to ({}, {})."
LOOKUP = (
    "[W socket.cpp:601] [c10d] The IPv6 network addresses of ({}, 29500) cannot be retrieved "
    "(gai error: -2 - Name or service not known).\n"
)
ONE_OF_TWO = m.launcher_error(
    "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 1/2 clients joined."
)
CUDA_OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 2 has a total capacity of 79.15 GiB of "
    "which 1.02 GiB is free. Including non-PyTorch memory, this process has 78.10 GiB memory in use."
)
NO_ROUTE = "socketStartConnect: Connect to {}<40417> failed : No route to host"
TOKENIZING = "Map:  92%|█████████▏| 920000/1000000 [29:58<02:36, 511.00 examples/s]\n"
EXTENSIONS = "Using /home/user/.cache/torch_extensions/py310_cu124 as PyTorch extensions root...\n"
TO_OBJECT = (C10D, "all_gather_object"), (C10D, "_tensor_to_object")
RNG = (
    (f"{PACKAGES}/accelerate/utils/random.py", "synchronize_rng_state"),
    (f"{PACKAGES}/torch/random.py", "set_rng_state"),
)


def dial_fails(address="gpu-a", port=29500):
    return m.launcher_error(f"torch.distributed.DistNetworkError: {DIAL.format(address, port)}")


def time_out(ranks, number=5000, **options):
    return "".join(watchdog(rank, number, **options) for rank in ranks)


def crash(error, rank=2, *inner):
    return STEPS + traceback(error, rank, *inner) + torchrun_fails(rank, 1)


def fault(name, code, ranks, *logs):
    return pytest.param(code, ranks, logs, id=name, marks=pytest.mark.fires(code))


# fmt: off
FOUNDING_CASES = [
    fault("two ports, left to time out", "port-mismatch", [],
          "+ accelerate launch --machine_rank 0 --main_process_port 29500 train.py\n" + ONE_OF_TWO,
          dial_fails("203.0.113.10", 34646)),
    fault("stuck in prepare, left to time out", "data-path-blocked", [],
          m.nccl_starts("vm-a", "eth0", "198.51.100.11", 0, route="NET/Socket/0") + watchdog(0, 1, "ALLGATHER"),
          m.nccl_starts("vm-b", "eth0", "198.51.100.12", 1, route="NET/Socket/0") + watchdog(1, 1, "ALLGATHER")),
    fault("the test that lied: exit code -7", "shm-too-small", None,
          labelled("stderr: ", torchrun_fails(0, -7, ranks=8, old=True))),
    fault("the test that lied: a corrupted broadcast", "data-corrupted", [],
          labelled("stderr: ", traceback("RuntimeError: Invalid mt19937 state", None, *RNG)
                   + torchrun_fails(1, 1, ranks=2, old=True))),
    fault("the test that lied: a timeout, then success", "gpu-p2p-broken", [],
          labelled("stderr: ", m.old_watchdog(0, 1, "BROADCAST") + m.old_watchdog(1, 1, "BROADCAST")
                   + torchrun_fails(0, -6, ranks=2, old=True))
          + "Test is a success! You are ready for your distributed training!\n"),
    fault("the test that lied: its own assertion", "rank-crashed", None,
          labelled("stderr: ", traceback("AssertionError: Did not obtain the same model on CPU or distributed training."))),
    fault("sixteen ranks: the first barrier", "rdma-fault", [],
          *(m.nccl_starts(f"gpu-{node}", "bond0", f"198.51.100.1{node}", 4 * node, 16, "NET/IB/0")
            + time_out(range(4 * node, 4 * node + 4), 1) for node in range(4))),
    fault("sixteen ranks: unpickling while in step", "data-corrupted", [],
          STEPS + traceback(m.PEER_CLOSED, 0, (C10D, "all_gather")) + torchrun_fails(0, 1),
          traceback("_pickle.UnpicklingError: invalid load key, '\\x00'.", 6, *TO_OBJECT)
          + torchrun_fails(2, 1, first=4, host="gpu-b")),
    fault("the talkative shell", "config-invalid", [],
          "[2024-01-01 10:00:00,000] [INFO] [runner.py:463:main] Using IP address of /opt/cuda.bashrc for node pod-0\n"
          + labelled("pod-1: ", LOOKUP.format("/opt/cuda.bashrc") * 5)),
]

STARTS = [
    fault("unknown keys", "config-invalid", [], traceback(
        "ValueError: The config file at a.yaml had unknown keys (['debg']), please try upgrading your `accelerate`", None,
        (f"{PACKAGES}/accelerate/commands/launch.py", "launch_command"))),
    fault("script lacks --local-rank", "config-invalid", [],
          "usage: train.py [-h]\ntrain.py: error: unrecognized arguments: --local-rank=0\n" + torchrun_fails(0, 2)),
    fault("unexpanded variable", "config-invalid", [], LOOKUP.format("$MASTER_ADDR")),
    fault("each node meets itself", "config-invalid", [],
          m.torchrun_settings(0, endpoint="localhost:29500") + ONE_OF_TWO,
          m.torchrun_settings(1, endpoint="localhost:29500") + dial_fails("localhost")),
    fault("batch sizes", "config-conflict", [], traceback(
        "AssertionError: Check batch related parameters. train_batch_size is not equal to micro_batch_per_gpu * "
        "gradient_acc_step * world_size 32 != 4 * 1 * 4") + m.deepspeed_fails(1)),
    fault("node counts differ", "config-mismatch", [],
          m.torchrun_settings(0, nodes=3) + ONE_OF_TWO.replace("1/2", "2/3"), m.torchrun_settings(1, nodes=2)),
    fault("two launchers in one unlabelled file", "duplicate-node-rank", [],
          m.torchrun_settings(0, pid=900) + m.torchrun_settings(0, pid=77) + ONE_OF_TWO * 2),
    fault("both host the store", "duplicate-node-rank", [], labelled("0: ", ONE_OF_TWO) + labelled("1: ", ONE_OF_TWO)),
    fault("old barrier", "node-missing", [], traceback(
        "RuntimeError: Timed out initializing process group in store based barrier on rank: 0, for key: "
        "store_based_barrier_key:1 (world_size=8, worker_count=6, timeout=0:30:00)") + torchrun_fails(0, 1, old=True)),
    fault("eight ranks over three nodes", "config-mismatch", [],
          m.torchrun_settings(0, 3).replace(": 4", ": 2") + ONE_OF_TWO.replace("1/2", "6/8"),
          *(m.torchrun_settings(node, 3).replace(": 4", ": 2") for node in (1, 2))),
    fault("one node's key is unknown, and the other times out", "ssh-failed", [],
          "gpu-b: Host key verification failed.\npdsh@gpu-a: gpu-b: ssh exited with exit code 255\n"
          + labelled("gpu-a: ", traceback(ONE_OF_TWO.splitlines()[-1]) + m.deepspeed_fails(1))),
    fault("c10d rendezvous", "node-missing", [],
          m.launcher_error("torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError")),
    fault("old address in use", "port-in-use", [], traceback("RuntimeError: Address already in use")),
    fault("accelerate's port check", "port-in-use", [], traceback(
        "ConnectionError: Tried to launch distributed communication on port `29500`, but another process is utilizing it.")),
    fault("deepspeed's ssh check", "ssh-failed", [], traceback(
        "subprocess.CalledProcessError: Command 'ssh -o PasswordAuthentication=no gpu-a hostname' returned non-zero "
        "exit status 255.", None, (f"{PACKAGES}/deepspeed/launcher/runner.py", "main"))),
    fault("pdsh without a key", "ssh-failed", [],
          "gpu-b: user@gpu-b: Permission denied (publickey,password).\npdsh@gpu-a: gpu-b: ssh exited with exit code 255\n"),
    fault("name not in /etc/hosts", "name-unresolvable", [], LOOKUP.format("gpu-a") * 9 + dial_fails()),
    fault("IPv6 in brackets", "name-unresolvable", [], LOOKUP.format("[2001:db8::1]") * 9),
    fault("main node out of reach", "main-unreachable", [], dial_fails("198.51.100.11")),
    fault("nobody has the address", "main-address-not-local", [],
          m.torchrun_settings(0) + dial_fails(), m.torchrun_settings(1) + dial_fails()),
    fault("build lock, still waiting", "stale-state", [], "loading model\n" + EXTENSIONS * 4),
]

NETWORK = [
    fault("Gloo on 127.0.1.1, torch 1.x", "wrong-interface", [], traceback(
        "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:799] connect [127.0.1.1]:2311: Connection refused")),
    fault("NCCL on lo hangs", "wrong-interface", [],
          m.nccl_starts("gpu-a", "lo", "127.0.0.1"), m.nccl_starts("gpu-b", "lo", "127.0.0.1", 1)),
    fault("no such interface", "wrong-interface", [0],
          m.nccl_error("Bootstrap : no socket interface found", 0, "internal error") + torchrun_fails(0, 1)),
    fault("two networks", "wrong-interface", [],
          m.nccl_starts("gpu-a", "eno1", "198.51.100.11"),
          m.nccl_starts("gpu-b", "eno2", "203.0.113.12", 1) + m.nccl_error(NO_ROUTE.format("198.51.100.11"), 1)),
    fault("behind NAT", "address-translated", [],
          "MASTER_ADDR=203.0.113.10\n" + m.nccl_error(NO_ROUTE.format("10.0.0.4"), 1)),
    fault("firewall, NCCL 2.24", "data-path-blocked", [], m.nccl_error(
        "socketPollConnect: connect to 198.51.100.11<40417> returned Connection timed out, exceeded error retry count "
        "after 35 attempts", 1)),
    fault("large packets vanish", "mtu-mismatch", [],
          *(m.nccl_starts(f"gpu-{rank}", "eth0", f"198.51.100.1{rank}", rank, route="NET/Socket/0")
            + watchdog(rank, 3, "BROADCAST", 50_000_000) for rank in range(2))),
    fault("RDMA, NCCL 2.7", "rdma-fault", [],
          "gpu-a:7:9 [0] transport/net_ib.cc:839 NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0, vendor "
          "err 129\n" + traceback("RuntimeError: NCCL error: unhandled system error, NCCL version 2.7.8")),
    fault("RDMA set-up", "rdma-fault", [], m.nccl_error("Call to ibv_modify_qp failed with error Invalid argument", 0)),
    fault("NCCL says versions differ", "version-mismatch", [],
          m.nccl_error("Mismatched NCCL version detected : rank 8 version 22705 rank 0 version 22602", 0, "invalid usage")),
    fault("no peer access", "gpu-p2p-broken", [0], m.nccl_error(
        "Cuda failure 'peer access is not supported between these two devices'", 0, "unhandled cuda error")),
]

HOSTS = [
    fault("GPU memory among bystanders", "gpu-out-of-memory", [2],
          STEPS + traceback(m.PEER_CLOSED, 0) + traceback(CUDA_OOM, 2) + watchdog(1, 70) + torchrun_fails(1, -6)),
    fault("GPU memory, no prefixes", "gpu-out-of-memory", [1],
          traceback(CUDA_OOM) + torchrun_fails(1, 1, old=True)),
    fault("Slurm's memory limit", "host-out-of-memory", [3], STEPS + torchrun_fails(3, -9)
          + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.\n"),
    fault("disk full", "disk-full", None, crash("OSError: [Errno 28] No space left on device: 'out/model.bin'", 0)),
    fault("loader's bus error", "shm-too-small", None, crash(
        "RuntimeError: DataLoader worker (pid 77) is killed by signal: Bus error. It is possible that dataloader's "
        "workers are out of shared memory. Please try to raise your shared memory limit.")),
    fault("NCCL's shared memory", "shm-too-small", None, m.nccl_error(
        "Error while creating shared memory segment /dev/shm/nccl-abc (size 9637888)", 1) + torchrun_fails(1, 1)),
    fault("locked memory", "memlock-too-low", None,
          m.nccl_error("Call to ibv_reg_mr failed with error Cannot allocate memory", 1) + torchrun_fails(1, 1)),
    fault("NCCL's warning alone", "gpu-duplicate", [],
          "gpu-a:7:9 [0] init.cc:573 NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 17000\n"),
    fault("an abort in C++", "gpu-fault", [3],
          STEPS + "terminate called after throwing an instance of 'c10::Error'\n"
          "  what():  CUDA error: uncorrectable ECC error encountered\n" + torchrun_fails(3, -6, old=True)),
    fault("an earlier run holds the GPU", "stale-state", [], traceback(
        "RuntimeError: CUDA out of memory. Tried to allocate 20.00 MiB (GPU 0; 15.78 GiB total capacity; 1.20 GiB already "
        "allocated; 9.75 MiB free; 1.30 GiB reserved in total by PyTorch)") + m.deepspeed_fails(1)),
    fault("fell off the bus", "gpu-fault", [], STEPS + time_out([0, 1, 3]) + torchrun_fails(0, -6),
          "[8812.1] NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.\n"),
    fault("ECC", "gpu-fault", None, crash("RuntimeError: CUDA error: uncorrectable ECC error encountered")),
    fault("fabric manager", "gpu-unavailable", None, crash(
        "RuntimeError: Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
        "NumCudaDevices() that might have already set an error? Error 802: system not yet initialized")),
    fault("more ranks than GPUs", "gpu-unavailable", None, crash("RuntimeError: CUDA error: invalid device ordinal")),
    fault("one GPU twice", "gpu-duplicate", None, m.nccl_error(
        "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 17000", 1, "invalid usage") + torchrun_fails(1, 1)),
]

RUNNING = [
    fault("old watchdog lines", "collective-mismatch", [0],
          STEPS + m.old_watchdog(0, 900, "ALLGATHER") + "".join(m.old_watchdog(rank, 900) for rank in (1, 2, 3))),
    fault("two ranks have no majority", "collective-mismatch", [],
          STEPS + watchdog(0, 900, "BROADCAST") + watchdog(1, 900) + torchrun_fails(1, -6, ranks=2)),
    fault("fingerprints", "collective-mismatch", [], crash(
        "RuntimeError: Detected mismatch between collectives on ranks. Rank 1 is running collective: CollectiveFingerPrint("
        "SequenceNumber=9, OpType=ALLGATHER, TensorShape=[256]), but Rank 0 is running collective: CollectiveFingerPrint("
        "SequenceNumber=9, OpType=ALLGATHER, TensorShape=[2048]).", 1)),
    fault("Accelerate's debug mode", "collective-mismatch", [2], crash(
        "accelerate.utils.operations.DistributedOperationException: Cannot apply desired operation due to shape mismatches. "
        "All shapes across devices must be valid.\n\nOperation: `gather`\nInput shapes:\n  - Process 0: [8, 64]\n"
        "  - Process 1: [8, 64]\n  - Process 2: [8, 96]\n  - Process 3: [8, 64]", 0)),
    fault("parameter counts", "model-mismatch", None, crash(
        "RuntimeError: DDP expects same model across all ranks, but Rank 2 has 291 params, while rank 0 has inconsistent "
        "293 params.")),
    fault("what a script says of a rank decides nothing", "rank-stuck", [3],
          STEPS + "rank 3 finished its shard\n" + time_out([0, 1, 2]) + torchrun_fails(0, -6)),
    fault("store wait while tokenizing", "rank-busy", [0], TOKENIZING + traceback(
        "RuntimeError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by "
        "key '0', but store->get('0') got error: Socket Timeout", None, (C10D, "barrier"))
          + torchrun_fails(1, 1, ranks=2, old=True)),
    fault("Gloo barrier while tokenizing", "rank-busy", [0], TOKENIZING
          + "".join(traceback(m.GLOO_TIMEOUT, rank, (C10D, "barrier")) for rank in (1, 2, 3)) + torchrun_fails(1, 1)),
    fault("a long save", "rank-busy", [0],
          STEPS + "Saving model checkpoint to out\n" + time_out([1, 2, 3]) + torchrun_fails(1, -6)),
    fault("an absurd length is no lack of memory", "data-corrupted", [], crash(
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory.", 2, (C10D, "all_gather_object"))),
    fault("garbage while out of step", "collective-mismatch", [0],
          STEPS + traceback("_pickle.UnpicklingError: invalid load key", 3, *TO_OBJECT) + watchdog(0, 70, "BROADCAST")
          + time_out([1, 2], 70, op="ALLGATHER")),
    fault("a node's file just stops", "node-lost", [], "rank 0 ready\n" + crash(m.PEER_CLOSED, 0), "rank 4 ready\n" + STEPS),
    fault("one rank never times out", "rank-stuck", [2], STEPS + time_out([0, 1, 3]) + torchrun_fails(0, -6)),
    fault("a rank's counters lag", "rank-stuck", [3],
          STEPS + watchdog(0, 5000) + m.dump_signal(1, 5000) + m.dump_signal(3, 4999) + torchrun_fails(0, -6)),
    fault("monitored barrier", "rank-stuck", [1],
          crash("RuntimeError: [Rank 0]: Ranks 1 failed to pass monitoredBarrier in 30000 ms", 0, (C10D, "monitored_barrier"))),
    fault("loader timeout", "rank-stuck", [2], crash("RuntimeError: DataLoader timed out after 60 seconds")),
    fault("the quiet cause on another node", "rank-crashed", [5],
          STEPS + time_out(range(4)) + torchrun_fails(0, -6),
          traceback("FileNotFoundError: [Errno 2] No such file or directory: 'tmp.pth.tar'", 5)
          + torchrun_fails(1, 1, first=4, host="gpu-b")),
    fault("a caught error long before", "rank-crashed", [1],
          traceback("ConnectionError: hub") + STEPS + traceback("KeyError: 'labels'") + torchrun_fails(1, 1, old=True)),
    fault("a harmless refusal before", "rank-crashed", [1],
          LOOKUP.format("gpu-a") * 4 + traceback("ImportError: no flash_attn") + torchrun_fails(1, 1)),
    fault("the crash that refused the connection", "rank-crashed", [0],
          traceback("KeyError: 'path'", 0) + m.nccl_error(NO_ROUTE.format("198.51.100.11"), 1) + torchrun_fails(0, 1)),
    fault("a crash, then Slurm's clean-up", "rank-crashed", [1],
          labelled("0: ", crash("ValueError: NaN loss", 1)) + "srun: error: gpu-a: task 0: Exited with exit code 1\n"
          + m.cancelled() + labelled("1: ", m.signalled(15))),
    fault("others print progress after the crash", "rank-crashed", [1],
          traceback("KeyError: 'labels'") + STEPS + torchrun_fails(1, 1, old=True)),
    fault("a caught error hours before a kill", "rank-killed", [1],
          traceback("KeyError: 'labels'") + STEPS + torchrun_fails(1, -9)),
    fault("rankcall's own verdict", "rank-frozen", [], STEPS + traceback(m.GLOO_TIMEOUT, 0)
          + "error[rank-frozen]: rank 3 is stopped\n\n  fix: Resume it.\n"),
    fault("mp.spawn", "rank-crashed", [1], traceback(
        "torch.multiprocessing.spawn.ProcessRaisedException: \n\n-- Process 1 terminated with the following error:\n"
        + traceback("KeyError: 'labels'"))),
    fault("DeepSpeed names the last rank, whoever failed", "rank-killed", [], STEPS + m.deepspeed_fails(-9)),
    fault("a task is killed", "rank-killed", [2], labelled("0: ", STEPS + traceback(m.PEER_CLOSED, 0))
          + "srun: error: gpu-b: task 2: Killed\nsrun: error: gpu-a: task 0: Exited with exit code 1\n"),
    fault("a node falls silent", "node-lost", [],
          labelled("[pod/job-1/main] ", STEPS) + labelled("[pod/job-0/main] ", STEPS + time_out(range(4))
                                                          + torchrun_fails(0, -6))),
    fault("time limit", "interrupted", [], STEPS + m.cancelled("TIME LIMIT") + m.signalled(15)),
    fault("preemption, with the loader's complaint", "interrupted", [], STEPS + m.cancelled("PREEMPTION")
          + traceback("RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated. ", 0)),
    fault("Ctrl-C", "interrupted", [], STEPS + "^C" + traceback("KeyboardInterrupt")),
    fault("subgroups rightly differ", "cause-unknown", [],
          STEPS + "".join(watchdog(rank, 70, "ALLGATHER" if rank else "ALLREDUCE", group=str(1 + bool(rank)), group_rank=0)
                          for rank in (0, 1)) + torchrun_fails(0, -6)),
    fault("one of eight reports", "cause-unknown", [], STEPS + watchdog(5, 70) + torchrun_fails(5, -6, ranks=8)),
    fault("only a bystander's node", "cause-unknown", [], crash(m.PEER_CLOSED, 0)),
    fault("an impossible count", "cause-unknown", [], crash(
        "RuntimeError: DDP expects same model across all ranks, but Rank 2 has 128 params, while rank 0 has inconsistent "
        "1506656875 params.")),
    fault("NCCL gives no reason", "cause-unknown", [], m.nccl_error("", 1) + torchrun_fails(1, 1)),
    fault("only the summary", "cause-unknown", [], "Root Cause (first observed failure):\n[0]:\n"),
]

HEALTHY = {
    "the main node came late": "[E socket.cpp:957] [c10d] " + DIAL.format("gpu-a", 29500) + "\n" + STEPS,
    "IPv6 lookups": LOOKUP.format("gpu-a") * 8 + STEPS,
    "IPv6 lookups, then other output": LOOKUP.format("198.51.100.11") * 8 + "model loaded\n",
    "c10d's second bind": "[E socket.cpp:436] [c10d] The server socket has failed to listen on any local network address. "
    "(errno: 98 - Address already in use).\n" + STEPS,
    "a caught out-of-memory": traceback(CUDA_OOM) + "halving the batch size\n" + STEPS + DONE,
    "a retried download": "requests.exceptions.ConnectionError: Read timed out.\nRetrying in 1s\n" + STEPS,
    "a destructor at exit": STEPS + "Exception ignored in: <function Pool.__del__>\n" + traceback("OSError: [Errno 9] x"),
    "a logger's thread": STEPS + "Exception in thread NetStatThr:\n" + traceback("BrokenPipeError: [Errno 32] Broken pipe"),
    "the store shut down first": STEPS + DONE + "[rank1]:[W311 10:00:00.1 ProcessGroupNCCL.cpp:1659] [PG ID 0 PG GUID "
    "0(default_pg) Rank 1] Failed to check the \"should dump\" flag on TCPStore, (maybe TCPStore server has shut down too "
    "early), with error: failed to recv, got 0 bytes\n",
    "the exit barrier": STEPS + traceback("RuntimeError: Socket Timeout", None, (f"{PACKAGES}/api.py", "_exit_barrier")),
    "Gloo on loopback, on one node": "[W ProcessGroupGloo.cpp:715] Warning: Unable to resolve hostname to a (local) address."
    " Using the loopback address as fallback.\n" + STEPS,
    "CUDA at exit": STEPS + "gpu-a:7:9 [0] alloc.h:9 NCCL WARN Cuda failure 'driver shutting down'\n",
    "an upload failed after the end": STEPS + DONE + "requests.exceptions.ConnectionError: Read timed out.\n",
    "an idle port's event": "gpu-a:7:9 [0] ib.cc:9 NCCL WARN NET/IB : mlx5_3:1 Got async event : port error\n" + STEPS,
    "an extension being built": EXTENSIONS + "Building extension module fused_adam...\n" + EXTENSIONS * 3,
    "ranks echo one node rank": "".join(labelled(f"{task}: ", "NODE_RANK=0 NNODES=2\n") for task in range(8)),
    "git over ssh": "git@example.org: Permission denied (publickey).\nusing the cached copy\n" + STEPS,
    "samples about errors": STEPS + "sample: 'CUDA out of memory' means\nValueError: is an exception\nKilled\n" + STEPS,
    "a restart that trained": STEPS + crash("KeyError: 'labels'").partition("\nTraceback")[0] + "\n" + STEPS + DONE,
    "a second run in the same file": crash("KeyError: 'labels'") + STEPS + DONE,
    "NCCL has just started": m.nccl_starts("gpu-a", "eth0", "198.51.100.11", route="P2P/IPC"),
    "a pod that was not killed": '"OOMKilled": false,\n' + STEPS,
}
# fmt: on


@pytest.mark.parametrize(("code", "ranks", "logs"), [*FOUNDING_CASES, *STARTS, *NETWORK, *HOSTS, *RUNNING])
def test_fault_is_named(tmp_path, code, ranks, logs):
    report = explain_text(tmp_path, *logs)
    found_code, found_ranks = verdict(report)
    assert found_code == code
    assert ranks is None or found_ranks == ranks
    assert report.findings[0].fix


@pytest.mark.spares(
    "main-unreachable", "name-unresolvable", "port-in-use", "gpu-out-of-memory", "wrong-interface",
    "rdma-fault", "stale-state", "duplicate-node-rank", "ssh-failed", "host-out-of-memory",
    "cause-unknown",
)  # fmt: skip
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_log_gets_no_error(tmp_path, name):
    assert verdict(explain_text(tmp_path, HEALTHY[name])) is None


def test_recovered_job_keeps_the_earlier_cause_as_a_warning(tmp_path):
    (finding,) = explain_text(tmp_path, HEALTHY["a restart that trained"]).findings
    assert (finding.severity.value, finding.code.value, list(finding.ranks)) == ("warning", "rank-crashed", [2])


def test_last_attempt_is_explained_when_every_attempt_failed(tmp_path):
    first = crash("KeyError: 'labels'", 1).partition("\nTraceback")[0] + "\n"
    assert verdict(explain_text(tmp_path, first + crash(CUDA_OOM, 2))) == ("gpu-out-of-memory", [2])


def test_undecidable_log_lists_causes_in_order_and_one_command(tmp_path):
    cause = explain_text(tmp_path, dial_fails()).findings[0]
    assert cause.certainty is Certainty.LIKELY
    listed = [line.split(":")[0] for line in cause.evidence if line[1:3] == ". "]
    assert listed[:2] == ["1. main-unreachable", "2. port-mismatch"]
    assert cause.fix.count("`rankcall ") == 1


def test_failed_jobs_misspelt_variable_is_pointed_out(tmp_path):
    report = explain_text(tmp_path, "+ export NCC_DEBUG=INFO NCCL_IB_DISABLE=1\n" + dial_fails())
    assert [finding.code.value for finding in report.findings] == ["main-unreachable", "env-typo"]


def test_rank_that_the_log_does_not_name_is_not_given_a_number(tmp_path):
    abort = "  what():  [enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 8 vs 4\n"
    cause = explain_text(tmp_path, abort + m.deepspeed_fails(-6)).findings[0]
    assert (cause.code.value, cause.summary[:15], list(cause.ranks)) == ("collective-mismatch", "a rank received", [])


def test_cause_points_at_the_users_line(tmp_path):
    (place,) = explain_text(tmp_path, crash("KeyError: 'labels'", 2, (C10D, "barrier"))).findings[0].locations
    assert (place.rank, place.file, place.line, place.text) == (2, "/home/user/train.py", 88, "train(model)")


def test_watchdogs_stack_gives_each_side_its_line(tmp_path):
    def stack(rank, line):
        return (
            f"[rank{rank}]:[E311 10:10:00.1 ProcessGroupNCCL.cpp:733] Stack trace of the failed collective: \n"
            f"#0 all_reduce from {C10D}:2968\n#1 <module> from /home/user/train.py:{line}\n\n"
        )

    log = (
        watchdog(0, 900, "BROADCAST") + stack(0, 40) + "".join(watchdog(rank, 900) + stack(rank, 50) for rank in (1, 2))
    )
    places = explain_text(tmp_path, STEPS + log).findings[0].locations
    assert {place.line: list(place.ranks) for place in places} == {40: [0], 50: [1, 2]}


def test_shuffled_tracebacks_of_two_errors_are_not_pinned_on_a_rank_or_line(tmp_path):
    own, felt = traceback("KeyError: 'labels'", line=7), traceback(m.PEER_CLOSED, line=9)
    shuffled = "".join(a + b for a, b in zip(own.splitlines(True), felt.splitlines(True), strict=True))
    cause = explain_text(tmp_path, shuffled + torchrun_fails(0, 1, ranks=2, old=True)).findings[0]
    assert "KeyError" in cause.summary
    assert (list(cause.ranks), list(cause.locations)) == ([], [])
