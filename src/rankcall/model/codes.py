"""The finding codes. Each has a page in `diagnose/pages`, a test that fires it and a look-alike that does not."""

from enum import Enum


class Code(str, Enum):
    # Settings
    CONFIG_INVALID = "config-invalid"
    CONFIG_CONFLICT = "config-conflict"
    CONFIG_MISMATCH = "config-mismatch"
    CONFIG_IGNORED = "config-ignored"
    PORT_MISMATCH = "port-mismatch"
    PORT_IN_USE = "port-in-use"
    DUPLICATE_NODE_RANK = "duplicate-node-rank"
    NODE_MISSING = "node-missing"
    VERSION_MISMATCH = "version-mismatch"
    CODE_MISMATCH = "code-mismatch"
    ENV_TYPO = "env-typo"
    ENV_MISMATCH = "env-mismatch"
    SSH_FAILED = "ssh-failed"
    # Network
    NAME_UNRESOLVABLE = "name-unresolvable"
    MAIN_UNREACHABLE = "main-unreachable"
    MAIN_ADDRESS_NOT_LOCAL = "main-address-not-local"
    WRONG_INTERFACE = "wrong-interface"
    ADDRESS_TRANSLATED = "address-translated"
    DATA_PATH_BLOCKED = "data-path-blocked"
    MTU_MISMATCH = "mtu-mismatch"
    RDMA_FAULT = "rdma-fault"
    DATA_CORRUPTED = "data-corrupted"
    LINK_SLOW = "link-slow"
    # Host
    SHM_TOO_SMALL = "shm-too-small"
    MEMLOCK_TOO_LOW = "memlock-too-low"
    FILE_LIMIT_TOO_LOW = "file-limit-too-low"
    DISK_FULL = "disk-full"
    HOST_OUT_OF_MEMORY = "host-out-of-memory"
    GPU_OUT_OF_MEMORY = "gpu-out-of-memory"
    GPU_UNAVAILABLE = "gpu-unavailable"
    GPU_DUPLICATE = "gpu-duplicate"
    GPU_FAULT = "gpu-fault"
    GPU_IDLE = "gpu-idle"
    GPU_P2P_BROKEN = "gpu-p2p-broken"
    STALE_STATE = "stale-state"
    # Running job
    COLLECTIVE_MISMATCH = "collective-mismatch"
    MODEL_MISMATCH = "model-mismatch"
    RANK_LEFT_EARLY = "rank-left-early"
    RANK_STUCK = "rank-stuck"
    RANK_BUSY = "rank-busy"
    RANK_FROZEN = "rank-frozen"
    RANK_SLOW = "rank-slow"
    GPU_STUCK = "gpu-stuck"
    JOB_STALLED = "job-stalled"
    JOB_SLOWED = "job-slowed"
    RANK_CRASHED = "rank-crashed"
    RANK_KILLED = "rank-killed"
    NODE_LOST = "node-lost"
    INTERRUPTED = "interrupted"
    CAUSE_UNKNOWN = "cause-unknown"
    # Training wrongly
    WEIGHTS_DIVERGED = "weights-diverged"
    NOT_FINITE = "not-finite"
    DATA_DUPLICATED = "data-duplicated"
    DATA_NOT_RESHUFFLED = "data-not-reshuffled"
    # rankcall's own trouble
    WATCH_DEGRADED = "watch-degraded"

    def __str__(self) -> str:
        return self.value
