"""What an outsider sees of a process: its state, its use of CPU and disk, its children and its file locks."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from rankcall.model.ranks import Activity

WORKING_CPU = 0.1  # Of one core. Polling loops and progress bars stay far below it.
STARVED_CPU = 0.02  # Enough for a process that wants to run, on a host that has too few cores.
WORKING_BYTES = 50_000  # A second.


class Usage(NamedTuple):
    at: float
    state: str  # One of psutil's.
    cpu: float  # Seconds so far, with those of children that have ended.
    bytes: int  # Read and written so far.

    @property
    def stopped(self) -> bool:
        return self.state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def usage(pid: int, now: float) -> Usage | None:
    """None for a process that has ended."""
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            state, cpu = process.status(), sum(process.cpu_times()[:4])
    except psutil.Error:
        return None
    moved = 0
    with contextlib.suppress(psutil.Error, AttributeError, ValueError):  # Not every kernel counts it.
        counters = process.io_counters()
        moved = counters.read_chars + counters.write_chars
    return None if state == psutil.STATUS_ZOMBIE else Usage(now, state, cpu, moved)


def activity(earlier: Usage | None, latest: Usage) -> Activity:
    if latest.stopped:
        return "stopped"
    running = latest.state == psutil.STATUS_RUNNING
    if earlier is None or latest.at - earlier.at < 0.2:  # The kernel counts CPU time in steps of 10 ms.
        return "working" if running else "unknown"
    seconds = latest.at - earlier.at
    computing = (latest.cpu - earlier.cpu) / seconds >= (STARVED_CPU if running else WORKING_CPU)
    return "working" if computing or (latest.bytes - earlier.bytes) / seconds >= WORKING_BYTES else "idle"


def children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            children[psutil.Process(pid).ppid()].append(pid)
    return dict(children)


def descendants(pid: int, children: Mapping[int, Iterable[int]]) -> list[int]:
    found = list(children.get(pid, ()))
    for child in found:  # The list grows as it is read.
        found.extend(other for other in children.get(child, ()) if other != pid)
    return found


def ancestors(pid: int) -> list[int]:
    try:
        return [parent.pid for parent in psutil.Process(pid).parents()]
    except psutil.Error:
        return []


def name(pid: int) -> str:
    """The program's name. Its command line is not read: that blocks while the process is stuck in the kernel."""
    try:
        return Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    except OSError:
        return "a process"


def handles(pid: int, signal: int) -> bool:
    """Whether a process has a handler for this signal."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
            if line.startswith("SigCgt:"):
                return bool(int(line.split()[1], 16) >> (signal - 1) & 1)
    return False


def waits_for_thread(pid: int) -> bool:
    """Whether its main thread sleeps in a mutex or a join, and so not on a disk, a socket or a timer."""
    with contextlib.suppress(OSError):
        return "futex" in Path(f"/proc/{pid}/wchan").read_text()
    return False


class Lock(NamedTuple):
    """A row of /proc/locks."""

    pid: int  # Not positive where the kernel does not say, as for a lock of an open file description.
    inode: int
    awaited: bool


def locks() -> Iterator[Lock]:
    with contextlib.suppress(OSError):
        for line in Path("/proc/locks").read_text().splitlines():
            # "1: FLOCK ADVISORY WRITE 815 fe:01:2753 0 EOF"; a waiter's row has "->" after its number.
            *_, pid, file, _, _ = line.split()
            if (inode := file.rpartition(":")[2]).isdigit():
                yield Lock(int(pid), int(inode), "->" in line)


def awaited_lock(pids: Iterable[int], polled: str) -> tuple[str, int | None] | None:
    """The file whose lock one of these processes waits or polls for, and its holder if that is on this host."""
    table, wanted = list(locks()), set(pids)
    path, inode = polled, None
    if waiter := next((lock for lock in table if lock.awaited and lock.pid in wanted), None):
        path, inode = _path_of(waiter), waiter.inode
    elif polled:
        with contextlib.suppress(OSError):
            inode = os.stat(polled).st_ino
    holders = (lock.pid for lock in table if lock.inode == inode and not lock.awaited and lock.pid > 0)
    return (path, next(holders, None)) if path else None


def _path_of(lock: Lock) -> str:
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{lock.pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if descriptor.stat().st_ino == lock.inode:
                    return os.readlink(descriptor)
    return f"the file with inode {lock.inode}"


def outermost_with(pid: int, names: Iterable[str]) -> int:
    """The farthest ancestor that shares these variables with a process, such as the shell that wraps a rank."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        own = {name: process.environ().get(name) for name in names}
        for parent in process.parents() if all(own.values()) else ():
            if not own.items() <= parent.environ().items():
                break
            pid = parent.pid
    return pid


def has_loaded(pid: int, library: str) -> bool:
    with contextlib.suppress(OSError):
        return library.encode() in Path(f"/proc/{pid}/maps").read_bytes()
    return False
