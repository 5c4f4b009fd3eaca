"""A host's room and limits."""

import os
import resource
from collections.abc import Mapping

from rankcall.model.hosts import Limits, Space

CAP_IPC_LOCK = 14


def read(path: str) -> str:
    """A file of /proc or /sys; empty if it is missing or refuses, as many there do."""
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""


def entries(folder: str) -> list[str]:
    """The names in a folder, in order; none if it cannot be listed."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def space(path: str) -> Space | None:
    """None where the path is missing, is read-only, or lies on a file system that has no size."""
    try:
        found = os.statvfs(path)
    except OSError:
        return None
    if not found.f_blocks or found.f_flag & os.ST_RDONLY:
        return None
    free = found.f_bfree if os.geteuid() == 0 else found.f_bavail  # Root may use the reserved blocks.
    out_of_inodes = found.f_files > 0 and found.f_ffree == 0  # Some file systems count no inodes at all.
    return Space(path, found.f_blocks * found.f_frsize, free * found.f_frsize, out_of_inodes)


def disks(environ: Mapping[str, str]) -> list[Space]:
    """The file systems that a job writes to without being told to, once each."""
    folders = [os.getcwd(), environ.get("TMPDIR") or "/tmp", environ.get("HF_HOME", ""), environ.get("HOME", "")]
    by_device = {os.stat(folder).st_dev: folder for folder in reversed(folders) if os.access(folder, os.W_OK)}
    return [room for folder in reversed(by_device.values()) if (room := space(folder))]


def limits() -> Limits:
    """The limits that the ranks inherit."""
    files, most_files, locked, _ = (
        None if value == resource.RLIM_INFINITY else value
        for value in (*resource.getrlimit(resource.RLIMIT_NOFILE), *resource.getrlimit(resource.RLIMIT_MEMLOCK))
    )
    capabilities = read("/proc/self/status").partition("CapEff:")[2].split()[:1] or ["0"]
    may_lock_any_amount = int(capabilities[0], 16) >> CAP_IPC_LOCK & 1
    return Limits(files, most_files, None if may_lock_any_amount else locked)
