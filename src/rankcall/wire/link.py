"""Carries messages: over a socket as a four-byte length and MessagePack, or within one process as they are."""

import asyncio
import contextlib
import functools
from typing import Protocol

import msgspec

from rankcall.wire.messages import Message

LARGEST = 32 << 20
LARGEST_FIRST = 64 << 10  # Before the peer has said who it is.
LARGEST_BACKLOG = 64 << 20  # A peer that reads this far behind is dropped.


class WrongToken(ConnectionError):
    """The two ends do not share one RANKCALL_TOKEN."""


class Garbled(ConnectionError):
    """The peer sent something that is not a message."""


class Link(Protocol):
    peer: str

    def send(self, message: Message) -> None:
        """Never blocks, and never fails: a broken link shows in `receive`."""

    async def receive(self, largest: int = LARGEST) -> Message:
        """Raises ConnectionError once the link is closed."""

    def close(self) -> None: ...

    async def flush(self) -> None:
        """Closes the link once what was sent has left."""


def pack(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(4, "big") + body


def unpack(body: bytes) -> Message:
    try:
        return _decoder().decode(body)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Garbled(str(error)) from None


@functools.cache
def _decoder() -> "msgspec.msgpack.Decoder[Message]":
    return msgspec.msgpack.Decoder(Message)


class SocketLink:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str) -> None:
        self._reader, self._writer, self.peer = reader, writer, peer

    def send(self, message: Message) -> None:
        if self._writer.is_closing():
            return
        if self._writer.transport.get_write_buffer_size() > LARGEST_BACKLOG:
            self._writer.transport.abort()
        else:
            self._writer.write(pack(message))

    async def receive(self, largest: int = LARGEST) -> Message:
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "big")
            body = await self._reader.readexactly(size) if size <= largest else None
        except (EOFError, OSError) as error:
            raise ConnectionError("the connection was closed") from error
        if body is None:
            raise Garbled(f"a message of {size:,} bytes is above the limit of {largest:,}")
        return unpack(body)

    def close(self) -> None:
        self._writer.close()

    async def flush(self) -> None:
        self._writer.close()
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            await asyncio.wait_for(self._writer.wait_closed(), 1)


class LocalLink:
    """One end of a link between the main node's agent and the coordinator that it hosts."""

    peer = ""

    def __init__(self, inbox: "asyncio.Queue[Message | None]", outbox: "asyncio.Queue[Message | None]") -> None:
        self._inbox, self._outbox = inbox, outbox

    @classmethod
    def pair(cls) -> "tuple[LocalLink, LocalLink]":
        one: asyncio.Queue[Message | None] = asyncio.Queue()
        other: asyncio.Queue[Message | None] = asyncio.Queue()
        return cls(one, other), cls(other, one)

    def send(self, message: Message) -> None:
        self._outbox.put_nowait(message)

    async def receive(self, largest: int = LARGEST) -> Message:
        if (message := await self._inbox.get()) is None:
            raise ConnectionError("the link was closed")
        return message

    def close(self) -> None:
        self._inbox.put_nowait(None)
        self._outbox.put_nowait(None)

    async def flush(self) -> None:
        self.close()
