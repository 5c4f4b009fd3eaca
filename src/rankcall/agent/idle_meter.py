"""Measures for how long this node's ranks, and the processes that they started, have done no work.

Calling a working job stalled could stop it, so the limits are low: any doubt counts as work.
"""

import contextlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rankcall.collect.process import processes
from rankcall.model.ranks import Progress
from rankcall.model.status import Idleness

PERIOD = 2.0  # Seconds between two samples.
# Each a second. The probe and torch's own threads use well under 1% of a core.
PROCESS_CPU = 0.03
MAIN_THREAD_CPU = 0.01
PROCESS_BYTES = 2000
WAKEUPS = 1.0
_TIMED_WAIT = re.compile(r"nanosleep|futex")  # Waking up from these is how a loop polls, and brings no data.


class _Sample(NamedTuple):
    """Running totals of one process. The last four are its main thread's, and zero or empty without Linux's /proc."""

    usage: processes.Usage
    cpu: float
    bytes: int
    wakeups: int
    channel: str


class IdleMeter:
    def __init__(self) -> None:
        self.idleness: Idleness | None = None
        self._counters: object = None
        self._samples: dict[int, _Sample] = {}
        self._sampled_at = 0.0
        self._moved = self._disturbed = False

    def disturb(self) -> None:
        """A snapshot makes ranks and their children wake up and write. That is no work, and may hide some."""
        self._disturbed = True

    def hear(self, ranks: Sequence[Progress]) -> None:
        """While the counters show that a rank moves, waits for another or is stopped, nothing needs sampling."""
        earlier, self._counters = self._counters, [(rank.moves, rank.steps, rank.gone) for rank in ranks]
        held = any((rank.waiting or rank.stopped) and not rank.gone for rank in ranks)
        if earlier != self._counters or held or not ranks:
            self.idleness, self._samples, self._moved = None, {}, True

    def is_due(self) -> bool:
        """Whether no rank has moved since this was last asked."""
        moved, self._moved = self._moved, False
        return not moved

    def sample(self, pids: Mapping[int, int], now: float) -> None:
        """`pids` has each live rank's process. Reading /proc may block, so this runs in a thread."""
        earlier, seconds = self._samples, now - self._sampled_at
        samples = {pid: sample for pid in pids.values() if (sample := _sample(pid, now))}
        disturbed, self._disturbed = self._disturbed, False
        works = _works_hard if disturbed else _works
        idle = seconds < 4 * PERIOD and not works(earlier, samples, seconds)  # A longer gap: we were suspended.
        if idle or not earlier:  # Finding children means reading every process of the host.
            children = processes.children_by_parent()
            family = [child for pid in pids.values() for child in processes.descendants(pid, children)]
            samples |= {pid: sample for pid in family if (sample := _sample(pid, now))}
            idle = idle and not works(earlier, samples, seconds)
        if earlier is not self._samples:  # A rank has moved meanwhile.
            return
        self._samples, self._sampled_at = samples, now
        so_far = self.idleness.seconds if self.idleness else 0
        channels = {rank: samples[pid].channel for rank, pid in pids.items() if pid in samples}
        self.idleness = Idleness(round(so_far + (0 if disturbed else seconds), 1), channels) if idle else None


def _works(earlier: Mapping[int, _Sample], samples: Mapping[int, _Sample], seconds: float) -> bool:
    for pid, new in samples.items():
        if (old := earlier.get(pid)) is None:
            return True
        # The kernel's count of bytes read leaves out recv(), so a download shows only in its wakeups.
        receives = new.wakeups - old.wakeups >= WAKEUPS * seconds and not _TIMED_WAIT.search(old.channel + new.channel)
        computes = (
            new.usage.cpu - old.usage.cpu >= PROCESS_CPU * seconds or new.cpu - old.cpu >= MAIN_THREAD_CPU * seconds
        )
        if (
            receives
            or computes
            or new.bytes > old.bytes
            or new.usage.bytes - old.usage.bytes >= PROCESS_BYTES * seconds
        ):
            return True
    return False


def _works_hard(earlier: Mapping[int, _Sample], samples: Mapping[int, _Sample], seconds: float) -> bool:
    return any(
        pid not in earlier or new.usage.cpu - earlier[pid].usage.cpu >= processes.WORKING_CPU * seconds
        for pid, new in samples.items()
    )


def _sample(pid: int, now: float) -> _Sample | None:
    if (usage := processes.usage(pid, now)) is None:
        return None

    def read(name: str) -> str:
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
        return ""

    def total(name: str, keys: str) -> int:
        return sum(map(int, re.findall(rf"^(?:{keys}):\s+(\d+)", read(name), re.MULTILINE)))

    # `read_bytes` also counts pages of a mapped file, which is how threads load a model's weights.
    usage = usage._replace(bytes=usage.bytes + total("io", "read_bytes"))
    main = f"task/{pid}"
    cpu = int(read(f"{main}/schedstat").partition(" ")[0] or 0) / 1e9
    moved, wakeups = total(f"{main}/io", "rchar|wchar"), total(f"{main}/status", "voluntary_ctxt_switches")
    return _Sample(usage, cpu, moved, wakeups, read(f"{main}/wchan"))
