"""Run by the guardian of an agent that died: records that here, and tells the other nodes.

A closed control link alone proves nothing, so without this they could only wait for their ranks to notice.
"""

import asyncio
import contextlib
import hmac
import json
import os
import socket
import sys
from pathlib import Path

import msgspec

from rankcall.agent import dial
from rankcall.agent.guard import Will
from rankcall.agent.journal import Journal
from rankcall.model.finding import Refusal, Report
from rankcall.record.folder import RunFolder, load
from rankcall.wire import handshake, sockets
from rankcall.wire.background import Tasks
from rankcall.wire.link import LARGEST_FIRST
from rankcall.wire.messages import Leaving, Rejoin, Stop

PATIENCE = 1.2  # The other nodes redial at once, and nothing of ours may linger.


async def tell_main(will: Will) -> None:
    token = handshake.token_from(os.environ.get(handshake.TOKEN))
    link, _ = await dial.ask([will.main_address], will.control_port, token, Rejoin(will.node, will.key))
    link.send(Leaving(will.cause))
    while not isinstance(await link.receive(), Stop):  # Closing with unread data could discard ours.
        pass


async def tell_workers(will: Will, descriptor: int) -> None:
    token = handshake.token_from(os.environ.get(handshake.TOKEN))
    untold, all_told, tasks = set(range(1, will.nodes)), asyncio.Event(), Tasks()

    async def serve(sock: socket.socket, peer: str) -> None:
        with contextlib.suppress(ConnectionError):
            link = await handshake.answer(sock, peer, token)
            first = await link.receive(LARGEST_FIRST)
            if isinstance(first, Rejoin) and hmac.compare_digest(first.key.encode(), will.key.encode()):
                link.send(Stop(will.cause))
                untold.discard(first.node)
            await link.flush()
        if not untold:
            all_told.set()

    sockets.Acceptor(socket.socket(fileno=descriptor), lambda sock, peer: tasks.start(serve(sock, peer)))
    await all_told.wait()


async def spread(will: Will) -> None:
    telling = tell_workers(will, will.control_descriptor) if will.control_descriptor else tell_main(will)
    with contextlib.suppress(dial.NoAnswer, ConnectionError, asyncio.TimeoutError):
        await asyncio.wait_for(telling, PATIENCE)


def main() -> None:
    will = msgspec.convert(json.load(sys.stdin), Will)
    journal = Journal(RunFolder(Path(will.run_dir), will.node_name), os.environ, will.on_finding)
    with contextlib.suppress(Refusal):
        journal.adopt(load(journal.folder.own, "report.json", Report) or Report())
    journal.fail(will.cause)
    if will.nodes > 1:
        asyncio.run(spread(will))
    journal.close()
