"""Turns a fresh connection into a Link: the same protocol on both ends and, with a token, TLS and proof of it."""

import asyncio
import socket
from collections.abc import Awaitable
from typing import TYPE_CHECKING

from rankcall.wire.link import Garbled, SocketLink, WrongToken
from rankcall.wire.messages import VERSION

if TYPE_CHECKING:
    from rankcall.wire.token import Token

TOKEN = "RANKCALL_TOKEN"
TIMEOUT = 10.0

# The two differ so that an echo is not taken for an answer. The blank line makes a web server reply and hang up.
_CALL, _ANSWER, _END = b"RANKCALL?", b"RANKCALL!", b"\r\n\r\n"


class WrongVersion(ConnectionError):
    pass


def token_from(secret: str | None) -> "Token | None":
    if not secret:
        return None
    from rankcall.wire.token import Token  # cryptography is slow to import.

    return Token(secret)


async def call(sock: socket.socket, peer: str, token: "Token | None") -> SocketLink:
    """The dialling side. It takes over the socket, and raises ConnectionError."""

    async def steps() -> SocketLink:
        await asyncio.get_running_loop().sock_sendall(sock, _greeting(_CALL, token))
        _compare(await _read_greeting(sock, _ANSWER), token)
        reader, writer = await (token.call(sock.dup()) if token else asyncio.open_connection(sock=sock.dup()))
        return SocketLink(reader, writer, peer)

    return await _bounded(steps(), sock)


async def answer(sock: socket.socket, peer: str, token: "Token | None") -> SocketLink:
    """The listening side. It takes over the socket, and raises ConnectionError."""

    async def steps() -> SocketLink:
        theirs = await _read_greeting(sock, _CALL)
        await asyncio.get_running_loop().sock_sendall(sock, _greeting(_ANSWER, token))
        _compare(theirs, token)
        reader, writer = await (token.answer(sock.dup()) if token else asyncio.open_connection(sock=sock.dup()))
        return SocketLink(reader, writer, peer)

    return await _bounded(steps(), sock)


def _greeting(word: bytes, token: "Token | None") -> bytes:
    return word + bytes([VERSION, token is not None]) + _END


async def _read_greeting(sock: socket.socket, word: bytes) -> bytes:
    """The peer's version and whether it has a token. Reads no further, since TLS may follow."""
    heard, size = b"", len(word) + 2 + len(_END)
    while len(heard) < size:
        part = await asyncio.get_running_loop().sock_recv(sock, size - len(heard))
        heard += part
        if not part or not word.startswith(heard[: len(word)]):
            raise Garbled("it does not speak rankcall's protocol")
    return heard[len(word) : len(word) + 2]


def _compare(theirs: bytes, token: "Token | None") -> None:
    version, has_token = theirs
    if version != VERSION:
        raise WrongVersion(f"its protocol is version {version}, and ours is {VERSION}")
    if bool(has_token) != (token is not None):
        raise WrongToken("only one of the two has RANKCALL_TOKEN set")


async def _bounded(steps: Awaitable[SocketLink], sock: socket.socket) -> SocketLink:
    """The stream gets a copy of the socket: closing its own behind its back would confuse the event loop."""
    with sock:
        try:
            return await asyncio.wait_for(steps, TIMEOUT)
        except ConnectionError:
            raise
        except (OSError, EOFError, asyncio.TimeoutError) as error:
            raise Garbled("it did not finish the handshake") from error
