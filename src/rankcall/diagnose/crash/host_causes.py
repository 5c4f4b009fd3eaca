"""Failures of a rank that are the host's doing: no memory, no room, a limit, a device."""

import re
from dataclasses import dataclass

from rankcall.diagnose import fixes
from rankcall.diagnose.locations import locations
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.hosts import Clue
from rankcall.model.ranks import JobSnapshot, RankView

LONGEST_QUOTE = 400

# What happened to the rank, and the fix.
_STORIES = {
    Code.SHM_TOO_SMALL: ("ran out of shared memory in /dev/shm", fixes.SHM),
    Code.DISK_FULL: ("found a disk full", fixes.DISK),
    Code.HOST_OUT_OF_MEMORY: (
        "ran out of host memory",
        "Use fewer loader workers or ranks on a node, load the model on one rank only or in shards, or raise the "
        "limit (Docker `--memory`, Slurm `--mem`, Kubernetes `limits.memory`).",
    ),
    Code.GPU_OUT_OF_MEMORY: (
        "ran out of GPU memory",
        "Lower the batch size and accumulate gradients, turn on gradient checkpointing, or shard the model "
        "(FSDP, ZeRO). `nvidia-smi` shows whether another process holds memory.",
    ),
    Code.MEMLOCK_TOO_LOW: ("could not lock memory for RDMA", fixes.MEMLOCK),
    Code.FILE_LIMIT_TOO_LOW: ("ran out of file descriptors", fixes.OPEN_FILES),
    Code.GPU_DUPLICATE: ("shares its GPU with another rank", fixes.ONE_GPU_EACH),
    Code.GPU_UNAVAILABLE: (
        "could not use its GPU",
        "Compare `nvidia-smi` on that node with CUDA_VISIBLE_DEVICES, the number of ranks and `torch.version.cuda`.",
    ),
    Code.RDMA_FAULT: (
        "failed in an RDMA call",
        "Run `rankcall check` with the same flags: it lists the usable values of NCCL_IB_HCA and NCCL_IB_GID_INDEX. "
        "NCCL_IB_DISABLE=1 falls back to TCP, which is slower.",
    ),
    Code.VERSION_MISMATCH: ("met a rank with another NCCL version", fixes.SAME_SOFTWARE),
    Code.WRONG_INTERFACE: (
        "found no network interface by the name that it was given",
        "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to a name that `ip -brief address` shows there, or unset them.",
    ),
}
CODES = frozenset(_STORIES)
_CLUES = {
    Code.SHM_TOO_SMALL: (Clue.SHM_SHORT, Clue.SHM_ROOMY),
    Code.DISK_FULL: (Clue.DISK_SHORT,),
    Code.HOST_OUT_OF_MEMORY: (Clue.OOM_VICTIM, Clue.OOM_NEARBY),
}


@dataclass(frozen=True)
class Sign:
    """Words of a dying rank that point to a cause."""

    code: Code
    pattern: str
    certainty: Certainty = Certainty.PROVEN
    needs: Clue | None = None
    unless: Clue | None = None
    raised_in: str = ""  # The end of the path of the file that raised the exception.


_NO_SPACE = r"No space left on device"
_KILLED = r"^Killed by SIGKILL|worker \(pid \d+\) is killed by signal: Killed"
_WORKER_BUS_ERROR = r"bus error encountered in worker|is killed by signal: Bus error"

