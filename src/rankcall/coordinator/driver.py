"""Connects the roll call and the supervisor to sockets and a clock."""

import asyncio
import contextlib
import gc
import hmac
import itertools
import logging
import os
import socket
import time
from collections.abc import Coroutine, Iterable
from typing import TYPE_CHECKING, Any

from rankcall.coordinator.actions import EVERYONE, MAIN, Send
from rankcall.coordinator.roll_call import RollCallState
from rankcall.coordinator.supervisor import CALM_TICK, TICK, Supervisor
from rankcall.model.rendezvous import NodeInfo
from rankcall.wire import handshake, sockets
from rankcall.wire.background import Tasks, Timer
from rankcall.wire.events import Record, discard
from rankcall.wire.link import LARGEST_FIRST, Link, LocalLink
from rankcall.wire.messages import Ask, Beat, Hello, Message, Rejoin
from rankcall.wire.outsiders import for_outsider

if TYPE_CHECKING:
    from rankcall.wire.token import Token

log = logging.getLogger(__name__)

BEAT_EVERY = 1.0
LATECOMERS = 3.0  # How long a failed roll call stays open, to tell nodes that were about to join.
STORE_LINGER = 300.0  # As torchrun's exit barrier.
MAX_PER_SECOND = 200  # Messages from one node. Beyond this it waits, and the others do not.
MAX_UNIDENTIFIED = 1024


def raise_gc_threshold(world: int) -> None:
    """A snapshot makes some fifty objects for each rank, none in a cycle. Searching them takes most of the time."""
    gc.set_threshold(max(gc.get_threshold()[0], 50 * world))


