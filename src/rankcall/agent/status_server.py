"""Where `rankcall status` asks a running agent: a Unix socket in a private folder, which answers with a JobStatus."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import msgspec

from rankcall.agent.journal import Journal
from rankcall.model.status import JobStatus
from rankcall.record.folder import Presence

TIMEOUT = 10.0


@contextlib.asynccontextmanager
async def serve_status(
    folder: Path, host: str, journal: Journal, status: Callable[[], Awaitable[JobStatus]]
) -> AsyncIterator[None]:
    async def serve(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.TimeoutError), contextlib.closing(writer):
            writer.write(msgspec.json.encode(await asyncio.wait_for(status(), TIMEOUT)))

    path = os.fspath(folder / "status")
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):  # The job does not need it.
            undo.callback((await asyncio.start_unix_server(serve, path)).close)
            journal.announce(Presence(host, os.getpid(), path))
        yield
