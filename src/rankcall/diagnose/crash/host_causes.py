"""Failures of a rank that its host or its settings caused: no memory, no room, a limit, a device, a refused value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from rankcall.diagnose import fixes
from rankcall.diagnose.crash import wording
from rankcall.diagnose.guesses import guessed
from rankcall.diagnose.host import hardware_faults
from rankcall.diagnose.remedies.errors import CHILD_DIED
from rankcall.diagnose.secondary_failures import said
from rankcall.model import backends, words
from rankcall.model.codes import Code
from rankcall.model.failures import Clue, ClueKind
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.ranks import JobSnapshot, RankView
from rankcall.model.stacks import passes_through

LONGEST_LINE = 2000  # Characters of a line in which a sign is looked for.

# What happened to the rank, and the fix.
_STORIES = {
    Code.SHM_TOO_SMALL: ("ran out of shared memory in /dev/shm", fixes.SHM),
    Code.DISK_FULL: ("found a disk full", fixes.DISK),
    Code.HOST_OUT_OF_MEMORY: ("ran out of host memory", fixes.HOST_MEMORY),
    Code.GPU_OUT_OF_MEMORY: (
        "ran out of GPU memory",
        "Lower the batch size and accumulate gradients, turn on gradient checkpointing, or shard the model "
        "(FSDP, ZeRO). `nvidia-smi` shows whether another process holds memory.",
    ),
    Code.MEMLOCK_TOO_LOW: ("could not lock memory for RDMA", fixes.MEMLOCK),
    Code.FILE_LIMIT_TOO_LOW: ("ran out of file descriptors", fixes.OPEN_FILES),
    Code.GPU_DUPLICATE: ("had to share a GPU with another rank", fixes.ONE_GPU_EACH),
    Code.GPU_UNAVAILABLE: (
        "could not use a GPU",
        "Compare `nvidia-smi` on that node with CUDA_VISIBLE_DEVICES, the number of ranks and `torch.version.cuda`.",
    ),
    Code.GPU_FAULT: ("met a hardware fault of a GPU", ""),  # Its fix names the node.
    Code.GPU_P2P_BROKEN: ("could not reach another GPU's memory", fixes.NO_P2P),
    Code.RDMA_FAULT: ("failed in an RDMA call", fixes.RDMA),
    Code.VERSION_MISMATCH: ("met a rank with another NCCL version", fixes.SAME_SOFTWARE),
    Code.WRONG_INTERFACE: (
        "found no network interface by the name that was given",
        fixes.choose_interface(" and ".join(backend.interface_variable for backend in backends.ALL)),
    ),
    Code.CONFIG_CONFLICT: (
        "stopped on settings that disagree",
        "Make the settings that the message names agree, or give each in one place only.",
    ),
    Code.CONFIG_INVALID: ("stopped on a setting that is not valid", "Correct the value that the message names."),
}
CODES = frozenset([*_STORIES, Code.STALE_STATE])
_CLUES = {
    Code.SHM_TOO_SMALL: (ClueKind.SHM_SHORT, ClueKind.SHM_ROOMY),
    Code.DISK_FULL: (ClueKind.DISK_SHORT,),
    Code.HOST_OUT_OF_MEMORY: (ClueKind.OOM_VICTIM, ClueKind.OOM_NEARBY),
}


@dataclass(frozen=True)
class Sign:
    """What points to a cause: a dying rank's words, or the signal that killed it."""

    code: Code
    pattern: str = ""
    certainty: Certainty = Certainty.PROVEN
    needs: ClueKind | None = None
    unless: ClueKind | None = None
    signal: str = ""
    raised_in: str = ""  # The end of the path of the file that raised the exception.


