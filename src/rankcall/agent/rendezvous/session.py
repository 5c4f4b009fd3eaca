"""An agent's conversation with the coordinator, from the agreed plan to the end. It is also preflight's Exchange."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

import msgspec

from rankcall.agent import idle_meter
from rankcall.agent.journal import Journal
from rankcall.agent.node_monitor import NodeMonitor
from rankcall.agent.rendezvous.join import Membership
from rankcall.agent.rendezvous.uplink import Uplink
from rankcall.agent.time_profile import TimeProfile
from rankcall.coordinator.actions import MAIN
from rankcall.coordinator.supervisor import Supervisor
from rankcall.diagnose import agent_faults
from rankcall.model.finding import Check, Finding
from rankcall.model.ranks import Progress, RankView
from rankcall.model.secrets import redact_all
from rankcall.model.status import JobStatus
from rankcall.model.training import Sample
from rankcall.preflight.exchange import Answer, Entry
from rankcall.wire import messages
from rankcall.wire.background import Tasks, Timer, first_of, in_thread, next_multiple, settle
from rankcall.wire.messages import Message, Parcel, Stop

log = logging.getLogger(__name__)

BEAT_EVERY = 0.25
SLOW_BEAT_EVERY = 1.0  # While there are no ranks, or all of them move.
ANSWER_TIMEOUT = 10.0  # Beyond a round's own timeout, for a main node that is behind or busy.
PROFILE_EVERY = 1.0
MEASURE_EVERY = 5.0
ECHO_TIMEOUT = 1.0


class Watched(Protocol):
    """The ranks of the current attempt."""

    profile: TimeProfile
    standstill: Timer

    def pids(self) -> Mapping[int, int]: ...

    def progress(self) -> Sequence[Progress]: ...

    def is_moving(self) -> bool: ...

    def samples(self) -> Sequence[Sample]: ...

    async def snapshot(self) -> Sequence[RankView]: ...


class Session:
    """`stopped` and `over` belong to the current attempt; `ended` holds a Stop that no attempt may follow."""

    def __init__(self, membership: Membership, journal: Journal) -> None:
        self.plan, self.node, self.main_address = membership.plan, membership.node, membership.main_address
        self.member = self.plan.members[self.node]
        self.journal = journal
        self.attempt = 0
        self.watched: Watched | None = None
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Stop] = self._loop.create_future()
        self.stopped: asyncio.Future[Stop] = self._loop.create_future()
        self.over: asyncio.Future[None] = self._loop.create_future()
        self._started: asyncio.Future[None] = self._loop.create_future()
        self._status: asyncio.Future[JobStatus] = self._loop.create_future()
        self._step = 0
        self._parcels: dict[int, dict[int, bytes]] = {}
        self._post = asyncio.Event()
        self._tasks = Tasks()
        self._hardware = NodeMonitor(self.plan, self.node, os.environ, self._tasks, self.publish)
        self._uplink = Uplink(membership, self._deliver, self._stand_in)
        self._meter = idle_meter.IdleMeter()
        journal.alerts.plan, journal.alerts.node = self.plan, self.node
        for work in (self._beat, self._time_idleness, self._send_profiles):
            self._tasks.start(work())
        if self.node == MAIN:
            self._tasks.start(self._measure())
        stop_on = self.plan.policy.stop_on - self.plan.policy.ignore
        if warning := next((notice for notice in journal.notices if notice.is_warning_among(stop_on)), None):
            self.leave(warning.escalated())  # It is from before the coordinator, such as one about the config.

    def send(self, message: Message) -> None:
        reports = isinstance(message, messages.Beat | messages.Finished)
        if reports and self.watched and (samples := self.watched.samples()):
            self._uplink.send(messages.Training(self.attempt, samples))
        _log("sending", message)
        self._uplink.send(message)

    async def close(self) -> None:
        await self._tasks.close()
        await self._uplink.close()

    def publish(self, *findings: Finding) -> None:
        if findings:
            self.journal.note(findings)
            self.send(redact_all(messages.Notice(findings), self.journal.secrets))

    def tabulate(self, *checks: Check) -> None:
        self.journal.tabulate(checks)

    def leave(self, cause: Finding, signal: str = "SIGTERM") -> None:
        """Ends the job on every node. Where several leave at once, the coordinator picks one cause for all."""
        self.send(redact_all(messages.Leaving(cause, signal), self.journal.secrets))
        self._loop.call_later(ECHO_TIMEOUT, self._deliver, Stop(cause, self.attempt, True, signal))

    async def finish(self, views: Sequence[RankView]) -> None:
        """Tells the coordinator that all of this node's ranks have ended."""
        self.send(messages.Finished(self.attempt, views, await self._hardware.view()))

    async def next_attempt(self) -> None:
        """Waits until every node is ready to start its ranks again, or until the job has ended."""
        self._started = self._loop.create_future()
        self.send(messages.Ready(self.attempt + 1))
        await first_of(self._started, self.ended)

    async def status(self) -> JobStatus:
        if self._status.done():
            self._status = self._loop.create_future()
        self.send(messages.Status())
        return await asyncio.shield(self._status)

    async def round(
        self,
        entry: Entry,
        settle: Callable[[Mapping[int, Entry]], Mapping[int, Answer]],
        answer: type[Answer],
        timeout: float,
    ) -> Answer | None:
        self._step += 1
        if self.node != MAIN:
            self.send(Parcel(MAIN, self._step, msgspec.msgpack.encode(entry)))
            return (await self._collect(1, answer, timeout + ANSWER_TIMEOUT)).get(MAIN)
        entries = await self._collect(len(self.plan.members) - 1, type(entry), timeout)
        answers: Mapping[int, Answer] = {}
        try:
            answers = settle(dict(sorted({MAIN: entry, **entries}.items())))
        finally:
            for node in range(1, len(self.plan.members)):
                self.send(Parcel(node, self._step, msgspec.msgpack.encode(answers.get(node))))
        return answers.get(MAIN)

    async def _collect(self, count: int, kind: type[Entry], timeout: float) -> dict[int, Entry]:
        parcels, deadline = self._parcels.setdefault(self._step, {}), time.monotonic() + timeout
        with contextlib.suppress(asyncio.TimeoutError):
            while len(parcels) < count:
                self._post.clear()
                await asyncio.wait_for(self._post.wait(), deadline - time.monotonic())
        self._parcels = {step: later for step, later in self._parcels.items() if step > self._step}
        decoded = {}
        for node, content in parcels.items():
            with contextlib.suppress(msgspec.DecodeError):  # No answer, or one from a release that differs.
                decoded[node] = msgspec.msgpack.decode(content, type=kind)
        return decoded

    def _deliver(self, message: Message) -> None:
        _log("received", message)
        match message:
            case messages.Notice(findings):
                self.journal.note(findings)
            case messages.Evidence(snapshot):
                self.journal.keep("scene.json", snapshot)
            case Parcel(node, step, content):
                self._parcels.setdefault(step, {})[node] = content
                self._post.set()
            case messages.TakeSnapshot(number):
                self._tasks.start(self._answer_snapshot(number))
            case messages.Status(JobStatus() as answer, look):
                if look:
                    settle(self._status, answer)
                else:
                    self.journal.measure(answer)
            case messages.Over(self.attempt):
                settle(self.over, None)
            case messages.Start(attempt) if attempt > self.attempt and not self.ended.done():
                self.attempt, self.stopped, self.over = attempt, self._loop.create_future(), self._loop.create_future()
                settle(self._started, None)
            case Stop(_, attempt, final) if final or attempt == self.attempt:
                if self.stopped.done():
                    self.journal.amend(message.cause)
                settle(self.stopped, message)
                if final:
                    settle(self.ended, message)

    async def _answer_snapshot(self, number: int) -> None:
        views: Sequence[RankView] = ()
        hardware = self._tasks.start(self._hardware.view())
        self._meter.disturb()
        try:
            views = await self.watched.snapshot() if self.watched else ()
        except Exception as error:
            self.journal.note([agent_faults.own_fault("looking at the ranks", error)])
        self._meter.disturb()
        self._hardware.hear(views)
        self.send(messages.Views(number, views, await hardware))

    async def _beat(self) -> None:
        while True:
            if self.watched:
                self._hardware.start()
            progress = self.watched.progress() if self.watched else ()
            self._meter.hear(progress)
            self.send(messages.Beat(self.attempt, progress, self._meter.idleness))
            if self.watched and self.watched.is_moving():
                await self.watched.standstill.sleep(SLOW_BEAT_EVERY)
            else:
                await next_multiple(BEAT_EVERY if self.watched else SLOW_BEAT_EVERY)

    async def _time_idleness(self) -> None:
        while True:
            await next_multiple(idle_meter.PERIOD)
            if self._meter.is_due() and self.watched:
                await in_thread(partial(self._meter.sample, self.watched.pids(), time.monotonic()))

    async def _send_profiles(self) -> None:
        while True:
            await next_multiple(PROFILE_EVERY)
            if self.watched and (profile := self.watched.profile):
                spent = await in_thread(profile.take) if profile.has_new_lines() else profile.take()
                self.send(messages.Profile(self.attempt, spent))

    async def _measure(self) -> None:
        while True:
            self.send(messages.Status(look=False))
            await next_multiple(MEASURE_EVERY)

    def _stand_in(self) -> Supervisor:
        return Supervisor(
            self.plan,
            self.node,
            [self.node],
            time.monotonic(),
            linger=0,
            record=self.journal.events.recorder(),
            attempt=self.attempt,
            warnings=self.journal.notices,
        )


def _log(verb: str, message: Message) -> None:
    if not isinstance(message, messages.Beat | messages.Profile | messages.Status):
        log.debug("%s %s", verb, type(message).__name__)
