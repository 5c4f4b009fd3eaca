"""Watches a node's GPUs and RDMA ports while the job runs, and asks NCCL's RAS service during a stall."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec import structs

from rankcall.collect.gpu.kernel_log import KernelLog
from rankcall.collect.gpu.query import query_gpus
from rankcall.collect.gpu.status import GpuReader
from rankcall.collect.network import rdma
from rankcall.collect.node_history import NodeHistory
from rankcall.collect.process import nccl_ras
from rankcall.diagnose import agent_faults
from rankcall.diagnose.host import hardware_faults
from rankcall.diagnose.host.rdma import ports_in_use
from rankcall.model import backends
from rankcall.model.finding import Finding
from rankcall.model.hosts import RdmaPort
from rankcall.model.nodes import NodeView
from rankcall.model.plan import Plan
from rankcall.model.ranks import RankView
from rankcall.wire.background import Tasks, in_thread

READ_EVERY = 10.0  # Seconds. Each snapshot also asks for a reading.
DRIVER_TIMEOUT = 0.6  # For one reading.
VIEW_TIMEOUT = 0.9  # A snapshot waits this long for a reading, and then takes the one before.
SILENT_AFTER = 15.0  # A healthy driver can take seconds while many processes start.
RAS_AFTER = 3.0  # Seconds without a move.
RAS_EVERY = 30.0


class NodeMonitor:
    def __init__(
        self, plan: Plan, node: int, environ: Mapping[str, str], tasks: Tasks, publish: Callable[[Finding], None]
    ) -> None:
        """It works until `tasks` is closed."""
        self._host, self._alone = plan.members[node].host, len(plan.members) == 1
        self._environ, self._tasks, self._publish = environ, tasks, publish
        # RAS answers for the whole job by asking every rank. Two nodes ask, since one of them may be the stalled one.
        self._asks_ras = node in (0, len(plan.members) - 1)
        self._ras: list[str] = []
        self._ras_due = 0.0
        self._latest: NodeView | None = None
        self._wanted = asyncio.Event()
        self._next: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._told: set[object] = set()
        self._started = False

    def start(self) -> None:
        """A second call does nothing."""
        if not self._started:
            self._started = True
            self._tasks.start(self._run())

    async def view(self) -> NodeView | None:
        """Takes a new reading, since a fault may be only a moment old. None if there is nothing to tell."""
        if self._latest:
            self._wanted.set()
            await asyncio.wait([self._next], timeout=VIEW_TIMEOUT)
        return structs.replace(self._latest or NodeView(host=self._host), ras=self._ras) if self._ras else self._latest

    def hear(self, views: Sequence[RankView]) -> None:
        """Takes note of this node's ranks. RAS needs seconds to answer, so it is asked now for a later `view`."""
        on_gpus = [view for view in views if any(backends.of(name).on_gpus for name in view.backends)]
        if not any(view.still >= RAS_AFTER for view in on_gpus):
            self._ras = []
        elif self._asks_ras and time.monotonic() >= self._ras_due:
            self._ras_due = time.monotonic() + RAS_EVERY
            self._tasks.start(self._ask_ras({view.pid for view in views if not view.ending}))

    async def _ask_ras(self, pids: set[int]) -> None:
        self._ras = await in_thread(lambda: nccl_ras.complaints(pids, self._environ))

    async def _run(self) -> None:
        try:
            await self._watch()
        except Exception as error:
            self._latest = None
            self._publish(agent_faults.own_fault("watching the GPUs", error))

    async def _watch(self) -> None:
        facts = await in_thread(lambda: query_gpus(self._environ))
        ports = [] if self._alone else await in_thread(self._ports)
        has_gpus = bool(facts and facts.visible)
        if not has_gpus and not ports:
            return
        # CUDA_VISIBLE_DEVICES names a MIG slice without its GPU.
        visible = [gpu.index for gpu in facts.present if gpu.mig or gpu in facts.visible] if facts else []
        history = NodeHistory(self._host, visible)
        with contextlib.ExitStack() as undo:
            gpus = undo.enter_context(contextlib.closing(GpuReader(self._environ))) if has_gpus else None
            log = undo.enter_context(contextlib.closing(KernelLog()))
            while True:
                self._wanted.clear()
                done, self._next = self._next, asyncio.get_running_loop().create_future()
                self._latest = await in_thread(lambda: _read(history, gpus, log, ports))
                done.set_result(None)
                self._warn(self._latest)
                with contextlib.suppress(asyncio.TimeoutError):
                    answer_is_late = gpus and gpus.asked_at
                    await asyncio.wait_for(self._wanted.wait(), DRIVER_TIMEOUT if answer_is_late else READ_EVERY)

    def _ports(self) -> list[RdmaPort]:
        return ports_in_use(rdma.rdma_ports() or [], rdma.nccl_settings(self._environ))

    def _warn(self, view: NodeView) -> None:
        for finding in hardware_faults.warnings(view):
            if finding.key not in self._told:
                self._told.add(finding.key)
                self._publish(finding)


def _read(history: NodeHistory, gpus: GpuReader | None, log: KernelLog, ports: list[RdmaPort]) -> NodeView:
    if gpus:
        history.add_gpus(gpus.read(DRIVER_TIMEOUT) or (), time.monotonic())
    history.add_xids(log.new_xids(), time.monotonic())
    for port in ports:
        history.add_port(*rdma.port_status(port), time.monotonic())
    silent = time.monotonic() - gpus.asked_at if gpus and gpus.asked_at else 0
    return history.view(time.monotonic(), silent if silent > SILENT_AFTER else 0)
