"""What stands between GPUs on the PCI bus: access control on the bridges, and the IOMMU."""

import os
from collections.abc import Sequence
from pathlib import Path

from rankcall.collect.host.resources import read
from rankcall.model.hosts import PciFacts

# From the PCI Express specification: a chain of extended capabilities starts at byte 256 of the configuration.
FIRST_CAPABILITY = 0x100
ACS = 0x000D
ACS_CONTROL = 6
REDIRECTS = 0b1100  # Of peer-to-peer requests and of their completions.


def pci_facts(bus_ids: Sequence[str], root: str = "/sys") -> PciFacts | None:
    """None if /sys does not show these devices."""
    devices = [Path(root, "bus/pci/devices", bus_id) for bus_id in bus_ids]
    if not all(bus_ids) or not all(map(os.path.exists, devices)):
        return None
    bridges = {parent for device in devices for parent in device.resolve().parents if (parent / "config").exists()}
    configurations = {bridge.name: (bridge / "config").read_bytes() for bridge in sorted(bridges)}
    return PciFacts(
        redirecting=[name for name, configuration in configurations.items() if _redirects(configuration)],
        translated=[device.name for device in devices if read(f"{device}/iommu_group/type").startswith("DMA")],
        complete=all(len(configuration) >= FIRST_CAPABILITY for configuration in configurations.values()),
    )


def _redirects(configuration: bytes) -> bool:
    offset, seen = FIRST_CAPABILITY, set()
    while FIRST_CAPABILITY <= offset <= len(configuration) - 8 and offset not in seen:
        seen.add(offset)
        header = int.from_bytes(configuration[offset : offset + 4], "little")
        if header & 0xFFFF == ACS:
            return bool(configuration[offset + ACS_CONTROL] & REDIRECTS)
        offset = header >> 20
    return False
