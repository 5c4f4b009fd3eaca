"""Looks at ranks from outside: their stack files, their children, their locks. It may block, so it runs in a thread."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TypeVar

import psutil
from msgspec import structs

from rankcall.agent.monitor.rank_state import SILENT, Outside, Slot
from rankcall.collect.process import processes
from rankcall.collect.process.stacks import ask_for_stack, parse_dump, spy
from rankcall.model.calls import Frame
from rankcall.model.ranks import Activity, Helper
from rankcall.wire.background import first_of, in_thread

T = TypeVar("T")

MAX_HELPERS = 16  # Of one rank.
WRITING_TIME = 0.1  # Seconds for a process to write its stack.
SPY_TIME = 0.4


async def within(seconds: float, work: Callable[[], T]) -> T | None:
    """The result of blocking work, or None if it is late: a read from a dead file server never returns."""
    done = in_thread(work)
    await first_of(done, timeout=seconds)
    return None if done.cancel() else done.result()


class StackFiles:
    """Each Python of the job has faulthandler write to `<pid>.stack` in the hub's folder."""

    def __init__(self) -> None:
        self.folder = Path(os.devnull)  # Until the hub has a folder.

    def size(self, pid: int) -> int | None:
        with contextlib.suppress(OSError):
            return self._path(pid).stat().st_size
        return None

    def text(self, pid: int, start: int = 0) -> str:
        with contextlib.suppress(OSError), self._path(pid).open("rb") as file:
            file.seek(start)
            return file.read().decode(errors="replace")
        return ""

    def read_crash(self, slot: Slot) -> None:
        text = self.text(slot.peer.own_pid if slot.peer else slot.root)
        if "Fatal Python error" in text:
            slot.crash = parse_dump(text)

    def discard(self, pid: int) -> None:
        """Removes an ended process's file, after printing a fatal signal's stack for a user who had asked for it."""
        before, fatal, stack = self.text(pid).partition("Fatal Python error")
        if fatal and "show" in before.splitlines():
            with contextlib.suppress(OSError):
                print(fatal + stack, file=sys.stderr, flush=True)
        self._path(pid).unlink(missing_ok=True)

    def sweep(self, kept: Collection[int]) -> None:
        for path in self.folder.glob("*.stack"):
            if path.stem.isdigit() and (pid := int(path.stem)) not in kept and not psutil.pid_exists(pid):
                self.discard(pid)

    def _path(self, pid: int) -> Path:
        return self.folder / f"{pid}.stack"


def observe(slots: Sequence[tuple[Slot, Activity]], files: StackFiles) -> dict[int, Outside]:
    """Stacks and helpers of the ranks that others may be waiting for."""
    now = time.monotonic()
    children = processes.children_by_parent()
    helpers = {slot.rank: _helpers(slot, processes.descendants(slot.pid, children), now) for slot, _ in slots}
    starts: dict[int, int] = {}
    for slot, activity in slots:
        settled = now - slot.moved_at >= SILENT
        asked = [(slot.pid, slot.peer.thread.native if slot.peer else 0)] if settled and slot.silent else []
        if settled and activity != "working":
            asked += [(helper.pid, 0) for helper in helpers[slot.rank]]
        for pid, thread in asked:
            if (size := files.size(pid)) is not None and ask_for_stack(pid, thread):
                starts[pid] = size
    time.sleep(WRITING_TIME if starts else 0)
    dumps = {pid: parse_dump(files.text(pid, start)) for pid, start in starts.items()}
    seen = {}
    for slot, _ in slots:
        found = [
            structs.replace(helper, stack=_after_fork(dumps[helper.pid].main())) if helper.pid in dumps else helper
            for helper in helpers[slot.rank]
        ]
        stack = dumps[slot.pid].main(slot.peer.thread.main if slot.peer else 0) if slot.pid in dumps else []
        if not stack and slot.silent and now - slot.moved_at >= SILENT and time.monotonic() - now < SPY_TIME:
            stack = spy(slot.pid, SPY_TIME)
        if stack and slot.peer and slot.peer.thread.native and slot.silent:
            slot.peer.held_at = stack  # On a busy host it may not answer in time at each snapshot.
        seen[slot.rank] = Outside(stack, found)
    return seen


def _helpers(slot: Slot, pids: Sequence[int], now: float) -> list[Helper]:
    usages = {pid: usage for pid in pids if (usage := processes.usage(pid, now))}
    helpers = [
        Helper(pid=pid, name=processes.name(pid), activity=processes.activity(slot.helper_usages.get(pid), usage))
        for pid, usage in usages.items()
    ]
    slot.helper_usages = usages
    return sorted(helpers, key=lambda helper: helper.activity == "idle")[:MAX_HELPERS]


def _after_fork(stack: Sequence[Frame]) -> Sequence[Frame]:
    """A forked child's stack goes on into the frames that its parent had."""
    ends = (depth for depth, frame in enumerate(stack) if frame.file.endswith("multiprocessing/process.py"))
    return stack[: next(ends, len(stack))]


def lock_notes(slot: Slot, helpers: Sequence[Helper], polled: str, ranks_by_pid: dict[int, int]) -> list[str]:
    """Says which file lock a rank or one of its helpers waits for, and who holds it."""
    if not (lock := processes.awaited_lock([slot.pid, *(helper.pid for helper in helpers)], polled)):
        return []
    path, pid = lock
    if pid is None:
        return [f"It waits for the lock {path}, which no process on its host holds: it is stale, or held elsewhere"]
    holder = f"rank {ranks_by_pid[pid]}" if pid in ranks_by_pid else f"{processes.name(pid)} (pid {pid})"
    return [f"It waits for the lock {path}, which {holder} holds"]