# The first that matches wins. The messages are those of torch, CPython, CUDA, NCCL, libibverbs and Slurm.
SIGNS = (
    Sign(Code.FILE_LIMIT_TOO_LOW, r"Too many open files(?! in system)"),
    Sign(Code.FILE_LIMIT_TOO_LOW, r"received 0 items of ancdata", Certainty.LIKELY),
    Sign(Code.SHM_TOO_SMALL, rf"</torch_\w+>.*{_NO_SPACE}|/dev/shm/.*{_NO_SPACE}|{_NO_SPACE}.*/dev/shm/"),
    # glibc keeps a semaphore, such as the lock of a loader's queue, in /dev/shm, and the error names no file.
    Sign(Code.SHM_TOO_SMALL, _NO_SPACE, raised_in="multiprocessing/synchronize.py"),
    Sign(Code.SHM_TOO_SMALL, r"unable to allocate shared memory\(shm\)|failed to extend /dev/shm/"),
    Sign(Code.SHM_TOO_SMALL, rf"{_WORKER_BUS_ERROR}|^Killed by SIGBUS", needs=Clue.SHM_SHORT),
    Sign(Code.SHM_TOO_SMALL, rf"{_WORKER_BUS_ERROR}|Error while creating shared memory segment", Certainty.LIKELY),
    # A mapped file that has been cut short gives SIGBUS too.
    Sign(Code.SHM_TOO_SMALL, r"^Killed by SIGBUS", Certainty.LIKELY, unless=Clue.SHM_ROOMY),
    Sign(
        Code.SHM_TOO_SMALL,
        r"worker \(pid\(s\) [\d, ]+\) exited unexpectedly",
        Certainty.LIKELY,
        Clue.SHM_SHORT,
        Clue.OOM_NEARBY,
    ),
    Sign(Code.DISK_FULL, rf"{_NO_SPACE}|Disk quota exceeded"),
    Sign(Code.DISK_FULL, r"PytorchStreamWriter failed writing|unexpected pos \d+ vs", needs=Clue.DISK_SHORT),
    Sign(Code.DISK_FULL, r"PytorchStreamWriter failed writing file", Certainty.LIKELY),
    Sign(Code.GPU_OUT_OF_MEMORY, r"\b(?:CUDA|HIP|XPU)(?: error:)? out of memory|Cuda failure (?:2 )?'out of memory'"),
    Sign(Code.GPU_OUT_OF_MEMORY, r"CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED", Certainty.LIKELY),
    Sign(
        Code.MEMLOCK_TOO_LOW,
        r"Call to ibv_(?:reg_mr|create_[cq][qp])\w* failed.*Cannot allocate memory",
        Certainty.LIKELY,
    ),
    Sign(Code.HOST_OUT_OF_MEMORY, _KILLED, needs=Clue.OOM_VICTIM),
    Sign(Code.HOST_OUT_OF_MEMORY, rf"{_KILLED}|\) exited unexpectedly", Certainty.LIKELY, needs=Clue.OOM_NEARBY),
    Sign(Code.HOST_OUT_OF_MEMORY, r"Detected \d+ oom[-_]kill event|OOMKilled|[Oo]ut of memory: Kill(?:ed)? process"),
    Sign(
        Code.HOST_OUT_OF_MEMORY, r"^(?:[\w.]+\._Array)?MemoryError\b|DefaultCPUAllocator: (?:can't allocate|not enough)"
    ),
    Sign(Code.HOST_OUT_OF_MEMORY, r"std::bad_alloc|\[Errno 12\] Cannot allocate memory", Certainty.LIKELY),
    Sign(Code.GPU_DUPLICATE, r"Duplicate GPU detected|Multiple Ranks are using the same GPU"),
    Sign(Code.GPU_UNAVAILABLE, r"invalid device ordinal|No CUDA GPUs are available|no CUDA-capable device is detected"),
    Sign(Code.GPU_UNAVAILABLE, r"Found no NVIDIA driver|NVIDIA driver on your system is too old|no GPUs found"),
    Sign(Code.GPU_UNAVAILABLE, r"driver version is insufficient|CUDA-capable device.* busy or unavailable"),
    Sign(Code.GPU_UNAVAILABLE, r"(?:CUDA|Cuda|\b802\b).*system not yet initialized"),
    Sign(Code.GPU_UNAVAILABLE, r"Torch not compiled with CUDA enabled|uncorrectable ECC error"),
    Sign(Code.GPU_UNAVAILABLE, r"uncorrectable NVLink error|CUDA driver initialization failed|GPU is lost"),
    Sign(Code.GPU_UNAVAILABLE, r"Unexpected error from cudaGetDeviceCount|Driver/library version mismatch"),
    Sign(Code.VERSION_MISMATCH, r"Mismatched NCCL version detected"),
    Sign(Code.RDMA_FAULT, r"Call to ibv_\w+(?:\(\))? failed|NET/IB ?: .*incompatible", Certainty.LIKELY),
    Sign(Code.WRONG_INTERFACE, r"Unable to find address for: |Bootstrap : no socket interface found"),
)

_SHELL_STATUSES = {135: "SIGBUS", 137: "SIGKILL"}  # How a wrapping shell reports its child's signal.


def host_cause(view: RankView, snapshot: JobSnapshot) -> Finding | None:
    """The host's part in one rank's failure, or None if the evidence shows none."""
    clues = view.ending.clues if view.ending else ()
    shown = {clue for clue in Clue if any(sentence.startswith(clue.value) for sentence in clues)}
    # An exception that was being handled may have been got over: the rank then died of something else.
    earlier = view.raised.causes if view.raised else ()
    file = view.raised.stack[0].file if view.raised and view.raised.stack else ""
    for lines, certain in ((_last_lines(view), True), (earlier, False)):
        for sign in SIGNS:
            if (sign.needs and sign.needs not in shown) or sign.unless in shown or not file.endswith(sign.raised_in):
                continue
            if quote := next((line for line in lines if re.search(sign.pattern, line)), None):
                return _finding(sign.code, sign.certainty if certain else Certainty.LIKELY, quote, view, snapshot)
    return None


def _last_lines(view: RankView) -> list[str]:
    lines = f"{view.raised.type}: {view.raised.message}".splitlines() if view.raised else []
    lines += [line for words in view.last_words for line in words.splitlines()]
    ending = view.ending
    if ending and not ending.ours and (signal := ending.signal or _SHELL_STATUSES.get(ending.status or 0)):
        lines.append(f"Killed by {signal}.")
    return [line[:2000] for line in lines]


def _finding(code: Code, certainty: Certainty, quote: str, view: RankView, snapshot: JobSnapshot) -> Finding:
    what, fix = _STORIES[code]
    who = (f"rank {view.rank}" if view.rank >= 0 else "a rank") + (f" on {view.host}" if view.host else "")
    beginnings = tuple(clue.value for clue in _CLUES.get(code, ()))
    evidence = [quote.strip()[:LONGEST_QUOTE]]
    evidence += [clue for clue in (view.ending.clues if view.ending else ()) if clue.startswith(beginnings)]
    related = (code, Code.GPU_UNAVAILABLE, Code.STALE_STATE) if code is Code.GPU_OUT_OF_MEMORY else (code,)
    for suspect in snapshot.suspects:
        if suspect.code in related and view.host in suspect.nodes and suspect.severity is not Severity.NOTE:
            evidence.append(f"Before the start: {suspect.summary}.")
            if suspect.code is code:  # Preflight saw the host itself, so its fix holds real names and numbers.
                evidence += suspect.evidence
                fix = suspect.fix
                break
    return Finding(
        code=code,
        certainty=certainty,
        summary=f"{who} {what}",
        nodes=[view.host] if view.host else [],
        ranks=[view.rank] if view.rank >= 0 else [],
        locations=locations([(view, view.raised.stack if view.raised else view.stack)]),
        evidence=evidence,
        fix=fix,
    )
