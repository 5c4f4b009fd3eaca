"""One attempt of another launcher's ranks, as `rankcall watch` follows it.

That launcher's rendezvous is not ours to read, so the job's shape comes from the first rank's environment. This node
judges its own ranks at once, and the whole job as soon as the nodes have met on the side port.
"""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Iterable, Mapping

import psutil
from msgspec import structs

from rankcall.agent.journal import Journal
from rankcall.agent.monitor.hub import ProbeHub
from rankcall.agent.rendezvous.join import Joiner
from rankcall.agent.rendezvous.node_info import digest, new_node_info
from rankcall.agent.rendezvous.session import Session
from rankcall.agent.watch.output import OutputMark
from rankcall.collect.process.processes import usage
from rankcall.diagnose import agent_faults
from rankcall.diagnose.crash import host_causes
from rankcall.diagnose.secondary_failures import has_failed
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal
from rankcall.model.request import USUAL_SHUTDOWN_TIMEOUT, Options, Shape
from rankcall.model.setting import Setting
from rankcall.wire import handshake
from rankcall.wire.background import Tasks, first_of, in_thread
from rankcall.wire.messages import Failing, Stop
from rankcall.wire.sockets import SIDE_PORT

UNMET_AFTER = 10.0
VERDICT_TIMEOUT = 5.0
# The other launcher sees these for itself, and ends or restarts the ranks in its own way.
ITS_OWN_BUSINESS = {Code.RANK_CRASHED, Code.RANK_KILLED, Code.INTERRUPTED, Code.CAUSE_UNKNOWN, *host_causes.CODES}


def shape_of(environ: Mapping[str, str]) -> Shape | None:
    """The job as torchrun's or DeepSpeed's variables give it; None if they do not, or if it has one node."""
    for nodes, node_rank, ranks in (
        ("GROUP_WORLD_SIZE", "GROUP_RANK", "LOCAL_WORLD_SIZE"),
        ("CROSS_SIZE", "CROSS_RANK", "LOCAL_SIZE"),
    ):
        with contextlib.suppress(KeyError, ValueError):
            shape = Shape(
                nodes=Setting(int(environ[nodes])),
                node_rank=Setting(int(environ[node_rank])),
                ranks=Setting(int(environ[ranks])),
                main_address=Setting(environ["MASTER_ADDR"]),
                main_port=Setting(SIDE_PORT),
            )
            return shape if shape.nodes.value > 1 else None
    return None


class WatchedAttempt:
    def __init__(self, hub: ProbeHub, journal: Journal, options: Options, world: int, pid: int) -> None:
        self._hub, self._journal, self._options = hub, journal, options
        self.session: Session | None = None
        self.ended_pids: set[int] = set()  # Of the ranks that we have ended.
        self.shown_at: OutputMark | None = None  # When the cause was printed.
        self._obeying: asyncio.Task[None]  # Set together with `session`.
        self._failed: dict[int, None] = {}
        self._tasks = Tasks()
        self._exits = contextlib.AsyncExitStack()
        self._never: asyncio.Future[signal.Signals] = asyncio.get_running_loop().create_future()
        self._tasks.start(self._follow(world, _environment(pid)))

    def rank_ended(self) -> None:
        self._tasks.start(self._report_failures())

    def publish(self, finding: Finding) -> None:
        if self.session:
            self.session.publish(finding)
        else:
            self._journal.note([finding])

    async def conclude(self) -> None:
        """The ranks are gone: waits briefly for the verdict that is still due."""
        await self._report_failures()
        if session := self.session:
            await session.finish(await self._hub.snapshot())
            await first_of(session.stopped, session.over, timeout=VERDICT_TIMEOUT)
            if session.stopped.done():
                await self._obeying  # The command may have died before ranks that it started.

    async def close(self) -> None:
        await self._tasks.close()
        if self.session:
            await self.session.close()
        await self._exits.aclose()

    async def _follow(self, world: int, environ: Mapping[str, str]) -> None:
        await self._join(Shape(ranks=Setting(world)), "")
        if shape := shape_of(environ):
            self._journal.alerts.node = shape.node_rank.value
            alone = asyncio.get_running_loop().call_later(
                UNMET_AFTER, self._journal.note, [agent_faults.watching_alone(self._hub.host, SIDE_PORT)]
            )
            self._exits.callback(alone.cancel)
            job = digest(world, environ.get("MASTER_PORT"), environ.get("TORCHELASTIC_RUN_ID"), self._options.job_id)
            with contextlib.suppress(Refusal):
                await self._join(shape, job)
                alone.cancel()

    async def _join(self, shape: Shape, job: str) -> None:
        info = new_node_info(shape, structs.replace(self._options.policy, max_restarts=0), job)
        token = handshake.token_from(os.environ.get(handshake.TOKEN))
        joiner = Joiner(info, token, lambda notices: None, self._journal.events.recorder())
        self._exits.push_async_callback(joiner.close)
        try:
            membership = await joiner.join(self._options.join_timeout, self._never)
        except Refusal:
            await joiner.close()
            raise
        if joiner.listener:
            joiner.listener.close()
        earlier, self.session = self.session, Session(membership, self._journal)
        self.session.watched = self._hub
        self._obeying = self._tasks.start(self._obey(self.session))
        for rank in self._failed:
            self.session.send(Failing(0, rank))
        if earlier:
            await earlier.close()

    async def _report_failures(self) -> None:
        for view in filter(has_failed, await self._hub.snapshot()):
            if view.rank not in self._failed:
                self._failed[view.rank] = None
                if self.session:
                    self.session.send(Failing(0, view.rank))

    async def _obey(self, session: Session) -> None:
        """Ends the ranks of a hung job, and never their launcher."""
        stop: Stop = await asyncio.shield(session.stopped)
        self._journal.fail(stop.cause)
        is_ours = stop.cause.code not in ITS_OWN_BUSINESS or stop.cause.code in self._options.policy.stop_on
        if pids := self._hub.pids() if is_ours and stop.signal else {}:
            self._journal.tell(f"ending {words.ranks(pids)}")
        if stop.cause.code is not Code.INTERRUPTED:  # The command's own shutdown comes first.
            self.shown_at = await in_thread(lambda: OutputMark(pids.values()))
            await in_thread(self._journal.show_cause)
        self.ended_pids = set(pids.values())
        await _end(self.ended_pids)


async def _end(pids: Iterable[int]) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):  # psutil checks that a process id has not been given to another.
            processes.append(process := psutil.Process(pid))
            process.terminate()
            process.resume()
    deadline = time.monotonic() + USUAL_SHUTDOWN_TIMEOUT
    while any(usage(process.pid, 0) for process in processes) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _environment(pid: int) -> Mapping[str, str]:
    try:
        return psutil.Process(pid).environ()
    except psutil.Error:
        return {}
