"""The usual causes that a guess may list, each with its own fix."""

from typing import NamedTuple

from rankcall.diagnose import fixes
from rankcall.diagnose.remedies import Remedy
from rankcall.model import backends
from rankcall.model.codes import Code


class Candidate(NamedTuple):
    code: Code
    why: str
    fix: str = ""


# Ranks that fell out of step
ONE_RANK_CALL = Candidate(
    Code.COLLECTIVE_MISMATCH,
    "the ranks made different calls or passed different sizes, as when rank 0 alone evaluates, logs or saves",
    Remedy.CALL_ON_EVERY_RANK.value,
)
SAVE_ON_ONE_RANK = Candidate(
    Code.COLLECTIVE_MISMATCH, "only some ranks took part in a save that needs all", Remedy.SAVE_ON_EVERY_RANK.value
)
UNEVEN_STEPS = Candidate(
    Code.RANK_LEFT_EARLY, "a rank had fewer batches than the others, or stopped early", Remedy.EQUAL_STEPS.value
)
OTHER_PATH = Candidate(
    Code.COLLECTIVE_MISMATCH,
    "a rank skipped a batch or a part of the model, because of its data, a NaN or a caught error",
    f"{Remedy.SAME_PATH.value} Under DeepSpeed, run the unused module on a dummy input, and add its output times 0.",
)
SKIPPED_MODULE = Candidate(
    Code.COLLECTIVE_MISMATCH,
    "the ranks ran different parts of a sharded model, as with experts or with batches that lack images",
    f"{Remedy.SKIPPED_MODULE.value} Under ZeRO-3, mark expert blocks with `set_z3_leaf_modules`, or use stage 2.",
)
GENERATION = Candidate(
    Code.COLLECTIVE_MISMATCH, "the ranks generated texts of different lengths", Remedy.GENERATION.value
)
UNEQUAL_TENSORS = Candidate(
    Code.COLLECTIVE_MISMATCH, "the ranks gathered tensors of different shapes", Remedy.PAD_BEFORE_GATHER.value
)
UNMATCHED_SEND = Candidate(
    Code.COLLECTIVE_MISMATCH,
    "a send met no receive, or the stages of a pipeline ran different numbers of batches",
    "Give each send a receive of the same size, in the same order on both ranks, and every stage the same batches.",
)
UNTIDY_EXIT = Candidate(
    Code.RANK_LEFT_EARLY,
    "a rank shut down while the others still communicated",
    Remedy.TIDY_EXIT.value,
)
MODELS_DIFFER = Candidate(Code.MODEL_MISMATCH, "the ranks built different models", fixes.SAME_MODEL)

# A rank that never came
PREPARING = Candidate(
    Code.RANK_BUSY,
    "one rank downloaded, loaded or preprocessed for longer than the timeout",
    Remedy.PREPARE_BEFOREHAND.value,
)
WORKING_ALONE = Candidate(
    Code.RANK_BUSY, "a rank evaluated, saved or worked alone for longer than the timeout", Remedy.LONGER_TIMEOUT.value
)
RANK_0_ELSEWHERE = Candidate(
    Code.RANK_BUSY,
    "rank 0 was busy or stuck in work that it does alone, such as loading, generating, evaluating or saving",
    f"See what rank 0 was doing, in its last lines or its stack. If it was only slow: {Remedy.LONGER_TIMEOUT.value}",
)
LOADER = Candidate(
    Code.RANK_STUCK, "a rank was stuck elsewhere, as in its data loader or on a file system", Remedy.NO_WORKERS.value
)
BUILD_LOCK = Candidate(
    Code.STALE_STATE,
    "a build that was killed left its lock file, and every rank waits for it to go",
    "If nothing is building, delete the files named `lock` under ~/.cache/torch_extensions (or TORCH_EXTENSIONS_DIR).",
)
PEER_DIED = Candidate(
    Code.RANK_CRASHED,
    "another rank failed first, often for lack of GPU or host memory, and its error is not in this log",
    "Look for the first error in the output of every rank and node, and for a kill in `dmesg -T`.",
)

# GPUs and the network
SAME_GPU = Candidate(Code.GPU_DUPLICATE, "several ranks use one GPU", fixes.ONE_GPU_EACH)
P2P = Candidate(
    Code.GPU_P2P_BROKEN,
    "direct transfers between the GPUs do not work, as with PCI ACS, the IOMMU or GeForce cards",
    "Set NCCL_P2P_DISABLE=1. If that helps, turn off ACS and the IOMMU, or update the driver, to get the speed back.",
)
ALTERED = Candidate(
    Code.DATA_CORRUPTED,
    "a link or a GPU pair alters data, as with PCI ACS or the IOMMU",
    fixes.NO_P2P,
)
LINK_STALLED = Candidate(
    Code.GPU_FAULT,
    "a GPU, or a link between GPUs or nodes, stalled",
    "Look for Xid lines in `dmesg -T`, and try each link with `rankcall test`. Take out any NCCL_ tuning, and see "
    "whether NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1 gets round it.",
)
WRONG_INTERFACE = Candidate(
    Code.WRONG_INTERFACE,
    "the ranks chose a network interface that the other nodes cannot reach",
    fixes.choose_interface(" and ".join(backend.interface_variable for backend in backends.ALL)),
)
FIREWALL = Candidate(
    Code.DATA_PATH_BLOCKED,
    "a firewall lets the main port through, but not the ports that the kernel picks",
    "Allow all TCP ports between the nodes.",
)
TRANSLATED = Candidate(
    Code.ADDRESS_TRANSLATED, "the nodes reach each other only through NAT or a container's bridge", fixes.ONE_NETWORK
)
RDMA = Candidate(Code.RDMA_FAULT, "the InfiniBand or RoCE adapter, its GID or the fabric is wrong", fixes.RDMA)
NODE_LOST = Candidate(
    Code.NODE_LOST,
    "a node went down, was preempted or lost its network",
    "Look at the other nodes: `last -x reboot` and `dmesg -T` show a restart or a kill.",
)
SMALL_SHM = Candidate(Code.SHM_TOO_SMALL, "/dev/shm is full; Docker gives it 64 MB", fixes.SHM)
