"""The watchdog around another launcher, which really runs: its restarts and its exit status stay its own."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence

from rankcall.agent.journal import Journal
from rankcall.agent.monitor.hub import ProbeHub
from rankcall.agent.status_server import serve_status
from rankcall.agent.tempdir import private_folder
from rankcall.agent.watch.attempt import WatchedAttempt
from rankcall.diagnose import agent_faults
from rankcall.model.finding import Finding, Refusal
from rankcall.model.request import Options
from rankcall.wire.background import Tasks, in_thread

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
LAST_WORDS = 1.0  # For the probes' hub to notice the ranks' exits.


class Watcher:
    """It is the listener of the probes, which is how it learns of ranks."""

    def __init__(self, options: Options, journal: Journal) -> None:
        self._options, self._journal, self.host = options, journal, socket.gethostname()
        self._hub = ProbeHub(self.host, options, self, journal.folder.own)
        self._current: WatchedAttempt | None = None
        self._ranks: set[int] = set()  # Of the current attempt.
        self._vanished: list[int] = []
        self._launcher_attempt = 0
        self._signal: signal.Signals | None = None
        self._tasks = Tasks()
        self.attempts = 0

    async def run(self, command: Sequence[str], environ: Mapping[str, str]) -> int:
        """Returns the command's exit status, or -N after signal N, and leaves the cause, if any, in the journal."""
        async with contextlib.AsyncExitStack() as undo:
            await self._hub.open()
            undo.push_async_callback(self._hub.close)
            undo.push_async_callback(self._close)
            scratch = undo.enter_context(private_folder())
            await undo.enter_async_context(serve_status(scratch, self.host, self._journal, self._status))
            try:
                process = subprocess.Popen(command, env=self._hub.environment(environ), close_fds=False)
            except OSError as error:
                raise Refusal(agent_faults.cannot_start(self.host, command[0], error.strerror or "")) from None
            for number in PASSED_ON:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    asyncio.get_running_loop().add_signal_handler(number, self._pass_on, process, number)
            if code := await in_thread(process.wait):
                await self._conclude(command[0], code)
        return code

    def torch_imported(self) -> None:
        """The other launcher hosts the store."""

    def rank_raised(self, rank: int) -> None:
        if self._current:
            self._current.rank_ended()

    def notice(self, finding: Finding) -> None:
        if self._current:
            self._current.publish(finding)
        else:
            self._journal.note([finding])

    def rank_appeared(self, rank: int, world: int, attempt: int) -> None:
        if not self._current or rank in self._ranks or attempt != self._launcher_attempt or self._hub_has_forgotten():
            if self._current:
                self._tasks.start(self._current.close())
            self._journal.retry(self.attempts - 1)
            self._current = WatchedAttempt(self._hub, self._journal, self._options, world, self._hub.pids()[rank])
            self._ranks, self._vanished, self._launcher_attempt = set(), [], attempt
            self.attempts += 1
        self._ranks.add(rank)

    def rank_vanished(self, rank: int) -> None:
        self._vanished.append(rank)
        self.rank_raised(rank)

    def _hub_has_forgotten(self) -> bool:
        return not self._ranks <= {pulse.rank for pulse in self._hub.progress()}

    def _pass_on(self, process: "subprocess.Popen[bytes]", number: signal.Signals) -> None:
        if number not in (signal.SIGUSR1, signal.SIGUSR2) and not self._signal:
            self._signal = number
            if self._current and self._current.session:
                self._current.session.leave(agent_faults.interrupted(self.host, number.name))
        if not (number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()):  # The terminal has told it too.
            process.send_signal(number)

    async def _conclude(self, program: str, code: int) -> None:
        deadline = time.monotonic() + LAST_WORDS
        while self._hub.pids() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self._current:
            await self._current.conclude()
        if self._signal:
            self._journal.fail(agent_faults.interrupted(self.host, self._signal.name))
        elif self._current:
            views = {view.rank: view for view in await self._hub.snapshot()}
            silent = [rank for rank in self._vanished if rank in views and not views[rank].leaving]
            self._journal.fail(agent_faults.failed_unexplained(self.host, program, code, silent))

    async def _status(self) -> str:
        if self._current and self._current.session:
            return await self._current.session.status()
        return "The command runs, and has not started a rank yet."

    async def _close(self) -> None:
        if self._current:
            await self._current.close()
        await self._tasks.close()


def _in_foreground() -> bool:
    try:
        with open("/dev/tty") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
