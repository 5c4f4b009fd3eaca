"""Evidence about one host, and the results of preflight's checks."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from rankcall.model.finding import Finding

SMALL_SHM = 256 << 20  # Docker's default is a quarter of this; one batch of images can be as much.
SMALL_DISK = 256 << 20


class Space(Struct, frozen=True):
    """The room on one file system, in bytes."""

    path: str
    total: int
    free: int
    out_of_inodes: bool = False

    @property
    def is_full(self) -> bool:
        return self.free < SMALL_DISK or self.out_of_inodes


class Limits(Struct, frozen=True):
    """Soft and hard limits; None where there is none."""

    open_files: int | None
    most_open_files: int | None
    locked_memory: int | None


class Lock(Struct, frozen=True):
    """A lock file that no process on this host holds."""

    path: str
    age: float
    shared: bool  # On a file system that other hosts may use.


class Leftover(Struct, frozen=True):
    """A rank whose launcher is gone."""

    pid: int
    name: str


class Traits(Struct, frozen=True, kw_only=True):
    """All that a node tells the main node for comparison. The script's arguments travel only as digests."""

    versions: Mapping[str, str] | None = None
    program: str = ""  # A digest of the script's bytes, or of the module's name; empty if unknown.
    arguments: Mapping[str, str] | None = None  # From a digest of each flag to a digest of its value.
    settings: Mapping[str, str] = field(default_factory=dict)  # Only those that must agree.
    gpus: Sequence[str] = ()  # The UUIDs of those that its ranks will take and cannot share.
    host_id: str = ""  # A digest of NCCL_HOSTID. NCCL lets ranks share a GPU if their host ids differ.
    fabric: Sequence[str] | None = None  # The link layers of the RDMA ports that NCCL will use.


class Gid(Struct, frozen=True):
    index: int
    address: str
    kind: str = ""  # "IB/RoCE v1" or "RoCE v2".
    interface: str = ""


class RdmaPort(Struct, frozen=True, kw_only=True):
    adapter: str
    number: int
    state: str  # "ACTIVE", "DOWN", "INIT"...
    link_layer: str  # "InfiniBand" or "Ethernet".
    rate: str = ""
    accessible: bool = True  # This user can open its adapter in /dev/infiniband.
    gids: Sequence[Gid] = ()  # The entries that are filled; read only on Ethernet.

    @property
    def name(self) -> str:
        return f"{self.adapter}:{self.number}"


class PciFacts(Struct, frozen=True):
    redirecting: Sequence[str]  # Bridges above the GPUs whose ACS sends peer traffic up to the CPU.
    translated: Sequence[str]  # GPUs whose DMA the IOMMU translates.
    complete: bool  # Only root may read the part of a bridge's configuration that holds ACS.


class Result(Struct, frozen=True):
    """One check on one node. A finding's summary names no host: the main node adds those that share it."""

    detail: str
    findings: Sequence[Finding] = ()
    checked: bool = True


def not_checked(reason: str) -> Result:
    return Result(reason, checked=False)
