"""The host of torch's store for one attempt. It costs an import of torch, so it starts only when it is wanted."""

import asyncio
import logging
import os
import select
import signal
import socket
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path

from rankcall.agent.reaper import daemon
from rankcall.agent.reaper.client import ReaperClient
from rankcall.wire.background import Tasks, in_thread

log = logging.getLogger(__name__)

PROGRAM = Path(__file__).parents[2] / "programs" / "store.py"


class StoreHost:
    """`on_failure(python, reason)` is called if ranks are dialling a store that could not be started."""

    def __init__(
        self,
        listener: socket.socket,
        python: str,
        environ: Mapping[str, str],
        reaper: ReaperClient,
        on_failure: Callable[[str, str], None],
    ) -> None:
        self._listener, self._python, self._environ = listener, python, environ
        self._reaper, self._on_failure = reaper, on_failure
        self._process: subprocess.Popen[bytes] | None = None
        self._started = False
        self._rank_has_torch = asyncio.Event()
        self._tasks = Tasks()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(listener, self._start)

    def torch_imported(self) -> None:
        self._rank_has_torch.set()
        self._start()

    async def close(self) -> None:
        self._started = True
        self._loop.remove_reader(self._listener)
        await self._tasks.close()
        if self._process:
            if self._process.returncode is None:
                daemon.signal_group(self._process.pid, signal.SIGKILL)
            await in_thread(self._process.wait)
            self._reaper.forget({self._process.pid})

    def _start(self) -> None:
        if not self._started:
            self._started = True
            self._loop.remove_reader(self._listener)
            self._tasks.start(self._host())

    async def _host(self) -> None:
        reason = await self._spawn()
        if reason != "ready":
            # A stranger's visit must not end a job that never uses torch.
            await self._rank_has_torch.wait()
            while not select.select([self._listener], [], [], 0)[0]:
                await asyncio.sleep(0.5)
            self._on_failure(self._python, reason)

    async def _spawn(self) -> str:
        descriptor = self._listener.fileno()
        try:
            self._process = subprocess.Popen(
                [self._python, os.fspath(PROGRAM), str(descriptor)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                bufsize=0,
                env={**self._environ, "OMP_NUM_THREADS": "1"},
                pass_fds=[descriptor],
                start_new_session=True,
            )
        except OSError as error:
            return str(error)
        self._reaper.watch_store(self._process.pid)
        log.debug("the store's host is process %d", self._process.pid)
        assert self._process.stdout
        answer = await in_thread(self._process.stdout.readline)
        return answer.decode(errors="replace").strip() or "It ended without a message."
