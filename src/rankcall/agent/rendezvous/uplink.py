"""An agent's line to the coordinator. While that is down, a supervisor on this node stands in and the agent redials."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable

from rankcall.agent.rendezvous import connect
from rankcall.agent.rendezvous.join import Membership
from rankcall.coordinator.actions import EVERYONE, MAIN, Send
from rankcall.coordinator.liveness import OWN_PAUSE, SILENT_AFTER
from rankcall.coordinator.supervisor import CALM_TICK, TICK, Supervisor
from rankcall.wire.background import Tasks, Timer
from rankcall.wire.link import Link
from rankcall.wire.messages import Failing, Finished, Leaving, Message, Ready, Rejoin

log = logging.getLogger(__name__)

QUICKEST_REDIAL, SLOWEST_REDIAL = 0.2, 5.0


class Uplink:
    def __init__(
        self, membership: Membership, deliver: Callable[[Message], None], stand_in: Callable[[], Supervisor]
    ) -> None:
        self._membership, self._deliver, self._make_stand_in = membership, deliver, stand_in
        self._link: Link | None = membership.link
        self._heard = time.monotonic()
        self._stand_in: Supervisor | None = None
        self._standing: dict[type, Message] = {}  # What any supervisor that takes over must be told.
        self._tasks, self._timer = Tasks(), Timer()
        self._tasks.start(self._listen(membership.link))
        if membership.node != MAIN:
            self._tasks.start(self._keep_watch())

    def send(self, message: Message) -> None:
        if isinstance(message, Failing | Finished | Ready | Leaving):
            self._standing[type(message)] = message
        if self._link:
            self._link.send(message)
        if self._stand_in:
            self._carry_out(self._stand_in.heard(self._membership.node, message, time.monotonic()))

    async def close(self) -> None:
        await self._tasks.close()
        if self._link:
            await self._link.flush()

    async def _listen(self, link: Link) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                message = await link.receive()
                self._heard, self._stand_in = time.monotonic(), None
                self._deliver(message)
        link.close()
        if self._link is link:
            self._link = None
            self._timer.ring()

    async def _keep_watch(self) -> None:
        redialling: asyncio.Task[None] | None = None
        while True:
            before = time.monotonic()
            await self._timer.sleep(TICK if self._stand_in or not self._link else CALM_TICK)
            now = time.monotonic()
            if now - before > OWN_PAUSE:
                self._heard = now
            if self._link and now - self._heard < SILENT_AFTER and not self._stand_in:
                continue
            if not redialling or redialling.done():
                redialling = self._tasks.start(self._redial())
            if not self._stand_in:
                log.debug("the coordinator cannot be heard; this node judges its own ranks and dials again")
                self._stand_in = self._make_stand_in()
                for message in list(self._standing.values()):
                    self._carry_out(self._stand_in.heard(self._membership.node, message, now))
            if not self._link:
                self._stand_in.lost(MAIN)
            self._carry_out(self._stand_in.tick(now))

    async def _redial(self) -> None:
        """The old link stays open meanwhile: a firewall may hide the second port, and the old link may recover."""
        member, pause = self._membership, QUICKEST_REDIAL
        while self._stand_in:
            with contextlib.suppress(connect.NoAnswer, ConnectionError):
                rejoin = Rejoin(member.node, member.key)
                link, first = await connect.ask([member.link.peer], member.plan.control_port, member.token, rejoin)
                if self._link:
                    self._link.close()
                self._link, self._heard, self._stand_in = link, time.monotonic(), None
                self._tasks.start(self._listen(link))
                for message in self._standing.values():
                    link.send(message)
                return self._deliver(first)
            await asyncio.sleep(pause)
            pause = min(SLOWEST_REDIAL, pause * 2)

    def _carry_out(self, sends: Iterable[Send]) -> None:
        for to, message in sends:
            if message and to in (EVERYONE, self._membership.node):
                asyncio.get_running_loop().call_soon(self._deliver, message)
