"""Whether the watched command has printed anything since a given moment. Its output never passes through us.

Linux counts the bytes that each process writes, and adds a child's count to that of the parent that reaps it.
"""

import contextlib
import ctypes
import os
import re
from collections.abc import Collection
from pathlib import Path

from rankcall.collect.process import processes

_PR_SET_CHILD_SUBREAPER = 36


class OutputMark:
    def __init__(self, ending: Collection[int]) -> None:
        """`ending` are the processes that are about to be ended."""
        children = processes.children_by_parent()
        self._family = processes.descendants(os.getpid(), children)
        self._written = _all_written()
        if any(pid in ending for pid in children.get(os.getpid(), ())):
            # The command itself is a rank. The ranks that it started must fall to us, or their counts are lost.
            with contextlib.suppress(AttributeError):
                ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def is_quiet_since(self) -> bool:
        """True if our descendants have written nothing since, to any file. Ask once the command has ended."""
        for pid in self._family:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return self._written is not None and self._written == _all_written()


def _all_written() -> int | None:
    with contextlib.suppress(OSError, IndexError):
        own = sum(map(_written, Path("/proc/self/task").iterdir()))
        family = [os.getpid(), *processes.descendants(os.getpid(), processes.children_by_parent())]
        return sum(_written(Path(f"/proc/{pid}")) for pid in family) - own
    return None


def _written(process: Path) -> int:
    return int(re.findall(r"wchar: (\d+)", (process / "io").read_text())[0])
