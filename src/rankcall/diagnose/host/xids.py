"""What the Xids that NVIDIA's driver writes to the kernel's log mean, from NVIDIA's Xid catalogue."""

from collections.abc import Mapping
from typing import NamedTuple


class Xid(NamedTuple):
    meaning: str
    is_hardware: bool = True  # Its firmware counts as hardware. Otherwise the program is the usual cause.
    is_fatal: bool = False  # The GPU needs a reset, whichever process was using it.


# An Xid that is not here, such as 45, which follows any killed process, says nothing about the cause.
XIDS: Mapping[int, Xid] = {
    13: Xid("an exception in a kernel, such as an index out of range", is_hardware=False),
    31: Xid("an access to an invalid address", is_hardware=False),
    43: Xid("a fault in the program that was using it", is_hardware=False),
    48: Xid("an uncorrectable memory error", is_fatal=True),
    63: Xid("a failing row of memory, which is to be remapped"),
    64: Xid("a failing row of memory that could not be remapped"),
    74: Xid("an NVLink error"),
    79: Xid("a loss of its connection to the PCI bus", is_fatal=True),
    92: Xid("a high rate of corrected memory errors"),
    94: Xid("an uncorrectable memory error that reached one process"),
    95: Xid("an uncorrectable memory error that reached every process", is_fatal=True),
    119: Xid("a timeout in its firmware", is_fatal=True),
    120: Xid("an error in its firmware", is_fatal=True),
    140: Xid("an uncorrectable memory error that the driver could not isolate", is_fatal=True),
    149: Xid("an NVLink error"),
}
