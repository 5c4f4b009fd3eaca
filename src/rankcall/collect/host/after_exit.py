"""What the host shows just after a rank has died."""

import os
import re
import time

from rankcall.collect.host.resources import read, space
from rankcall.model import words
from rankcall.model.hosts import SMALL_SHM, Clue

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

    def clues(self, pid: int) -> list[str]:
        """Sentences for `Ending.clues`, each starting with a `Clue`."""
        return [*self._memory(pid), *_shared_memory(), *_disk()]

    def _memory(self, pid: int) -> list[str]:
        if not (kills := _oom_kills(self._counter) - self._kills):
            return []
        folder = os.path.dirname(self._counter)
        limits = [int(text) for name in _LIMITS if (text := read(f"{folder}/{name}")).isdigit()]
        where = "on this host" if self._counter == _MACHINE else "in the job's cgroup"
        where += "".join(f", which may use {words.size(limit)}" for limit in limits if limit < _NO_LIMIT)
        clue = Clue.OOM_VICTIM if pid in _victims_since(self._began) else Clue.OOM_NEARBY
        return [clue.saying(f"{words.counted(kills, 'kill')} {where}")]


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


def _shared_memory() -> list[str]:
    if not (room := space("/dev/shm")):
        return []
    clue = Clue.SHM_SHORT if room.free < SMALL_SHM else Clue.SHM_ROOMY
    return [clue.saying(f"{words.size(room.free)} of {words.size(room.total)} free")]


def _disk() -> list[str]:
    rooms = [space(folder) for folder in (".", os.environ.get("TMPDIR") or "/tmp")]
    full = [room for room in rooms if room and room.is_full]
    return [Clue.DISK_SHORT.saying(f"{os.path.abspath(r.path)} has {words.size(r.free)} free") for r in full[:1]]