_NO_SPACE = r"No space left on device"
_WORKER_KILLED = r"worker \(pid \d+\) is killed by signal: Killed"
_WORKER_BUS_ERROR = r"bus error encountered in worker|is killed by signal: Bus error"
P2P_REFUSED = (
    "P2P is disabled between NVLINK connected GPUs|failed to open CUDA IPC handle"
    "|peer access is not supported between these two devices|failed to peer with device"
)
# Settings that Accelerate, DeepSpeed, Transformers, Lightning or torch refuse.
SETTINGS_CLASH = (
    "DeepSpeed config values that mismatch",
    "Check batch related parameters. train_batch_size",
    "When using `deepspeed_config_file`, the following",
    "You can only use one of `--cpu`",
    "Less than two GPU ids were configured",
    "Cannot specify num_nodes/gpus with include",
    "You need to use at least 2 processes to use",
    "bfloat16 and fp16 modes cannot be simultaneously",
    "cannot be set to `fp16` when `bf16`",
    "cannot be set to `bf16` when `fp16`",
    "DeepSpeed Zero-3 is not compatible with",
    "You cannot specify an optimizer in the config file and",
    "You cannot specify a scheduler in the config file and",
    "in Lightning, but the number of",
    "in your SLURM bash script, but this variable is not supported",
)
BAD_SETTING = (
    "had unknown keys (",
    "Hostfile contains a bad entry",
    "Hostfile contains multiple entries",
    "Hostfile is empty or not formatted",
    "' not found in hostfile",
    "Num nodes is >1 but no extra nodes",
    "Unknown mixed_precision mode",
    "Unknown dynamo backend",
    "The passed configuration file `",
    "The port number of the rendezvous endpoint",
    "The hostname of the rendezvous endpoint",
    "Unsupported nproc_per_node value",
    "Port could not be cast to integer value",
)

# The first that matches wins. The messages are those of torch, CPython, CUDA, NCCL, libibverbs and Slurm.
SIGNS = (
    Sign(Code.FILE_LIMIT_TOO_LOW, r"Too many open files(?! in system)"),
    Sign(Code.FILE_LIMIT_TOO_LOW, r"received 0 items of ancdata", Certainty.LIKELY),
    Sign(Code.SHM_TOO_SMALL, rf"</torch_\w+>.*{_NO_SPACE}|/dev/shm/.*{_NO_SPACE}|{_NO_SPACE}.*/dev/shm/"),
    # glibc keeps a semaphore, such as the lock of a loader's queue, in /dev/shm, and the error names no file.
    Sign(Code.SHM_TOO_SMALL, _NO_SPACE, raised_in="multiprocessing/synchronize.py"),
    Sign(Code.SHM_TOO_SMALL, r"unable to allocate shared memory\(shm\)|failed to extend /dev/shm/"),
    Sign(Code.SHM_TOO_SMALL, _WORKER_BUS_ERROR, needs=ClueKind.SHM_SHORT, signal="SIGBUS"),
    Sign(Code.SHM_TOO_SMALL, rf"{_WORKER_BUS_ERROR}|Error while creating shared memory segment", Certainty.LIKELY),
    # A mapped file that has been cut short gives SIGBUS too.
    Sign(Code.SHM_TOO_SMALL, certainty=Certainty.LIKELY, unless=ClueKind.SHM_ROOMY, signal="SIGBUS"),
    Sign(
        Code.SHM_TOO_SMALL,
        r"worker \(pid\(s\) [\d, ]+\) exited unexpectedly",
        Certainty.LIKELY,
        ClueKind.SHM_SHORT,
        ClueKind.OOM_NEARBY,
    ),
    Sign(Code.DISK_FULL, rf"{_NO_SPACE}|Disk quota exceeded"),
    Sign(Code.DISK_FULL, r"PytorchStreamWriter failed writing|unexpected pos \d+ vs", needs=ClueKind.DISK_SHORT),
    Sign(Code.DISK_FULL, r"PytorchStreamWriter failed writing file", Certainty.LIKELY),
    Sign(Code.GPU_OUT_OF_MEMORY, r"\b(?:CUDA|HIP|XPU)(?: error:| driver error:|\]:)? out of memory"),
    Sign(Code.GPU_OUT_OF_MEMORY, r"Cuda failure (?:2 )?'out of memory'|CUDA_ERROR_OUT_OF_MEMORY"),
    Sign(Code.GPU_OUT_OF_MEMORY, r"CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|Failed to CUDA c?alloc", Certainty.LIKELY),
    Sign(
        Code.MEMLOCK_TOO_LOW,
        r"Call to ibv_(?:reg_mr|create_[cq][qp])\w* failed.*Cannot allocate memory",
        Certainty.LIKELY,
    ),
    Sign(Code.HOST_OUT_OF_MEMORY, _WORKER_KILLED, needs=ClueKind.OOM_VICTIM, signal="SIGKILL"),
    Sign(
        Code.HOST_OUT_OF_MEMORY,
        rf"{_WORKER_KILLED}|{CHILD_DIED}",
        Certainty.LIKELY,
        ClueKind.OOM_NEARBY,
        signal="SIGKILL",
    ),
    Sign(Code.HOST_OUT_OF_MEMORY, _WORKER_KILLED, Certainty.LIKELY),
    Sign(Code.HOST_OUT_OF_MEMORY, r"Detected \d+ oom[-_]kill event|OOMKilled|[Oo]ut of memory: Kill(?:ed)? process"),
    Sign(
        Code.HOST_OUT_OF_MEMORY, r"^(?:[\w.]+\._Array)?MemoryError\b|DefaultCPUAllocator: (?:can't allocate|not enough)"
    ),
    Sign(Code.HOST_OUT_OF_MEMORY, r"std::bad_alloc|\[Errno 12\] Cannot allocate memory", Certainty.LIKELY),
    Sign(Code.GPU_DUPLICATE, r"Duplicate GPU detected|Multiple Ranks are using the same GPU"),
    Sign(Code.GPU_UNAVAILABLE, r"invalid device ordinal|No CUDA GPUs are available|no CUDA-capable device is detected"),
    Sign(Code.GPU_UNAVAILABLE, r"device >= 0 && device < num_gpus"),
    Sign(Code.GPU_UNAVAILABLE, r"Found no NVIDIA driver|NVIDIA driver on your system is too old|no GPUs found"),
    Sign(Code.GPU_UNAVAILABLE, r"driver version is insufficient|CUDA-capable device.* busy or unavailable"),
    Sign(Code.GPU_UNAVAILABLE, r"(?:CUDA|Cuda|\b802\b).*system not yet initialized"),
    Sign(Code.GPU_UNAVAILABLE, r"Torch not compiled with CUDA enabled|CUDA driver initialization failed"),
    Sign(Code.GPU_FAULT, r"uncorrectable (?:ECC|NVLink) error|GPU is lost"),
    # A kernel that reads a wrong address of another GPU gets the same error.
    Sign(Code.GPU_FAULT, r"Invalid access of peer GPU memory", Certainty.LIKELY),
    Sign(Code.GPU_P2P_BROKEN, P2P_REFUSED),
    Sign(Code.GPU_UNAVAILABLE, r"Unexpected error from cudaGetDeviceCount|Driver/library version mismatch"),
    Sign(Code.VERSION_MISMATCH, r"Mismatched NCCL version detected"),
    Sign(Code.RDMA_FAULT, r"Call to ibv_\w+(?:\(\))? failed|NET/IB ?: .*incompatible", Certainty.LIKELY),
    Sign(Code.WRONG_INTERFACE, r"Unable to find address for: |Bootstrap : no socket interface found"),
    Sign(Code.CONFIG_CONFLICT, "|".join(map(re.escape, SETTINGS_CLASH))),
    Sign(Code.CONFIG_INVALID, "|".join(map(re.escape, BAD_SETTING))),
    Sign(Code.CONFIG_INVALID, r"environment variable \w{1,40} expected, but not set"),
)