class Coordinator:
    """Hosted by the main node's agent, which talks to it through `link`. The listener stays the agent's."""

    def __init__(
        self,
        info: NodeInfo,
        listener: socket.socket,
        token: "Token | None",
        record: Record = discard,
    ) -> None:
        self._info, self._token, self._record = info, token, record
        self._key = os.urandom(16).hex()
        several = info.shape.nodes.value > 1
        self.control = sockets.listen(0) if several else None
        self._roll = RollCallState(
            info,
            run_id=os.urandom(8).hex(),
            key=self._key,
            main_port=sockets.port_of(listener),
            control_port=sockets.port_of(self.control) if self.control else 0,
        )
        self._supervisor: Supervisor | None = None
        self._outsiders: set[int] = set()  # By node rank, once the plan is agreed.
        self._tasks, self._calm = Tasks(), Timer()
        self._unidentified: dict[asyncio.Task[None], None] = {}
        self._numbers = itertools.count(MAIN + 1)
        self.link, own_end = LocalLink.pair()
        self._links: dict[int, Link] = {MAIN: own_end}  # By link number in the roll call, by node rank after.
        self._places: dict[Link, int] = {own_end: MAIN}
        self._roll_doors = contextlib.ExitStack()
        self._doors = contextlib.ExitStack()
        if self.control:
            self._doors.enter_context(self.control)
            self._doors.callback(self._open(self.control).stop)
            self._roll_doors.callback(self._open(listener).stop)
            self._open_side_port()
        self._tasks.start(self._listen(own_end))
        self._tasks.start(self._keep_time())

    async def close(self) -> None:
        await asyncio.sleep(0)  # The agent's last message may still be on its way.
        deadline = time.monotonic() + LATECOMERS
        while self._roll.expects_latecomers and time.monotonic() < deadline:
            await asyncio.sleep(TICK)
        self._roll_doors.close()
        self._doors.close()
        await asyncio.gather(*(link.flush() for link in self._links.values()))
        await self._tasks.close()

    def _open_side_port(self) -> None:
        with contextlib.suppress(OSError):  # Another job's roll call has it.
            side = self._roll_doors.enter_context(sockets.listen(sockets.SIDE_PORT))
            self._roll_doors.callback(self._open(side).stop)

    def _open(self, listener: socket.socket) -> sockets.Acceptor:
        return sockets.Acceptor(listener, lambda sock, peer: self._receive(self._identify(sock, peer)))

    def _receive(self, work: Coroutine[Any, Any, None]) -> None:
        """Strangers cannot use up our sockets: the oldest that has not said who it is makes room."""
        if len(self._unidentified) >= MAX_UNIDENTIFIED + self._info.shape.nodes.value:
            next(iter(self._unidentified)).cancel()
        task = self._tasks.start(work)
        self._unidentified[task] = None
        task.add_done_callback(self._unidentified.pop)

    async def _identify(self, sock: socket.socket, peer: str) -> None:
        port, link = sockets.port_of(sock), None
        try:
            link = await handshake.answer(sock, peer, self._token)
            self._admit(link, await asyncio.wait_for(link.receive(LARGEST_FIRST), handshake.TIMEOUT), port)
        except (ConnectionError, asyncio.TimeoutError) as error:
            if port == self._info.shape.main_port.value:
                self._roll.sighted(f"Something at {peer} connected, but {str(error) or 'said nothing'}.")
        finally:
            if link and link not in self._places:
                link.close()

    def _admit(self, link: Link, first: Message, port: int) -> None:
        log.debug("%s sent %s to port %d", link.peer, type(first).__name__, port)
        match first:
            case Ask(info) if not self._supervisor and self._roll.asked(info, time.monotonic()):
                link.send(Ask(self._info))
            case Hello(info) if not self._supervisor and port == self._info.shape.main_port.value:
                number = next(self._numbers)
                self._seat(number, link)
                sends = self._roll.joined(number, info, link.peer, time.monotonic())
                seated = self._roll.seats(number)
                self._carry_out(sends)
                if seated:
                    self._tasks.start(self._listen(link))
                else:
                    self._unseat(link)
            case Rejoin(node, key) if self._supervisor and self._is_member(node, key):
                if old := self._links.get(node):
                    self._unseat(old)
                self._seat(node, link)
                self._carry_out(self._supervisor.rejoined(node, time.monotonic()))
                self._tasks.start(self._listen(link))

    def _is_member(self, node: int, key: str) -> bool:
        return MAIN < node < len(self._roll.order) and hmac.compare_digest(key.encode(), self._key.encode())

    async def _listen(self, link: Link) -> None:
        second, count = time.monotonic(), 0
        with contextlib.suppress(ConnectionError):
            while link in self._places:
                message = await link.receive()
                now, place = time.monotonic(), self._places.get(link)
                if place is not None and self._supervisor:
                    self._carry_out(self._supervisor.heard(place, message, now))
                    if not self._supervisor.is_calm:
                        self._calm.ring()
                elif place is not None:
                    self._carry_out(self._roll.heard(place, message, now))
                second, count = (now, 1) if now - second > 1 else (second, count + 1)
                await asyncio.sleep(second + 1 - now if count >= MAX_PER_SECOND and place != MAIN else 0)
        if (place := self._places.get(link)) is not None:
            log.debug("the link to node %d has closed", place)
            self._unseat(link)
            (self._supervisor.lost if self._supervisor else self._roll.left)(place)

    async def _keep_time(self) -> None:
        beat_at = 0.0
        while True:
            now = time.monotonic()
            self._carry_out(self._supervisor.tick(now) if self._supervisor else self._roll.tick(now))
            if now >= beat_at:
                beat_at = now - now % BEAT_EVERY + BEAT_EVERY
                self._carry_out([Send(EVERYONE, Beat())])
            if self._supervisor and self._supervisor.is_calm:
                await self._calm.sleep(CALM_TICK)
            else:
                await asyncio.sleep(TICK)

    def _carry_out(self, sends: Iterable[Send]) -> None:
        for to, message in sends:
            for link in self._links.values() if to is None else filter(None, [self._links.get(to)]):
                if not message:
                    link.close()
                elif allowed := for_outsider(message) if self._places.get(link) in self._outsiders else message:
                    link.send(allowed)
        if self._roll.plan and not self._supervisor:
            self._begin()

    def _begin(self) -> None:
        """The plan is agreed: the main port is the store's from now on."""
        assert self._roll.plan
        log.debug("the roll call is over: %s", self._roll.plan)
        raise_gc_threshold(self._roll.plan.world)
        self._roll_doors.close()
        for task in self._unidentified.keys() - {asyncio.current_task()}:
            task.cancel()
        links = [self._links.pop(number) for number in self._roll.order]
        for link in self._links.values():
            link.close()
        self._links, self._places = dict(enumerate(links)), {link: node for node, link in enumerate(links)}
        self._outsiders = set() if self._token else self._roll.with_another_script()
        self._supervisor = Supervisor(self._roll.plan, MAIN, self._links, time.monotonic(), STORE_LINGER, self._record)

    def _seat(self, place: int, link: Link) -> None:
        self._links[place], self._places[link] = link, place

    def _unseat(self, link: Link) -> None:
        del self._links[self._places.pop(link)]
        link.close()
