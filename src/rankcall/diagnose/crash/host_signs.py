"""The messages and signals that point to a rank's host or settings as the cause of its failure."""

import re
from dataclasses import dataclass

from rankcall.diagnose.remedies.signs import CHILD_DIED
from rankcall.model.codes import Code
from rankcall.model.failures import ClueKind
from rankcall.model.finding import Certainty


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
    fix: str = ""  # Where the message allows a more exact one than its code's.


_NO_SPACE = r"No space left on device"
_WORKER_KILLED = r"worker \(pid \d+\) is killed by signal: Killed"
_WORKER_BUS_ERROR = r"bus error encountered in worker|is killed by signal: Bus error"
P2P_REFUSED = (
    "P2P is disabled between NVLINK connected GPUs|failed to open CUDA IPC handle"
    "|peer access is not supported between these two devices|failed to peer with device"
)
# Settings that Accelerate, DeepSpeed, Transformers, Lightning or torch refuse.
SETTINGS_CLASH = (
    "When using `deepspeed_config_file`, the following",
    "You can only use one of `--cpu`",
    "Less than two GPU ids were configured",
    "Cannot specify num_nodes/gpus with include",
    "You need to use at least 2 processes to use",
    "bfloat16 and fp16 modes cannot be simultaneously",
    "cannot be set to `fp16` when `bf16`",
    "cannot be set to `bf16` when `fp16`",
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
    Sign(
        Code.SHM_TOO_SMALL,
        rf"{_WORKER_BUS_ERROR}|Error while (?:creating|attaching to) shared memory segment",
        Certainty.LIKELY,
    ),
    # A mapped file that has been cut short gives SIGBUS too.
    Sign(Code.SHM_TOO_SMALL, certainty=Certainty.LIKELY, unless=ClueKind.SHM_ROOMY, signal="SIGBUS"),
    Sign(
        Code.SHM_TOO_SMALL,
        r"worker \(pid\(s\) [\d, ]+\) exited unexpectedly",
        Certainty.LIKELY,
        ClueKind.SHM_SHORT,
        ClueKind.OOM_NEARBY,
    ),
    Sign(Code.DISK_FULL, rf"{_NO_SPACE}|Disk quota exceeded|Not enough disk space"),
    Sign(Code.DISK_FULL, r"PytorchStreamWriter failed writing|unexpected pos \d+ vs", needs=ClueKind.DISK_SHORT),
    Sign(Code.DISK_FULL, r"PytorchStreamWriter failed writing file|unexpected pos \d+ vs", Certainty.LIKELY),
    Sign(Code.GPU_OUT_OF_MEMORY, r"\b(?:CUDA|HIP|XPU)(?: error:| driver error:|\]:)? out of memory"),
    Sign(Code.GPU_OUT_OF_MEMORY, r"(?i:Cuda) failure (?:2 )?'out of memory'|CUDA_ERROR_OUT_OF_MEMORY"),
    Sign(Code.GPU_OUT_OF_MEMORY, r"CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED|Failed to CUDA c?alloc", Certainty.LIKELY),
    Sign(
        Code.MEMLOCK_TOO_LOW,
        r"Call to ibv_(?:reg_mr|create_[cq][qp])\w* failed(?:$|.*Cannot allocate memory)",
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
    Sign(Code.HOST_OUT_OF_MEMORY, r"killed due to (?:the node running low on memory|memory pressure)"),  # By Ray.
    Sign(
        Code.HOST_OUT_OF_MEMORY, r"^(?:[\w.]+\._Array)?MemoryError\b|DefaultCPUAllocator: (?:can't allocate|not enough)"
    ),
    Sign(
        Code.HOST_OUT_OF_MEMORY,
        r"std::bad_alloc|\[Errno 12\] Cannot allocate memory|Cannot allocate memory \(12\)",
        Certainty.LIKELY,
    ),
    Sign(Code.GPU_DUPLICATE, r"Duplicate GPU detected|Multiple Ranks are using the same GPU"),
    Sign(
        Code.GPU_UNAVAILABLE,
        r"invalid device ordinal|device >= 0 && device < num_gpus|Invalid device id|But your machine only has"
        r"|Attempting to deserialize object on CUDA device \d+ but|device_id cuda:\d+ is out of range",
        fix="The rank asked for a GPU that it cannot see. Start no more ranks on a node than CUDA_VISIBLE_DEVICES "
        'leaves GPUs, choose the GPU by LOCAL_RANK and not by RANK, and load checkpoints with `map_location="cpu"`.',
    ),
    Sign(
        Code.GPU_UNAVAILABLE,
        r"No CUDA GPUs are available|no CUDA-capable device is detected|Found no NVIDIA driver|no GPUs found"
        r"|No HIP GPUs are available|Unable to proceed, no GPU resources available",
        fix="The job sees no GPU. Ask for some (Slurm `--gres=gpu:N`, Docker `--gpus all`), and check "
        "CUDA_VISIBLE_DEVICES and `nvidia-smi` on that node.",
    ),
    Sign(
        Code.GPU_UNAVAILABLE,
        r"NVIDIA driver on your system is too old|driver version is insufficient",
        fix="Install a torch built for a CUDA that this driver supports (`nvidia-smi` shows the newest), or update "
        "the driver.",
    ),
    Sign(
        Code.GPU_UNAVAILABLE,
        r"CUDA-capable device.* busy or unavailable",
        fix="See in `nvidia-smi` whether the GPU is in exclusive mode and in use. Free it or choose another, and have "
        "each rank touch only its own. If it is free, it needs a reset.",
    ),
    Sign(
        Code.GPU_UNAVAILABLE,
        r"(?:CUDA|Cuda|\b802\b).*system not yet initialized",
        fix="Start NVIDIA's Fabric Manager on that node, in the driver's own version: `systemctl start "
        "nvidia-fabricmanager`.",
    ),
    Sign(
        Code.GPU_UNAVAILABLE,
        r"Torch not compiled with CUDA enabled|has no attribute '_cuda_setDevice'",
        fix="This torch is built for CPUs only. Install a CUDA build, or run on CPUs with the `gloo` backend.",
    ),
    Sign(Code.GPU_UNAVAILABLE, r"CUDA driver initialization failed|CUDA unknown error - this may be due to"),
    Sign(Code.GPU_FAULT, r"uncorrectable (?:ECC|NVLink) error|GPU is lost"),
    # A kernel that reads a wrong address of another GPU gets the same error.
    Sign(Code.GPU_FAULT, r"Invalid access of peer GPU memory", Certainty.LIKELY),
    Sign(Code.GPU_P2P_BROKEN, P2P_REFUSED),
    Sign(
        Code.GPU_UNAVAILABLE,
        r"Driver/library version mismatch|forward compatibility was attempted|unsupported display driver",
        fix="The driver's libraries do not match its kernel module. Reboot if the driver was just updated, and take "
        "any `cuda/compat` folder off LD_LIBRARY_PATH.",
    ),
    Sign(Code.GPU_UNAVAILABLE, r"Unexpected error from cudaGetDeviceCount"),
    Sign(Code.VERSION_MISMATCH, r"Mismatched NCCL version detected"),
    Sign(Code.RDMA_FAULT, r"Call to ibv_\w+(?:\(\))? failed|NET/IB ?: .*incompatible", Certainty.LIKELY),
    Sign(Code.WRONG_INTERFACE, r"Unable to find address for: |Bootstrap : no socket interface found"),
    Sign(
        Code.CONFIG_CONFLICT,
        r"DeepSpeed config values that mismatch|Check batch related parameters\. train_batch_size",
        fix='Make the values that the message names agree. Under Trainer or Accelerate, set them to "auto" in '
        "DeepSpeed's config. train_batch_size must be the micro batch times the accumulation steps times the ranks.",
    ),
    Sign(
        Code.CONFIG_CONFLICT,
        r"DeepSpeed Zero-3 is not compatible with",
        fix="Load the model without `device_map` and `low_cpu_mem_usage`: ZeRO-3 places the weights itself.",
    ),
    Sign(Code.CONFIG_CONFLICT, "|".join(map(re.escape, SETTINGS_CLASH))),
    Sign(Code.CONFIG_INVALID, "|".join(map(re.escape, BAD_SETTING))),
    Sign(
        Code.CONFIG_INVALID,
        r"environment variable \w{1,40} expected, but not set"
        r"|^KeyError: '(?:(?:LOCAL_)?(?:RANK|WORLD_SIZE)|MASTER_(?:ADDR|PORT))'",
        fix="Start the script with a launcher such as torchrun, which sets RANK, LOCAL_RANK, WORLD_SIZE, MASTER_ADDR "
        "and MASTER_PORT, or set them yourself.",
    ),
)
