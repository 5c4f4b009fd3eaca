"""Pieces of model-composed logs, in the wording of the programs that print them."""
# ruff: noqa: E501 (Messages are kept whole, so that a search finds them.)

PACKAGES = "/opt/env/lib/python3.10/site-packages"
C10D = f"{PACKAGES}/torch/distributed/distributed_c10d.py"
STEPS = "".join(f"{{'loss': 1.{step}, 'epoch': 0.{step}}}\n" for step in range(1, 6))
DONE = "{'train_runtime': 61.9, 'train_loss': 1.7, 'epoch': 1.0}\n"
PEER_CLOSED = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [198.51.100.12]:77"
)
GLOO_TIMEOUT = (
    "RuntimeError: [../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] "
    "Timed out waiting 1800000ms for recv operation to complete"
)


def labelled(prefix, text):
    return "".join(f"{prefix}{line}\n" for line in text.splitlines())


def traceback(error, rank=None, *inner, line=88, source="train(model)"):
    """`inner` is (file, function) pairs, outermost first. Before torch 2.3 there is no rank in front."""
    text = f'Traceback (most recent call last):\n  File "/home/user/train.py", line {line}, in <module>\n    {source}\n'
    text += "".join(f'  File "{file}", line 10, in {function}\n    return call()\n' for file, function in inner)
    return labelled("" if rank is None else f"[rank{rank}]: ", text + error)


def nccl_error(last, rank=None, kind="unhandled system error (run with NCCL_DEBUG=INFO for details)"):
    error = "torch.distributed.DistBackendError: NCCL error in: ../torch/csrc/distributed/c10d/NCCLUtils.hpp:317, "
    return traceback(f"{error}{kind}, NCCL version 2.21.5\nLast error:\n{last}", rank, (C10D, "barrier"))


def launcher_error(error):
    return (
        'Traceback (most recent call last):\n  File "/opt/env/bin/torchrun", line 8, in <module>\n    sys.exit(main())\n'
        f'  File "{PACKAGES}/torch/distributed/launcher/api.py", line 260, in launch_agent\n    result = agent.run()\n'
        f"{error}\n"
    )


def torchrun_fails(local_rank, status, *, ranks=4, first=0, host="gpu-a", old=False):
    """torchrun's report of one failure, after it has stopped the node's other ranks."""

    def head(level):
        if old:
            return f"{'WARNING' if level == 'W' else 'ERROR'}:torch.distributed.elastic.multiprocessing.api:"
        return f"{level}0311 10:00:00.100000 900 torch/distributed/elastic/multiprocessing/api.py:897] "

    pid = 1000 + local_rank
    text = "".join(
        f"{head('W')}Sending process {other} closing signal SIGTERM\n"
        for other in range(1000, 1000 + ranks)
        if other != pid
    )
    text += (
        f"{head('E')}failed (exitcode: {status}) local_rank: {local_rank} (pid: {pid}) of binary: /opt/env/bin/python\n"
    )
    return text + launcher_error(
        f"torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n{'=' * 50}\ntrain.py FAILED\n{'-' * 50}\n"
        f"Failures:\n  <NO_OTHER_FAILURES>\n{'-' * 50}\nRoot Cause (first observed failure):\n[0]:\n"
        f"  time      : 2025-03-11_10:00:00\n  host      : {host}\n"
        f"  rank      : {first + local_rank} (local_rank: {local_rank})\n  exitcode  : {status} (pid: {pid})\n"
        f"  error_file: <N/A>\n  traceback : To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html\n"
        f"{'=' * 50}"
    )


def torchrun_settings(node_rank, nodes=2, endpoint="gpu-a:29500", pid=900):
    rows = {
        "max_nodes": nodes,
        "nproc_per_node": 4,
        "rdzv_backend": "static",
        "rdzv_endpoint": endpoint,
        "rdzv_configs": f"{{'rank': {node_rank}, 'timeout': 900}}",
    }
    head = f"I0311 10:00:00.100000 {pid} torch/distributed/launcher/api.py:194]   "
    return "".join(f"{head}{name:<17}: {value}\n" for name, value in rows.items())


def deepspeed_fails(status):
    head = "[2025-03-11 17:10:24,378] [{}] [launch.py:319:sigkill_handler] "
    kills = "".join(f"{head.format('INFO')}Killing subprocess {pid}\n" for pid in range(301, 305))
    return f"{kills}{head.format('ERROR')}['python', 'train.py', '--local_rank=3'] exits with return code = {status}\n"


def watchdog(rank, number, op="ALLREDUCE", size=1, *, group="0(default_pg)", group_rank=None):
    head, own = f"[rank{rank}]:[E311 10:10:00.1 ProcessGroupNCCL.cpp:616]", rank if group_rank is None else group_rank
    return (
        f"{head} [Rank {own}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number}, OpType={op}, "
        f"NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600013 milliseconds before timing out.\n"
        f"{head} [PG ID 0 PG GUID {group} Rank {own}]  failure detected by watchdog at work sequence id: {number} "
        f"PG status: last enqueued work: {number}, last completed work: {number - 1}\n"
    )


def old_watchdog(rank, number, op="ALLREDUCE"):
    return (
        f"[E ProcessGroupNCCL.cpp:828] [Rank {rank}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={number}, OpType={op}, Timeout(ms)=1800000) ran for 1804000 milliseconds before timing out.\n"
    )


def dump_signal(rank, enqueued):
    return (
        f"[rank{rank}]:[E311 10:10:01.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received "
        "a dump signal due to a collective timeout from  rank 0 and we will try our best to dump the debug info. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {enqueued}.This is most likely caused by\n"
    )


def nccl_starts(host, interface, address, rank=0, size=2, route=""):
    """With a route, the start completes."""
    head = f"{host}:70{rank}:70{rank} [0] NCCL INFO"
    text = f"{head} Bootstrap : Using {interface}:{address}<0>\n"
    if route:
        text += f"{head} Channel 00/0 : 0[0] -> 1[1] via {route}\n"
        text += f"{head} ncclCommInitRank comm 0x55 rank {rank} nranks {size} cudaDev 0 busId 17000 - Init COMPLETE\n"
    return text


def cancelled(reason=""):
    why = f" DUE TO {reason}" if reason else ""
    return f"slurmstepd: error: *** JOB 7 ON gpu-a CANCELLED AT 2025-03-11T13:00:09{why} ***\n"


def signalled(number):
    warning = "W0311 18:22:04.379000 900 torch/distributed/elastic/agent/server/api.py:704] "
    error = f"torch.distributed.elastic.multiprocessing.api.SignalException: Process 900 got signal: {number}"
    return f"{warning}Received {number} death signal, shutting down workers\n{launcher_error(error)}"
