"""Dialling the main node, and saying in one word what came of it."""

import asyncio
import socket
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rankcall.model.rendezvous import Dialled
from rankcall.wire import handshake, sockets
from rankcall.wire.link import Link, WrongToken
from rankcall.wire.messages import Message

if TYPE_CHECKING:
    from rankcall.wire.token import Token


class NoAnswer(Exception):
    def __init__(self, seen: Dialled) -> None:
        self.seen = seen


async def addresses_of(name: str) -> list[str]:
    try:
        return await sockets.resolve(name)
    except socket.gaierror as error:
        raise NoAnswer(Dialled("unresolved", error.strerror or "")) from None


async def ask(addresses: Sequence[str], port: int, token: "Token | None", question: Message) -> tuple[Link, Message]:
    """Opens a link with `question` and returns it with the first answer.

    Raises NoAnswer, or the handshake's WrongToken and WrongVersion.
    """
    try:
        sock, peer = await sockets.connect(addresses, port)
    except ConnectionRefusedError:
        raise NoAnswer(Dialled("refused")) from None
    except TimeoutError:
        raise NoAnswer(Dialled("dropped")) from None
    except OSError as error:
        raise NoAnswer(Dialled("unroutable", error.strerror or "")) from None
    link = None
    try:
        link = await handshake.call(sock, peer, token)
        link.send(question)
        answered, link = (link, await asyncio.wait_for(link.receive(), handshake.TIMEOUT)), None
        return answered
    except (WrongToken, handshake.WrongVersion):
        raise
    except (ConnectionError, asyncio.TimeoutError):
        raise NoAnswer(Dialled("foreign")) from None
    finally:
        if link:
            link.close()
