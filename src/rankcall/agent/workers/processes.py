"""The processes of this node's ranks in one attempt."""

import asyncio
import contextlib
import logging
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from rankcall.agent.reaper import daemon
from rankcall.agent.reaper.client import ReaperClient
from rankcall.model.failures import Ending
from rankcall.model.request import Stream
from rankcall.wire.background import Tasks, first_of, in_thread, settle

log = logging.getLogger(__name__)

HELPERS_GRACE = 1.0  # For what a rank leaves behind, such as multiprocessing's resource tracker, to end by itself.
KILL_TIMEOUT = 10.0  # A process stuck in a driver may never go.
SLOWEST_POLL = 0.5


class RankProcesses:
    """Each rank leads a session. Its helpers are the other processes in it: behind a shell, the script is one."""

    def __init__(self, reaper: ReaperClient, ended: Callable[[int, int, Ending], None]) -> None:
        """`ended(rank, pid, ending)` is called for each exit."""
        self._reaper, self._ended = reaper, ended
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._sessions: set[int] = set()
        self._signalled: set[int] = set()  # Ranks.
        self._spared: set[int] = set()  # Sessions.
        self._tasks = Tasks()
        self.failed = False  # Some rank has ended with a signal, or with a status other than 0.
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # Every rank has ended,
        self.emptied: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # and so have their helpers.

    @property
    def is_empty(self) -> bool:
        return not self._prune()

    def start(self, rank: int, command: Sequence[str], env: Mapping[str, str], streams: Mapping[Stream, int]) -> int:
        """A session of its own keeps the terminal's signals from the rank, and still lets it read a prompt."""
        process = subprocess.Popen(
            command, env=env, stdout=streams.get("stdout"), stderr=streams.get("stderr"), start_new_session=True
        )
        log.debug("rank %d is process %d", rank, process.pid)
        self._reaper.watch_rank(process.pid)
        self._running[rank] = process
        self._sessions.add(process.pid)
        self._tasks.start(self._await_exit(rank, process))
        return process.pid

    def handles(self, number: signal.Signals) -> bool:
        """Whether a rank or a helper has a handler for this signal, or blocks it in order to wait for it."""
        if sys.platform != "linux":
            return True
        for pid in daemon.members(self._sessions):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
                masks = [int(line.split()[1], 16) for line in status if line.startswith((b"SigCgt", b"SigBlk"))]
                if any(mask >> (number - 1) & 1 for mask in masks):
                    return True
        return False

    def begin_grace(self, number: signal.Signals | None, spared: set[int]) -> None:
        """Sends the signal, if any, to the ranks and their helpers. A spared rank's helpers get theirs after it."""
        self._reaper.grace_began()
        if number is None:
            return
        if signal.getsignal(number) is signal.SIG_IGN:  # The ranks have inherited that.
            number = signal.SIGTERM
        self._signalled |= self._running.keys() - spared
        self._spared = {self._running[rank].pid for rank in self._running.keys() & spared}
        log.debug("sending %s to ranks %s, and to what ended ranks have left", number.name, sorted(self._signalled))
        daemon.signal_sessions(self._prune() - self._spared, number)

    def release_helpers(self) -> None:
        """What ranks that succeeded have left running, such as an upload, goes on as under the original launchers."""
        self._reaper.forget(self._sessions)
        self._sessions = set()

    async def close(self) -> None:
        """Kills whatever is left of the ranks."""
        if self._prune():
            log.debug("killing what is left of the sessions %s", sorted(self._sessions))
        self._signalled.update(self._running)
        daemon.kill(self._sessions)
        if self._running:
            await first_of(self.done, timeout=KILL_TIMEOUT)
        await self._tasks.close()
        self._reaper.forget(self._sessions)

    async def _await_exit(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        code = await in_thread(process.wait)
        log.debug("rank %d has ended with %d", rank, code)
        del self._running[rank]
        ours, self.failed = rank in self._signalled, self.failed or code != 0
        self._ended(rank, process.pid, Ending(code, ours=ours) if code >= 0 else Ending(None, _name(-code), ours))
        if not self._running:
            settle(self.done, None)
        ended_at, pause = time.monotonic(), 0.01
        while process.pid in self._prune():
            if process.pid in self._spared and time.monotonic() - ended_at > HELPERS_GRACE:
                self._spared.discard(process.pid)
                daemon.signal_sessions({process.pid}, signal.SIGTERM)
            await asyncio.sleep(pause)
            pause = min(SLOWEST_POLL, pause * 1.5)

    def _prune(self) -> set[int]:
        leaders = {process.pid for process in self._running.values()}
        empty = self._sessions - leaders - daemon.occupied(self._sessions - leaders)
        self._sessions -= empty
        self._reaper.forget(empty)
        if empty and not self._sessions:
            settle(self.emptied, None)
        return self._sessions


def _name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
