"""Variables that have no effect because they are misspelt or retired. An unknown name is not reported."""

import re
from collections.abc import Iterable

from rankcall.diagnose.host.risks import risk
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.hosts import Result


def _family(prefix: str, names: str) -> list[str]:
    return [prefix + name for name in names.split()]


RETIRED = _family(
    "NCCL_", "BLOCKING_WAIT ASYNC_ERROR_HANDLING DESYNC_DEBUG ENABLE_TIMING USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
)
UNREAD = {
    *_family("NCCL_", "TIMEOUT TIMEOUT_MS TIMEOUT_SEC TIMEOUT_SECONDS SOCKET_TIMEOUT"),
    *("TORCH_NCCL_TIMEOUT", "TORCH_DISTRIBUTED_TIMEOUT", "GLOO_TIMEOUT", "GLOO_SOCKET_TIMEOUT"),
}
# The names that people type by hand, and so misspell.
COMMON = (
    *_family(
        "NCCL_",
        """DEBUG DEBUG_SUBSYS DEBUG_FILE SOCKET_IFNAME SOCKET_FAMILY SOCKET_NTHREADS NSOCKS_PERTHREAD P2P_DISABLE
        P2P_LEVEL SHM_DISABLE IB_DISABLE IB_HCA IB_GID_INDEX IB_TIMEOUT IB_RETRY_CNT IB_QPS_PER_CONNECTION ALGO PROTO
        BUFFSIZE NTHREADS MIN_NCHANNELS MAX_NCHANNELS CROSS_NIC NET_GDR_LEVEL NET_GDR_READ NET_PLUGIN NVLS_ENABLE
        CUMEM_ENABLE CUMEM_HOST_ENABLE COLLNET_ENABLE PXN_DISABLE TOPO_FILE CONF_FILE IGNORE_CPU_AFFINITY""",
    ),
    *(f"TORCH_{name}" for name in RETIRED),
    *_family("TORCH_NCCL_", "DUMP_ON_TIMEOUT TRACE_BUFFER_SIZE HEARTBEAT_TIMEOUT_SEC ENABLE_MONITORING HIGH_PRIORITY"),
    *_family("TORCH_", "DISTRIBUTED_DEBUG CPP_LOG_LEVEL SHOW_CPP_STACKTRACES FR_BUFFER_SIZE EXTENSIONS_DIR"),
    *_family("CUDA_", "VISIBLE_DEVICES LAUNCH_BLOCKING DEVICE_ORDER DEVICE_MAX_CONNECTIONS"),
    *("GLOO_SOCKET_IFNAME", "PYTORCH_CUDA_ALLOC_CONF", "OMP_NUM_THREADS"),
)
# Real names that lie close to a common one: other makers' copies of NCCL and CUDA, and some of NCCL's own.
_NEIGHBOURS = re.compile(
    r"_|(?:[A-MO-Z]|BK|CN)?C?CL_|UCCL|MUSA_|PYTORCH_(?!CUDA)|TORCH_[A-MO-Z]CCL_|(?!OMP)[A-Z]+_NUM_THREADS$"
    r"|NCCL_(?:NVB_DISABLE|RMA_DISABLE|NVTX_DISABLE|(?:GIN|RMA|ENV)_PLUGIN|MNNVL_ENABLE|RAS_ENABLE|LL_BUFFSIZE)$"
)


def misspelt(names: Iterable[str]) -> Result:
    findings = list(filter(None, map(_judge, sorted(names))))[:10]
    return Result("none misspelt or retired", findings)


def _judge(name: str) -> Finding | None:
    if name in UNREAD:
        evidence = ["Neither NCCL, Gloo, torch, Accelerate nor DeepSpeed reads it."]
        fix = "Use `--collective_timeout 30m`, or give `timeout=` to init_process_group."
        return risk(Code.ENV_TYPO, f"{name} is set and has no effect", evidence, fix)
    if name in RETIRED:
        evidence = ["torch has renamed it. Where both are set the new name wins, and launchers set some of them."]
        return risk(Code.ENV_TYPO, f"the retired name {name} is set", evidence, f"Rename it to TORCH_{name}.")
    if name in COMMON or _NEIGHBOURS.match(name):
        return None
    typed = name.upper().removeprefix("EXPORT ").strip()  # nccl.conf is no shell script.
    for real in COMMON:
        # People put torch's prefix before NCCL's own names too.
        if _within(typed, real, 1 if len(real) < 18 else 2) or typed == f"TORCH_{real}":
            closest = next((other for other in COMMON if _within(typed, other, 1)), real)
            summary, fix = f"{name}, which looks like a misspelling of {closest}, is set", f"Rename it to {closest}."
            return risk(Code.ENV_TYPO, summary, [], fix, likely=True)
    return None


def _within(typed: str, real: str, edits: int) -> bool:
    """Whether so many insertions, deletions, changes or swaps of neighbours turn one into the other."""
    if typed == real:
        return True
    if edits == 0 or abs(len(typed) - len(real)) > edits:
        return False
    same = next((n for n, (a, b) in enumerate(zip(typed, real, strict=False)) if a != b), min(len(typed), len(real)))
    typed, real = typed[same:], real[same:]
    ways = [(typed[1:], real[1:]), (typed[1:], real), (typed, real[1:]), (typed[1::-1] + typed[2:], real)]
    return any(_within(a, b, edits - 1) for a, b in ways)
