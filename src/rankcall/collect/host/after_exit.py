"""What the host shows just after a rank has died."""

import os
import re
import time

from rankcall.collect.host.resources import read, space
from rankcall.model.failures import Clue, ClueKind
from rankcall.model.hosts import SMALL_SHM

# By the controllers on a line of /proc/self/cgroup: where that hierarchy is mounted, and its file with `oom_kill N`.
_COUNTERS = {"memory": ("/sys/fs/cgroup/memory", "memory.oom_control"), "": ("/sys/fs/cgroup", "memory.events")}
_LIMITS = ("memory.max", "memory.limit_in_bytes")
_NO_LIMIT = 1 << 60
_MACHINE = "/proc/vmstat"


class ExitDiagnostics:
    """Made just before the ranks start, so that an earlier OOM kill is not held against them."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._counter = _own_counter() or _MACHINE
        self._kills = _oom_kills(self._counter)

    def clues(self, pid: int) -> list[Clue]:
        """What may explain the death of this process."""
        return [*self._memory(pid), *_shared_memory(), *_disk()]

    def _memory(self, pid: int) -> list[Clue]:
        if not (kills := _oom_kills(self._counter) - self._kills):
            return []
        folder = os.path.dirname(self._counter)
        limits = [int(text) for name in _LIMITS if (text := read(f"{folder}/{name}")).isdigit()]
        kind = ClueKind.OOM_VICTIM if pid in _victims_since(self._began) else ClueKind.OOM_NEARBY
        limit = next((limit for limit in limits if limit < _NO_LIMIT), 0)
        return [Clue(kind, "" if self._counter == _MACHINE else folder, total=limit, kills=kills)]


def _own_counter() -> str | None:
    paths = {line.split(":")[1]: line.split(":", 2)[2] for line in read("/proc/self/cgroup").splitlines()}
    for controllers, (mount, name) in _COUNTERS.items():
        # A container has its own cgroup mounted as the root, whatever path /proc shows.
        for file in (f"{mount}{paths[controllers]}/{name}", f"{mount}/{name}") if controllers in paths else ():
            if "oom_kill " in read(file):
                return file
    return None


def _oom_kills(counter: str) -> int:
    found = re.search(r"^oom_kill (\d+)", read(counter), re.MULTILINE)
    return int(found[1]) if found else 0


def _victims_since(began: float) -> set[int]:
    """From the kernel's log, where we may read it. Each read gives one record: `level,number,microseconds,...;text`."""
    victims = set()
    try:
        with open(os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as log:
            while record := log.read(8192):
                found = re.match(rb"\d+,\d+,(\d+),[^;]*;.*Killed process (\d+)", record)
                if found and int(found[1]) / 1e6 >= began - 1:
                    victims.add(int(found[2]))
    except OSError:
        pass
    return victims


def _shared_memory() -> list[Clue]:
    if not (room := space("/dev/shm")):
        return []
    return [Clue(ClueKind.SHM_SHORT if room.free < SMALL_SHM else ClueKind.SHM_ROOMY, room.path, room.free, room.total)]


def _disk() -> list[Clue]:
    rooms = [space(folder) for folder in (".", os.environ.get("TMPDIR") or "/tmp")]
    full = [room for room in rooms if room and room.is_full]
    return [Clue(ClueKind.DISK_SHORT, os.path.abspath(room.path), room.free, room.total) for room in full[:1]]