_SHELL_STATUSES = {135: "SIGBUS", 137: "SIGKILL"}  # How a wrapping shell reports its child's signal.

# CUDACachingAllocator.cpp, from torch 2.1 on and before. In a container it cannot tell which process is its own.
_TOTAL = ("total capaci?ty of SIZE", "SIZE total capacity")
_FREE = ("SIZE is free", "SIZE free;")
_OWN = ("this process has SIZE", "SIZE reserved in total", "SIZE is allocated by PyTorch.{0,200}? SIZE is reserved")
_OPENS_THE_GPU = re.compile(r"torch/cuda/\w+\.py:(?:set_device|_lazy_init|mem_get_info)$")
_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def host_cause(failed: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    """The host's part in the first rank's failure, if the evidence shows any. It names all who failed of the same."""
    first = failed[0]
    # The rank may have got over an exception that it was handling, and then died of something else.
    for with_causes in (False, True):
        if sign := next((sign for sign in SIGNS if _shows(first, sign, with_causes)), None):
            alike = [view for view in failed if _shows(view, sign, with_causes)]
            return _finding(sign.code, Certainty.LIKELY if with_causes else sign.certainty, alike, snapshot)
    return None


def _shows(view: RankView, sign: Sign, with_causes: bool) -> bool:
    kinds = {clue.kind for clue in _clues(view)}
    file = view.raised.stack[0].file if view.raised and view.raised.stack else ""
    if (sign.needs and sign.needs not in kinds) or sign.unless in kinds or not file.endswith(sign.raised_in):
        return False
    ending = view.ending
    if ending and not ending.ours and sign.signal == (ending.signal or _SHELL_STATUSES.get(ending.status or 0)):
        return True
    if view.raised and not with_causes:
        view = structs.replace(view, raised=structs.replace(view.raised, causes=()))
    return bool(sign.pattern) and any(re.search(sign.pattern, line[:LONGEST_LINE]) for line in said(view).splitlines())


def _clues(view: RankView) -> list[Clue]:
    return [clue for clue in (view.ending.clues if view.ending else ()) if isinstance(clue, Clue)]


def _finding(code: Code, certainty: Certainty, views: Sequence[RankView], snapshot: JobSnapshot) -> Finding:
    what, fix = _STORIES[code]
    first = views[0]
    fix = hardware_faults.drain_fix(first.host) if code is Code.GPU_FAULT else fix
    evidence = wording.quoted(first)
    if first.ending and not first.raised and (signal := first.ending.signal):
        evidence.append(f"The process ended with {signal}.")
    evidence += [_worded(clue) for clue in _clues(first) if clue.kind in _CLUES.get(code, ())]
    related = (code, Code.GPU_UNAVAILABLE, Code.STALE_STATE) if code is Code.GPU_OUT_OF_MEMORY else (code,)
    for suspect in snapshot.suspects:
        if suspect.code in related and first.host in suspect.nodes and suspect.severity is not Severity.NOTE:
            evidence.append(f"Before the start: {suspect.summary}.")
            if suspect.code is code:  # Preflight saw the host itself, so its fix holds real names and numbers.
                evidence += suspect.evidence
                fix = suspect.fix
                break
    found = Finding(code=code, certainty=certainty, summary=f"{wording.who(views)} {what}", evidence=evidence, fix=fix)
    blamed = wording.blaming(found, views, snapshot)
    if code in (Code.CONFIG_CONFLICT, Code.CONFIG_INVALID):  # The ranks that noticed it are not at fault.
        return structs.replace(found, locations=blamed.locations)
    if code is Code.GPU_OUT_OF_MEMORY and (share := _share_of_others(said(first))) > 0.5:
        return _held_by_others(blamed, f"of which other processes hold {share:.0%}")
    if code is Code.GPU_OUT_OF_MEMORY and first.raised and passes_through(first.raised.stack[:1], _OPENS_THE_GPU):
        return _held_by_others(blamed, "which was full before the rank had put anything on it")
    return blamed


def _worded(clue: Clue) -> str:
    if clue.quote:
        return clue.quote
    if clue.kind not in (ClueKind.OOM_VICTIM, ClueKind.OOM_NEARBY):
        return f"{clue.path} has {words.size(clue.free)} of {words.size(clue.total)} free."
    where = "in the job's cgroup" if clue.path else "on this host"
    limit = f", which may use {words.size(clue.total)}" if clue.total else ""
    victim = " The kernel's log names this process." if clue.kind is ClueKind.OOM_VICTIM else ""
    return (
        f"Since the ranks started, the OOM killer has made {words.counted(clue.kills, 'kill')} {where}{limit}.{victim}"
    )


def _held_by_others(found: Finding, how: str) -> Finding:
    causes = [
        (Code.STALE_STATE, "ranks of an earlier run, or another job, still hold the memory"),
        (Code.GPU_DUPLICATE, "this job's ranks all put their model on one GPU"),
    ]
    summary = f"{found.summary}, {how}"
    fix = (
        "`nvidia-smi` on that node lists the holders. End those that are left over, or choose free GPUs with "
        "CUDA_VISIBLE_DEVICES. If they are this job's ranks, give each its own GPU."
    )
    return guessed(structs.replace(found, code=Code.STALE_STATE, summary=summary, ranks=(), fix=fix), causes)


def _share_of_others(message: str) -> float:
    """The part of the GPU that is neither free nor this process's, from the figures of torch's allocator."""
    total, free, own = (_bytes_in(message, wordings) for wordings in (_TOTAL, _FREE, _OWN))
    return (total - free - own) / total if total and free is not None and own is not None else 0


def _bytes_in(message: str, wordings: Sequence[str]) -> float | None:
    """The sum of the sizes in the first wording that fits."""
    for pattern in wordings:
        if found := re.search(pattern.replace("SIZE", r"\b(\d{1,9}(?:\.\d+)? \w+)"), message):
            return sum(float(number) * _UNITS.get(unit, 1) for number, unit in map(str.split, found.groups()))
    return None
