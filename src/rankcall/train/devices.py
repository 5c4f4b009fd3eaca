"""Which device a rank uses, and what that device can do."""

import gc
import os
from pathlib import Path
from typing import Any

import torch

from rankcall.train import environment
from rankcall.train.errors import warn


def accelerator_type() -> str | None:
    """`cuda` (ROCm too), `xpu`, `mps` and so on; None on a machine with no usable accelerator."""
    device = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return None if device is None else device.type


def get_torch_accelerator_backend() -> tuple[str | None, Any]:
    """The accelerator's type and its torch module, or two Nones."""
    kind = accelerator_type()
    return kind, None if kind is None else torch.get_device_module(kind)


def choose_device(cpu: bool, local_rank: int | None) -> torch.device:
    """Pick this process's device and make it the current one. `local_rank` is None without a launcher."""
    named = environment.text("ACCELERATE_TORCH_DEVICE")
    device = torch.device(named or (None if cpu else accelerator_type()) or "cpu")
    if device.type == "cpu" and not cpu and environment.text("PJRT_DEVICE") not in (None, "CPU"):
        warn("PJRT_DEVICE asks for an XLA device. rankcall has no XLA support, so this job runs on the CPU.")
    if device.type == "mps":
        # As under Accelerate, operators that Metal lacks run on the CPU.
        os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
    if device.type in ("cpu", "mps"):
        return device
    if device.index is None and local_rank is not None:
        # A scheduler may show each rank only its own GPU, which is then number 0.
        device = torch.device(device.type, local_rank % torch.accelerator.device_count())
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
    return device


def bind_to_nearby_cores(device: torch.device, pci_devices: Path = Path("/sys/bus/pci/devices")) -> None:
    """Keep this process on the cores of its GPU's NUMA node, within those that it is allowed."""
    if device.type != "cuda":
        warn(f"enable_cpu_affinity has no effect on a {device.type} device.")
        return
    gpu: Any = torch.cuda.get_device_properties(device)
    listing = pci_devices / f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0" / "local_cpulist"
    try:
        spans = [span.split("-") for span in listing.read_text().strip().split(",")]
        nearby = {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
        os.sched_setaffinity(0, nearby & os.sched_getaffinity(0))
    except (OSError, ValueError) as error:
        warn(f"enable_cpu_affinity has no effect: cannot use the cores in {listing} ({error}).", every_rank=True)


def supports_bf16(kind: str) -> bool:
    if kind == "mps":
        return bool(torch.backends.mps.is_macos_or_newer(14, 0))
    check = getattr(torch.get_device_module(kind), "is_bf16_supported", None)
    return check is None or bool(check())


def supports_fp8(device: torch.device) -> bool:
    """NVIDIA has fp8 matrix units from compute capability 8.9 (Ada), and AMD from gfx942 (MI300)."""
    needed = (9, 4) if torch.version.hip else (8, 9)
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= needed


def clear_device_cache(garbage_collection: bool = False) -> None:
    """Give the allocator's unused memory back to the device."""
    if garbage_collection:
        gc.collect()
    _, module = get_torch_accelerator_backend()
    if hasattr(module, "empty_cache"):
        module.empty_cache()
