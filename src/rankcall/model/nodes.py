"""Evidence about a node's hardware, gathered while the job runs."""

from collections.abc import Sequence
from enum import Enum

from msgspec import Struct


class GpuStatus(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One GPU at the latest reading. A figure is None where the driver does not give it."""

    index: int  # As nvidia-smi counts.
    name: str = ""
    bus_id: str = ""
    visible: bool = True  # CUDA_VISIBLE_DEVICES does not hide it from the launcher.
    pids: Sequence[int] = ()  # Processes seen on it since the job began. In a container these are the host's ids.
    utilization: int | None = None  # Percent of the time in which a kernel ran.
    memory_used: int | None = None  # Bytes.
    memory_total: int | None = None
    temperature: int | None = None  # Degrees Celsius.
    throttled: Sequence[str] = ()  # Why its clocks are held down: "power cap", "temperature", "power brake"...


class EventKind(str, Enum):
    GPU_LOST = "gpu-lost"
    ECC = "ecc"  # Uncorrectable errors in the GPU's memory.
    ROW_REMAP_PENDING = "row-remap-pending"
    ROW_REMAP_FAILED = "row-remap-failed"
    NVLINK_DOWN = "nvlink-down"
    XID = "xid"
    PORT_DOWN = "port-down"  # An RDMA port that was active is not.
    PORT_ERRORS = "port-errors"


class NodeEvent(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Something that has happened to a GPU or an RDMA port since the job began."""

    kind: EventKind
    age: float  # Seconds since it was last seen to happen.
    gpu: int | None = None  # A GpuStatus's index.
    port: str = ""  # As "mlx5_0:1".
    number: int = 0  # The Xid, the NVLink's number, or how much a port's error counter has grown.
    detail: str = ""  # The kernel's line for an Xid, or the name of a port's error counter.


class PortStatus(Struct, frozen=True):
    """An InfiniBand or RoCE port."""

    name: str
    state: str  # "ACTIVE", "DOWN", "INIT"...
    rate: str = ""


class NodeView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that is known about one node's hardware at one snapshot."""

    host: str
    gpus: Sequence[GpuStatus] = ()
    ports: Sequence[PortStatus] = ()
    events: Sequence[NodeEvent] = ()
    ras: Sequence[str] = ()  # What NCCL's RAS service has said of the whole job during the present stall.
    driver_silent: float = 0  # Seconds for which NVIDIA's driver has not answered; 0 unless that is unusually long.
