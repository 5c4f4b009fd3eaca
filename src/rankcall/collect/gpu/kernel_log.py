"""The Xids that NVIDIA's driver writes to the kernel's log."""

import os
import re
from typing import NamedTuple

KMSG = "/dev/kmsg"
MAX_RECORDS = 10_000  # In one reading, should something flood the log.
_XID = re.compile(r"NVRM: Xid \((?:PCI:)?(?P<device>[0-9a-fA-F:]+)[.\d]*\): (?P<number>\d+),.*")


class XidLine(NamedTuple):
    bus_id: str
    number: int
    text: str


class KernelLog:
    """Starts at the log's end. It finds nothing where the log may not be read, as in most containers."""

    def __init__(self) -> None:
        self._descriptor: int | None = None
        try:
            self._descriptor = os.open(KMSG, os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._descriptor, 0, os.SEEK_END)
        except OSError:
            self.close()

    def new_xids(self) -> list[XidLine]:
        found = []
        for _ in range(MAX_RECORDS if self._descriptor is not None else 0):
            try:
                record = os.read(self._descriptor or 0, 8192).decode(errors="replace")
            except BrokenPipeError:  # The kernel has overwritten records that we had not read.
                continue
            except OSError:
                break
            if not record:
                break
            found += [XidLine(f"{m['device'].lower()}.0", int(m["number"]), m[0][:300]) for m in _XID.finditer(record)]
        return found

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
