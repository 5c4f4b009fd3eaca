"""Compares each reading of a node's GPUs and RDMA ports with those before it, and keeps what has changed."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from msgspec import convert, structs

from rankcall.collect.gpu.kernel_log import XidLine
from rankcall.model.gpus import GpuReading
from rankcall.model.hosts import RdmaPort
from rankcall.model.nodes import EventKind, GpuStatus, NodeEvent, NodeView, PortStatus

MAX_EVENTS = 64  # The latest are kept.
MAX_PIDS = 32  # For each GPU.


class NodeHistory:
    """What was already so at the first reading is no event: it did not happen to this job."""

    def __init__(self, host: str, visible: Collection[int]) -> None:
        self._host, self._visible = host, visible
        self._readings: dict[int, GpuReading] = {}
        self._gpus: dict[int, GpuStatus] = {}
        self._ports: dict[str, PortStatus] = {}
        self._first_counts: dict[tuple[str, str], int] = {}
        self._counts: dict[tuple[str, str], int] = {}
        self._events: dict[object, tuple[float, NodeEvent]] = {}

    def add_gpus(self, readings: Iterable[GpuReading], now: float) -> None:
        for reading in readings:
            index = reading.index
            if before := self._readings.get(index):
                for kind, number in _changes(before, reading):
                    self._keep(NodeEvent(kind=kind, age=0, gpu=index, number=number), now, index, number)
            self._readings[index] = reading
            # A GPU that is lost no longer says what it is, and a rank that has died is no longer listed.
            known = self._gpus.get(index) or GpuStatus(index=index)
            self._gpus[index] = structs.replace(
                convert(reading, GpuStatus, from_attributes=True),
                name=reading.name or known.name,
                bus_id=reading.bus_id or known.bus_id,
                visible=index in self._visible,
                pids=list(dict.fromkeys([*reading.pids, *known.pids]))[:MAX_PIDS],
            )

    def add_xids(self, lines: Iterable[XidLine], now: float) -> None:
        """The kernel's log also tells of GPUs that the driver does not show us, which are other containers'."""
        indexes = {gpu.bus_id: gpu.index for gpu in self._gpus.values()}
        for line in lines:
            if (index := indexes.get(line.bus_id)) is not None:
                event = NodeEvent(kind=EventKind.XID, age=0, gpu=index, number=line.number, detail=line.text)
                self._keep(event, now, index, line.number)

    def add_port(self, port: RdmaPort, errors: Mapping[str, int], now: float) -> None:
        name, before = port.name, self._ports.get(port.name)
        self._ports[name] = PortStatus(name, port.state, port.rate)
        went_down = bool(before and before.state == "ACTIVE" and port.state in ("DOWN", "INIT", "ARMED"))
        for counter, count in errors.items():
            first = self._first_counts.setdefault((name, counter), count)
            if count > max(first, self._counts.get((name, counter), count)):
                went_down |= counter == "link_downed"  # It may have come up again between two readings.
                event = NodeEvent(kind=EventKind.PORT_ERRORS, age=0, port=name, number=count - first, detail=counter)
                self._keep(event, now, name, counter)
            self._counts[name, counter] = count
        if went_down:
            self._keep(NodeEvent(kind=EventKind.PORT_DOWN, age=0, port=name), now, name)

    def view(self, now: float, driver_silent: float = 0) -> NodeView:
        return NodeView(
            host=self._host,
            gpus=list(self._gpus.values()),
            ports=list(self._ports.values()),
            events=[structs.replace(event, age=round(now - at, 1)) for at, event in self._events.values()],
            driver_silent=round(driver_silent, 1),
        )

    def _keep(self, event: NodeEvent, now: float, *subject: object) -> None:
        key = (event.kind, *subject)
        self._events.pop(key, None)
        self._events[key] = now, event
        if len(self._events) > MAX_EVENTS:
            del self._events[next(iter(self._events))]


def _changes(before: GpuReading, after: GpuReading) -> Iterator[tuple[EventKind, int]]:
    if after.lost and not before.lost:
        yield EventKind.GPU_LOST, 0
    if before.ecc_errors is not None and (after.ecc_errors or 0) > before.ecc_errors:
        yield EventKind.ECC, 0
    if after.remap_pending and before.remap_pending is False:
        yield EventKind.ROW_REMAP_PENDING, 0
    if after.remap_failed and before.remap_failed is False:
        yield EventKind.ROW_REMAP_FAILED, 0
    if not before.lost:
        yield from ((EventKind.NVLINK_DOWN, link) for link in after.nvlinks_down if link not in before.nvlinks_down)
