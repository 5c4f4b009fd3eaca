"""The processes of this node's ranks in one attempt."""

import asyncio
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence

from rankcall.agent.reaper import daemon
from rankcall.agent.reaper.client import ReaperClient
from rankcall.model.failures import Ending
from rankcall.model.request import Stream
from rankcall.wire.background import Tasks, first_of, in_thread, settle

HELPERS_GRACE = 1.0  # For what a rank leaves behind, such as multiprocessing's resource tracker, to end by itself.
KILL_TIMEOUT = 10.0  # A process stuck in a driver may never go.


class RankProcesses:
    def __init__(self, reaper: ReaperClient, ended: Callable[[int, int, Ending], None]) -> None:
        """`ended(rank, pid, ending)` is called for each exit."""
        self._reaper, self._ended = reaper, ended
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._sessions: set[int] = set()
        self._signalled: set[int] = set()
        self._tasks = Tasks()
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    @property
    def is_empty(self) -> bool:
        return not self._running

    def start(self, rank: int, command: Sequence[str], env: Mapping[str, str], streams: Mapping[Stream, int]) -> int:
        """A session of its own keeps the terminal's signals from the rank, and still lets it read a prompt."""
        process = subprocess.Popen(
            command, env=env, stdout=streams.get("stdout"), stderr=streams.get("stderr"), start_new_session=True
        )
        self._reaper.watch(process.pid)
        self._running[rank] = process
        self._sessions.add(process.pid)
        self._tasks.start(self._await_exit(rank, process))
        return process.pid

    def signal(self, name: str, spared: set[int]) -> None:
        number = signal.Signals[name]
        if signal.getsignal(number) is signal.SIG_IGN:  # The ranks have inherited that.
            number = signal.SIGTERM
        for rank in self._running.keys() - spared:
            self._signalled.add(rank)
            daemon.signal_group(self._running[rank].pid, number)
            daemon.signal_group(self._running[rank].pid, signal.SIGCONT)  # A stopped rank would never see it.

    async def close(self) -> None:
        """Ends whatever is left of the ranks."""
        deadline = time.monotonic() + (0 if self._running else HELPERS_GRACE)
        while self._prune() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        self._signalled.update(self._running)
        daemon.kill(self._sessions)
        if self._running:
            await first_of(self.done, timeout=KILL_TIMEOUT)
        await self._tasks.close()
        self._reaper.forget(self._sessions)

    async def _await_exit(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        code = await in_thread(process.wait)
        del self._running[rank]
        ours = rank in self._signalled
        self._ended(rank, process.pid, Ending(code, ours=ours) if code >= 0 else Ending(None, _name(-code), ours))
        if not self._running:
            settle(self.done, None)
        while self._running and process.pid in self._prune():
            await asyncio.sleep(1)

    def _prune(self) -> set[int]:
        leaders = {process.pid for process in self._running.values()}
        empty = self._sessions - leaders - daemon.occupied(self._sessions - leaders)
        self._sessions -= empty
        self._reaper.forget(empty)
        return self._sessions


def _name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
