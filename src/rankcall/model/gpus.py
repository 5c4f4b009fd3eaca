"""What NVIDIA's driver says about a node's GPUs."""

from collections.abc import Sequence

from msgspec import Struct


class Gpu(Struct, frozen=True, kw_only=True):
    index: int  # As nvidia-smi counts.
    uuid: str
    name: str = ""
    bus_id: str = ""  # As /sys spells it: 0000:17:00.0.
    memory: int = 0  # Bytes; 0 where the driver does not say.
    used: int = 0
    mode: str = "default"  # The compute mode: "default", "exclusive" or "prohibited".
    mig: bool = False
    processes: Sequence[int] = ()  # In a container these are the host's process ids.
    mps: bool = False  # An MPS server runs on it, through which other processes share it. `processes` leaves it out.
    fault: str = ""  # NVML's error, if the device is counted but does not answer.


class GpuFacts(Struct, frozen=True, kw_only=True):
    present: Sequence[Gpu] = ()
    visible: Sequence[Gpu] = ()  # What CUDA_VISIBLE_DEVICES leaves, in its order.
    driver: str = ""
    cuda: int = 0  # The newest CUDA that the driver supports, as 12040 for 12.4.
    trouble: str = ""  # Why the driver gave no answer. The lists are then empty, which proves nothing.


class GpuReading(Struct, frozen=True, kw_only=True):
    """One GPU at one moment of a running job. A figure is None where the driver does not give it."""

    index: int
    lost: bool = False  # The driver can no longer reach it, and says nothing else about it.
    name: str = ""
    bus_id: str = ""
    pids: Sequence[int] = ()
    utilization: int | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    temperature: int | None = None
    throttled: Sequence[str] = ()
    ecc_errors: int | None = None  # Uncorrectable ones, since the driver was loaded.
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    nvlinks_down: Sequence[int] = ()
