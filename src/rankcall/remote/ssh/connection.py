"""One host's ssh process, and its output."""

import asyncio
import contextlib
import re
import secrets
from collections import deque
from collections.abc import Callable

from rankcall.model.request import OverSsh
from rankcall.remote.ssh import protocol
from rankcall.remote.ssh.protocol import Ended, Orders, Ready
from rankcall.wire.background import first_of

# No question may be asked of a terminal that many connections share, and no setting may turn ours into a login.
OPTIONS = ("BatchMode=yes", "ConnectTimeout=8", "RequestTTY=no", "RemoteCommand=none")
REST_OF_LINE = 0.1  # How long a line without its end is held back, so that hosts do not cut into each other's.
LONGEST_HELD = 1 << 16
LONGEST_MESSAGE = 1 << 24
LEFTOVERS = 2.0  # A daemon that a login script started may hold the connection open for ever.

Show = Callable[[int, bytes], "asyncio.Future[None]"]


class Connection:
    """`show(descriptor, data)` gets the job's output. What comes before the relay's first word is only remembered."""

    def __init__(self, host: str, show: Show) -> None:
        self.host, self._show = host, show
        self._mark = secrets.token_hex(16).encode()
        self._process: asyncio.subprocess.Process | None = None
        self._begun: set[int] = set()
        self.printed: deque[str] = deque(maxlen=30)
        self.lacking = ""
        self.ready: asyncio.Future[Ready] = asyncio.get_running_loop().create_future()
        self.ended: asyncio.Future[Ended] = asyncio.get_running_loop().create_future()

    async def run(self, start: OverSsh) -> int:
        """Returns ssh's exit status, or raises OSError if there is no ssh. Cancelling it closes the connection."""
        port = ["-p", str(start.ssh_port)] if start.ssh_port else []
        command = protocol.remote_command(self._mark.decode(), start.setup_script)
        pipe = asyncio.subprocess.PIPE
        # In a session of its own, so that Ctrl-C reaches the agents through us and does not just cut the line.
        self._process = process = await asyncio.create_subprocess_exec(
            *("ssh", *(f"-o{option}" for option in OPTIONS), *port, "--", self.host, command),
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        )
        assert process.stdout and process.stderr
        reading = asyncio.gather(self._read(process.stdout, 1), self._read(process.stderr, 2))
        try:
            await first_of(reading, self.ended)
            await asyncio.wait([reading], timeout=LEFTOVERS)
            return await process.wait() if reading.done() else 0
        finally:
            self.hang_up()
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    process.terminate()
            await asyncio.wait([asyncio.gather(reading, process.wait())], timeout=LEFTOVERS)

    def order(self, orders: Orders) -> None:
        self._send(protocol.encode(orders))

    def signal(self, name: str) -> None:
        self._send(f"{name}\n".encode())

    def hang_up(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.close()

    def _send(self, line: bytes) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(line)

    async def _read(self, stream: asyncio.StreamReader, descriptor: int) -> None:
        held, at_line_start = b"", True
        while True:
            may_wait = not held or self._may_be_ours(held)
            try:
                chunk = await asyncio.wait_for(stream.read(LONGEST_HELD), None if may_wait else REST_OF_LINE)
            except asyncio.TimeoutError:
                chunk = None
            # A progress bar ends its lines with a bare carriage return.
            *lines, held = re.split(rb"(?<=\n)|(?<=\r)(?=[^\n])", held + (chunk or b""))
            if not chunk or (len(held) > LONGEST_HELD and not self._may_be_ours(held)):
                lines, held = [*lines, held], b""
            shown = []
            for text in filter(None, (self._job_output(line, descriptor) for line in lines)):
                if at_line_start:
                    shown.append(f"[{self.host}] ".encode())
                shown.append(text)
                at_line_start = text.endswith((b"\n", b"\r"))
            if chunk == b"" and not at_line_start:
                shown.append(b"\n")
            if shown:
                await self._show(descriptor, b"".join(shown))
            if chunk == b"":
                return

    def _may_be_ours(self, held: bytes) -> bool:
        cut_short = any(held.endswith(self._mark[:length]) for length in range(4, len(self._mark)))
        return len(held) < LONGEST_MESSAGE and (cut_short or self._mark in held)

    def _job_output(self, line: bytes, descriptor: int) -> bytes:
        """The part of a line that is the job's output."""
        text, ours, message = line.partition(self._mark)
        begun = descriptor in self._begun
        if text.strip() and (descriptor == 2 or not begun):
            self.printed.append(text[:300].decode(errors="replace").strip())
        if ours:
            kind, _, content = message.strip().partition(b" ")
            self._take(descriptor, kind, content)
        return text if begun else b""

    def _take(self, descriptor: int, kind: bytes, content: bytes) -> None:
        with contextlib.suppress(ValueError, asyncio.InvalidStateError):
            if kind == b"lacks":
                self.lacking = content.decode()
            elif kind == b"ready":
                self._begun.add(descriptor)
                self.ready.set_result(protocol.decode(content, Ready))
            elif kind == b"ended":
                self.ended.set_result(protocol.decode(content, Ended))
