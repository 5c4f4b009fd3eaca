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
from rankcall.agent.rendezvous.session import ECHO_TIMEOUT, Session
from rankcall.agent.status_server import serve_status
from rankcall.agent.tempdir import private_folder
from rankcall.agent.watch.attempt import WatchedAttempt
from rankcall.config.sources import terminal
from rankcall.diagnose import agent_faults
from rankcall.model.finding import Finding, Refusal
from rankcall.model.request import Options
from rankcall.model.status import JobStatus
from rankcall.wire.background import Tasks, first_of, in_thread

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
        self.quiet_since_cause = False  # The command has printed nothing since we printed the cause.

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
            code = await in_thread(process.wait)
            await self._conclude(command[0], code)
            if self._current and self._current.shown_at:
                self.quiet_since_cause = self._current.shown_at.is_quiet_since()
        return 1 if self._is_our_stop(process.pid, code) else code

    def _is_our_stop(self, pid: int, code: int) -> bool:
        """Whether the command's status says nothing, since it is that of a rank that we ended or of a `stop_on`."""
        if self._signal or not self._current or not (cause := self._journal.cause):
            return False
        ended = self._current.ended_pids
        by_our_signal = bool(ended) and code in {n for s in (signal.SIGTERM, signal.SIGKILL) for n in (-s, 128 + s)}
        return pid in ended or by_our_signal or (code == 0 and cause.code in self._options.policy.stop_on)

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
        return not self._ranks <= {report.rank for report in self._hub.progress()}

    def _pass_on(self, process: "subprocess.Popen[bytes]", number: signal.Signals) -> None:
        session = None
        if number not in (signal.SIGUSR1, signal.SIGUSR2) and not self._signal:
            self._signal = number
            if session := self._current and self._current.session:
                session.leave(agent_faults.interrupted(self.host, number.name), number.name)
        self._tasks.start(self._signal_command(process, number, session or None))

    async def _signal_command(
        self, process: "subprocess.Popen[bytes]", number: signal.Signals, session: Session | None
    ) -> None:
        if session:  # It first records where the ranks are.
            await first_of(session.stopped, timeout=ECHO_TIMEOUT)
        from_terminal = number in (signal.SIGINT, signal.SIGQUIT) and terminal.foreground_group() == os.getpgrp()
        if not from_terminal:  # The terminal signals the command itself.
            process.send_signal(number)

    async def _conclude(self, program: str, code: int) -> None:
        deadline = time.monotonic() + LAST_WORDS
        while self._hub.pids() and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self._current:
            await self._current.conclude()
        if not code:
            return
        if self._signal:
            self._journal.fail(agent_faults.interrupted(self.host, self._signal.name))
        elif self._current:
            views = {view.rank: view for view in await self._hub.snapshot()}
            silent = [rank for rank in self._vanished if rank in views and not views[rank].leaving]
            self._journal.fail(agent_faults.failed_unexplained(self.host, program, code, silent))

    async def _status(self) -> JobStatus:
        if self._current and self._current.session:
            return await self._current.session.status()
        return JobStatus(note="The command runs, and has not started a rank yet.")

    async def _close(self) -> None:
        if self._current:
            await self._current.close()
        await self._tasks.close()
