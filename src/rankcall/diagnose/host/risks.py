"""Risks that one host shows before the ranks start. None of them stops a job."""

import shlex
from collections.abc import Sequence

from rankcall.diagnose import fixes
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.hosts import SMALL_SHM, Leftover, Limits, Lock, Result, Space, not_checked

ENOUGH_LOCKED = 1 << 30
SPARE_FILES = 256  # For the interpreter, the loader's workers and the data.
MAX_BUILD_TIME = 600  # Seconds for which another host may be the holder of a lock on a shared disk.


def risk(code: Code, summary: str, evidence: Sequence[str], fix: str, *, likely: bool = False) -> Finding:
    certainty = Certainty.LIKELY if likely else Certainty.PROVEN
    return Finding(
        code=code, severity=Severity.WARNING, certainty=certainty, summary=summary, evidence=evidence, fix=fix
    )


def shared_memory(room: Space | None) -> Result:
    if room is None:
        return not_checked("/dev/shm is missing or has no size")
    detail = f"{words.size(room.free)} of {words.size(room.total)} free"
    if room.free >= SMALL_SHM:
        return Result(detail)
    evidence = [f"It has {detail}. Loader workers pass their batches through it, and NCCL keeps buffers there."]
    if room.total < SMALL_SHM:
        return Result(detail, [risk(Code.SHM_TOO_SMALL, "/dev/shm is small", evidence, fixes.SHM)])
    fix = f"See what fills it with `ls -lS /dev/shm`, or enlarge it. {fixes.SHM}"
    return Result(detail, [risk(Code.SHM_TOO_SMALL, "/dev/shm is nearly full", evidence, fix)])


def disks(rooms: Sequence[Space]) -> Result:
    if not rooms:
        return not_checked("no writable disk tells its size")
    full = [
        f"{room.path} has " + ("no inodes left." if room.out_of_inodes else f"{words.size(room.free)} free.")
        for room in rooms
        if room.is_full
    ]
    detail = f"at least {words.size(min(room.free for room in rooms))} free"
    return Result(detail, [risk(Code.DISK_FULL, "a disk is nearly full", full, fixes.DISK)] if full else [])


def open_files(limits: Limits, world: int) -> Result:
    limit, needed = limits.open_files, world + SPARE_FILES
    if limit is None or limit >= needed:
        return Result("no limit" if limit is None else f"up to {limit:,}")
    evidence = [f"It is {limit:,}. A Gloo group takes a socket for each of the {world:,} ranks; allow {needed:,}."]
    fix = fixes.OPEN_FILES
    if limits.most_open_files and limits.most_open_files >= needed:
        fix = f"Run `ulimit -n {limits.most_open_files}` before the launch."
    return Result(f"up to {limit:,}", [risk(Code.FILE_LIMIT_TOO_LOW, "the limit on open files is low", evidence, fix)])


def locked_memory(limits: Limits, uses_rdma: bool) -> Result:
    limit = limits.locked_memory
    detail = "no limit" if limit is None else f"up to {words.size(limit)}"
    if limit is None or limit >= ENOUGH_LOCKED:
        return Result(detail)
    if not uses_rdma:
        return Result(f"{detail}; only RDMA needs more")
    evidence = [f"It is {words.size(limit)}, and NCCL locks every buffer that it gives to an RDMA adapter."]
    summary = "the limit on locked memory is low"
    return Result(detail, [risk(Code.MEMLOCK_TOO_LOW, summary, evidence, fixes.MEMLOCK)])


def stale_state(locks: Sequence[Lock], leftovers: Sequence[Leftover] | None) -> Result:
    findings = []
    if stale := [lock for lock in locks if not lock.shared or lock.age > MAX_BUILD_TIME][: words.MAX_ITEMS]:
        evidence = [
            f"{lock.path} is {words.duration(max(lock.age, 1))} old, and no process holds it." for lock in stale
        ]
        evidence.append("A rank that loads that extension will wait silently until the lock is removed.")
        fix = f"If no build is running: `rm {shlex.join(lock.path for lock in stale)}`"
        findings.append(risk(Code.STALE_STATE, "an earlier build left its lock", evidence, fix, likely=True))
    if leftovers:
        named = words.listing([f"{process.pid} ({process.name})" for process in leftovers])
        evidence = [
            f"These have torch loaded, a rank's variables and no launcher: {named}. They may hold GPU memory and ports."
        ]
        fix = f"If they are not wanted: `kill {' '.join(str(process.pid) for process in leftovers[:64])}`"
        findings.append(risk(Code.STALE_STATE, "ranks of an earlier job still run", evidence, fix, likely=True))
    if leftovers is None and not findings:
        return not_checked("no /proc")
    return Result(f"{words.counted(len(stale), 'lock')}, {words.counted(len(leftovers or ()), 'rank')}", findings)
