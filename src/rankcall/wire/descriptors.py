"""File descriptors: having enough of them, and writing to one."""

import contextlib
import os
import resource


def allow_files(wanted: int) -> None:
    """Raises the soft limit, usually 1,024, as far towards `wanted` as the hard one lets it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:  # RLIM_INFINITY is negative on Linux.
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def write_all(descriptor: int, data: bytes) -> None:
    """Writes past Python's buffers, whose lock a blocked thread would hold against the interpreter's exit."""
    while data:
        data = data[os.write(descriptor, data) :]


def write_or_drop(descriptor: int, data: bytes) -> None:
    """For output that a closed screen or a full disk may lose, but that must never stop the job."""
    with contextlib.suppress(OSError):
        write_all(descriptor, data)
