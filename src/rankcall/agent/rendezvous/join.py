"""This node's part in the roll call: host it or dial it, and never wait in silence."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rankcall.agent.rendezvous import connect
from rankcall.agent.rendezvous.wait_notices import Reminders
from rankcall.collect.network import ports
from rankcall.coordinator.driver import Coordinator
from rankcall.diagnose import agent_faults
from rankcall.diagnose.rendezvous import roll_call, unreachable
from rankcall.model.finding import Finding, Refusal
from rankcall.model.plan import Plan
from rankcall.model.rendezvous import Dialled, NodeInfo
from rankcall.wire import handshake, sockets
from rankcall.wire.background import Tasks, first_of, settle
from rankcall.wire.events import Record, discard
from rankcall.wire.link import Link, WrongToken
from rankcall.wire.messages import Agreed, Ask, Beat, Hello, Leaving, Notice, Stop, Waiting, Welcome

if TYPE_CHECKING:
    import signal

    from rankcall.wire.token import Token

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
TICK = 0.25
SILENCE = 15.0
NOT_RESOLVED_YET = Dialled("unresolved", "nothing so far")
SLOWEST_DIAL = 1.0
FOREIGN_DIAL = 3.0  # Another program may log each connection that it cannot understand.


@dataclass(frozen=True)
class Membership:
    """A seat in an agreed job."""

    plan: Plan
    node: int
    key: str
    link: Link
    token: "Token | None"
    main_address: str  # As the ranks should dial it.


class Joiner:
    """On the main node it leaves `coordinator` and `listener` behind, which last until `close`."""

    def __init__(
        self, info: NodeInfo, token: "Token | None", note: Callable[[list[Finding]], None], record: Record = discard
    ) -> None:
        self._record = record
        self._info, self._shape, self._token, self._note = info, info.shape, token, note
        self.coordinator: Coordinator | None = None
        self.listener: socket.socket | None = None
        self._tasks = Tasks()
        self._reservations = contextlib.ExitStack()
        self._result: asyncio.Future[Membership | Finding] = asyncio.get_running_loop().create_future()
        self._own_address = False  # The main address is on one of this host's interfaces.
        self._leads_here = False  # The main address is known to lead to this agent.
        self._seen = NOT_RESOLVED_YET
        self._waiting: Waiting | None = None
        self._look_alike: NodeInfo | None = None
        self._look_alike_heard = 0.0

    async def join(self, timeout: float, interrupt: "asyncio.Future[signal.Signals]") -> Membership:
        """Raises a Refusal with the reason why there is no job."""
        began = time.monotonic()
        reminders = Reminders(began, timeout)
        seeking = self._tasks.start(self._find_main())
        try:
            while not self._result.done():
                await first_of(self._result, interrupt, *([] if seeking.done() else [seeking]), timeout=TICK)
                if seeking.done():
                    seeking.result()
                now = time.monotonic()
                if interrupt.done():
                    self._give_up(agent_faults.interrupted(self._info.host, interrupt.result().name))
                elif now - began > timeout and self._shape.nodes.value > 1:
                    self._give_up(unreachable.timed_out(self._reason(now), timeout))
                elif not self._result.done() and (notice := reminders.due(self._reason(now), now)):
                    if notice.is_warning_among(self._info.policy.stop_on - self._info.policy.ignore):
                        self._give_up(notice.escalated())
                    else:
                        self._note([notice])
        finally:
            await self._tasks.close()
        if isinstance(result := self._result.result(), Finding):
            raise Refusal(result)
        return result

    async def close(self) -> None:
        coordinator, self.coordinator = self.coordinator, None
        if coordinator:
            await coordinator.close()
        self._reservations.close()
        if self.listener:
            self.listener.close()
            self.listener = None

    def _give_up(self, cause: Finding) -> None:
        if self.coordinator and not self._result.done():
            self.coordinator.link.send(Leaving(cause))
        settle(self._result, cause)

    async def _find_main(self) -> None:
        """A main address that is on no interface may be a forwarded one: listen, dial it, and see who answers."""
        node_rank = self._shape.node_rank.value
        if node_rank == 0 or self._shape.nodes.value == 1:
            self._host(must=True)
        pause = 0.05
        while True:
            try:
                addresses = await connect.addresses_of(self._shape.main_address.value)
                if self._seen.result == "unresolved":
                    self._seen = Dialled("dropped")  # Until the first try says otherwise.
                if node_rank is None and not self.coordinator:
                    self._host(must=False)
                self._own_address = any(map(sockets.is_local, addresses))
                self._leads_here = bool(self.coordinator) and self._own_address
                if not self._leads_here and self._shape.nodes.value > 1:
                    await self._dial(addresses)
            except connect.NoAnswer as error:
                if error.seen != self._seen:
                    log.debug("dialling %s: %s", roll_call.meeting_point(self._shape), error.seen.result)
                self._seen = error.seen
            if self._shape.nodes.value == 1 and self.coordinator:
                return await self._follow(self.coordinator.link)
            if self._leads_here or self._result.done():
                return
            await asyncio.sleep(FOREIGN_DIAL if self._seen.result in ("foreign", "other-job") else pause)
            pause = min(SLOWEST_DIAL, pause * 1.3)

    def _host(self, must: bool) -> None:
        """Under c10d any node may try: of several on the main host, the one that gets the port is the main node."""
        port = self._shape.main_port.value
        try:
            if self._shape.spare_port:
                self._reservations.enter_context(sockets.reserve(port))
            self.listener = sockets.listen(port)
        except OSError as error:
            if self._shape.spare_port:
                self._reservations.close()
                self.listener = sockets.listen(0)
            elif must:
                holder = ports.holder(port) if error.errno == errno.EADDRINUSE else "Ports below 1024 need root."
                raise Refusal(
                    unreachable.port_in_use(self._info, os.strerror(error.errno or 0).lower(), holder)
                ) from None
            else:
                return
        log.debug("hosting the roll call on port %d", sockets.port_of(self.listener))
        self.coordinator = Coordinator(self._info, self.listener, self._token, record=self._record)
        if self._shape.nodes.value > 1:
            self._tasks.start(self._follow(self.coordinator.link))

    async def _dial(self, addresses: list[str]) -> None:
        asking = self._tasks.start(self._ask_side_port(addresses))
        try:
            link, answer = await connect.ask(addresses, self._shape.main_port.value, self._token, Hello(self._info))
        except WrongToken as error:
            raise Refusal(unreachable.wrong_token(self._info, str(error))) from None
        except handshake.WrongVersion as error:
            raise Refusal(unreachable.wrong_version(self._info, str(error))) from None
        if not isinstance(answer, Welcome):
            link.close()
            raise connect.NoAnswer(Dialled("other-job"))
        asking.cancel()
        self._look_alike = None
        if answer.nonce == self._info.nonce:
            self._leads_here = True
            link.close()
        else:
            await self.close()  # Another node is the main one.
            await self._follow(link)

    async def _ask_side_port(self, addresses: list[str]) -> None:
        if self._shape.node_rank.value == 0:
            return
        with contextlib.suppress(connect.NoAnswer, ConnectionError):
            link, answer = await connect.ask(addresses, sockets.SIDE_PORT, self._token, Ask(self._info))
            link.close()
            if isinstance(answer, Ask):
                self._look_alike, self._look_alike_heard = answer.info, time.monotonic()

    async def _follow(self, link: Link) -> None:
        """Follows the roll call until it ends or the link does."""
        with contextlib.suppress(ConnectionError, asyncio.TimeoutError):
            while not self._result.done():
                match message := await asyncio.wait_for(link.receive(), SILENCE if link.peer else None):
                    case Beat():
                        link.send(Beat())
                    case Waiting():
                        self._waiting = message
                    case Notice(findings):
                        self._note(list(findings))
                    case Stop(cause):
                        settle(self._result, cause)
                    case Agreed(plan, node, key):
                        log.debug("the plan is agreed: node %d of %d, %d ranks", node, len(plan.members), plan.world)
                        address = self._address_for_ranks(node)
                        return settle(self._result, Membership(plan, node, key, link, self._token, address))
        self._waiting, self._seen = None, Dialled("refused")
        if link.peer:
            link.close()

    def _address_for_ranks(self, node: int) -> str:
        """Some clouds do not forward a host's own packets to its public address."""
        if node != 0 or self._leads_here:
            return self._shape.main_address.value
        if self._shape.nodes.value == 1:
            self._note([unreachable.address_replaced(self._info)])
        return LOOPBACK

    def _reason(self, now: float) -> Finding:
        """Why this node is still waiting."""
        if self._look_alike:
            in_touch = now - self._look_alike_heard < roll_call.IN_TOUCH_FOR
            return roll_call.port_mismatch(self._look_alike, [self._info], in_touch)
        if self._waiting and (self._leads_here or self._waiting.found):
            return self._waiting.reason
        if self._shape.node_rank.value == 0:
            return unreachable.not_local(self._info, self._seen, ports.own_addresses())
        return unreachable.unreachable(self._info, self._seen, self._own_address)
