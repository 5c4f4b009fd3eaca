"""Run by the reaper of an agent that died: records that here, and tells the other nodes.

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

from rankcall.agent import event_log
from rankcall.agent.journal import Journal
from rankcall.agent.reaper.client import DeathReport
from rankcall.agent.rendezvous import connect
from rankcall.model.finding import Refusal, Report
from rankcall.record.folder import RunFolder, load
from rankcall.wire import handshake, sockets
from rankcall.wire.background import Tasks
from rankcall.wire.link import LARGEST_FIRST
from rankcall.wire.messages import Leaving, Rejoin, Stop

TIMEOUT = 1.2  # The other nodes redial at once, and nothing of ours may linger.


async def tell_main(death_report: DeathReport) -> None:
    token = handshake.token_from(os.environ.get(handshake.TOKEN))
    link, _ = await connect.ask(
        [death_report.main_address], death_report.control_port, token, Rejoin(death_report.node, death_report.key)
    )
    link.send(Leaving(death_report.cause))
    while not isinstance(await link.receive(), Stop):  # Closing with unread data could discard ours.
        pass


async def tell_workers(death_report: DeathReport, descriptor: int) -> None:
    token = handshake.token_from(os.environ.get(handshake.TOKEN))
    untold, all_told, tasks = set(range(1, death_report.nodes)), asyncio.Event(), Tasks()

    async def serve(sock: socket.socket, peer: str) -> None:
        with contextlib.suppress(ConnectionError):
            link = await handshake.answer(sock, peer, token)
            first = await link.receive(LARGEST_FIRST)
            if isinstance(first, Rejoin) and hmac.compare_digest(first.key.encode(), death_report.key.encode()):
                link.send(Stop(death_report.cause))
                untold.discard(first.node)
            await link.flush()
        if not untold:
            all_told.set()

    sockets.Acceptor(socket.socket(fileno=descriptor), lambda sock, peer: tasks.start(serve(sock, peer)))
    await all_told.wait()


async def spread(death_report: DeathReport) -> None:
    telling = (
        tell_workers(death_report, death_report.control_descriptor)
        if death_report.control_descriptor
        else tell_main(death_report)
    )
    with contextlib.suppress(connect.NoAnswer, ConnectionError, asyncio.TimeoutError):
        await asyncio.wait_for(telling, TIMEOUT)


def main() -> None:
    death_report = msgspec.convert(json.load(sys.stdin), DeathReport)
    journal = Journal(RunFolder(Path(death_report.run_dir), death_report.node_name), os.environ, death_report.options)
    journal.alerts.node, journal.alerts.muted = death_report.node, death_report.nodes > 1  # Another node then tells.
    with contextlib.suppress(Refusal):
        journal.adopt(load(journal.folder.own, "report.json", Report) or Report())
    journal.fail(death_report.cause)
    if death_report.nodes > 1:
        asyncio.run(spread(death_report))
    event_log.add_death(journal.folder.own, death_report.node, death_report.cause)
    journal.close()
