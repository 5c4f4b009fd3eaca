"""Reads torch's Flight Recorders, and joins their entries with the registry into a view of each group."""

from __future__ import annotations

import _thread
import contextlib
import os
import pickle
import time
from typing import Any, Callable, Iterator

from . import flight_recorder
from .backends import NCCL_RECORDED_FROM, backends_of, version_of
from .groups import Group, GroupRegistry

_DUMPS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}
_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_BLOCKING = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_EVENT_CACHE = ("TORCH_NCCL_CUDA_EVENT_CACHE",)
_TRUE, _FALSE = ("1", "y", "yes", "t", "true"), ("0", "n", "no", "f", "false")  # As c10d's getCvarBool reads them.
MAX_TRANSFERS = 256  # With more under way in one group, its traffic is left unknown.


def _first_set(names: tuple[str, ...]) -> str:
    return next((os.environ[name].lower() for name in names if name in os.environ), "")


class Recorder:
    """The caller holds `registry.torch_lock`."""

    def __init__(self, torch: Any, registry: GroupRegistry) -> None:
        self.torch = torch
        self.registry = registry
        self.c10d = torch.distributed.distributed_c10d
        self.status: dict[str, dict[str, dict[str, Any]]] = {}
        self.dumps: dict[str, Callable[..., bytes]] = {}
        self.unrecorded: dict[str, str] = {}  # Why a backend has no entries.
        self.overdue = 0  # The timeout, in ms, of an NCCL call that has run past it.

    def discover(self) -> None:
        """Finds each backend's recorder once a group has it: the first dump fixes its size, which a script may set."""
        for backend in {name for group in self.registry.groups if not group.forming for name in group.backends}:
            if backend in self.dumps or backend in self.unrecorded:
                continue
            dump = getattr(self.torch._C._distributed_c10d, _DUMPS.get(backend, ""), None)
            if dump is None:
                self.unrecorded[backend] = f"torch {self.torch.__version__} has no Flight Recorder for {backend}"
            elif backend == "nccl" and version_of(self.torch) < NCCL_RECORDED_FROM:
                self.unrecorded[backend] = (
                    f"torch {self.torch.__version__} numbers NCCL's calls differently on each rank"
                )
            elif _first_set(_SIZES) == "0":
                self.unrecorded[backend] = f"the Flight Recorder is turned off by {_SIZES[0]}=0"
            elif backend == "nccl" and _first_set(_BLOCKING) in _TRUE:
                self.unrecorded[backend] = f"{_BLOCKING[0]}=1 keeps torch from recording NCCL's progress"
            else:
                self.dumps[backend] = dump

    def progress(self) -> object:
        """Something that changes whenever a collective is issued or finished. It takes microseconds."""
        dumps = {backend: pickle.loads(dump(False, False, False)) for backend, dump in self.dumps.items()}
        self.status = {backend: dump.get("pg_status", {}) for backend, dump in dumps.items()}
        if not self.unrecorded:
            return self.status
        # Some backends keep no sequence number, and NCCL's leaves out sends and recvs.
        return self.status, sum(map(_sequence_number, list(self.c10d._world.pg_names))), self.registry.waits

    def unfinished(self, backend: str) -> set[int]:
        """The `pg_id` of each group whose counters show unfinished work. On Gloo it is a hint only."""
        counters = self.status.get(backend, {}).items()
        return {int(key) for key, of in counters if of["last_enqueued_collective"] != of["last_completed_collective"]}

    def floors(self) -> dict[str, int]:
        self.progress()
        return {backend: max(map(int, groups), default=-1) for backend, groups in self.status.items()}

    def read(self, last: bool) -> dict[tuple[Group, str], dict[str, Any]]:
        """Each group's `issued` and `calls`. It holds the GIL for some 30 ms, so it is for stalls and endings."""
        self._adopt_split_groups()
        found: dict[tuple[Group, str], dict[str, Any]] = {}
        for backend in self.dumps:
            if backend != "nccl" or (self._may_query_events() and (last or self.unfinished(backend))):
                found.update(self._read_entries(backend))
        for process_group, name in list(self.c10d._world.pg_names.items()):
            group = self.registry.current.get(name)
            if group is not None and list(group.backends) == ["nccl"] and "nccl" in self.dumps:
                view = found.setdefault((group, "nccl"), {})
                view["issued"] = max(view.get("issued") or 0, _sequence_number(process_group))
        return found

    def all_entries(self) -> list[list[dict[str, Any]]] | None:
        """Each backend's entries, without frames. A graph's replays and Gloo's sends and recvs leave none."""
        self.discover()
        sends = self.registry.transfers or any(group.finished for group in self.registry.groups)
        if self.unrecorded or self.registry.graphs or sends:
            return None
        return [pickle.loads(dump(True, False, False)).get("entries", []) for dump in self.dumps.values()]

    def _may_query_events(self) -> bool:
        """A captured send or recv leaves an entry that points to its CUDA event, which only the cache keeps alive."""
        return not self.registry.captures and not (self.registry.graphs and _first_set(_EVENT_CACHE) in _FALSE)

    def _adopt_split_groups(self) -> None:
        """`split_group` and `shrink_group` go round the helper that we wrap."""
        world = self.c10d._world
        for process_group, name in list(world.pg_names.items()):
            ranks = world.pg_group_ranks.get(process_group)
            if ranks and name not in self.registry.current and not self.registry.foreign:
                backends = backends_of(self.c10d, world.pg_map[process_group][0])
                self.registry.begin(name, sorted(ranks, key=ranks.get), backends, "").forming = False

    def _read_entries(self, backend: str) -> dict[tuple[Group, str], dict[str, Any]]:
        with _without_inductor(self.torch):
            every = pickle.loads(self.dumps[backend](True, True, False)).get("entries", [])
        by_id: dict[int, list[dict[str, Any]]] = {}
        for entry in every:
            # What a graph has captured never completes, and torch.cuda.graph first waits for all that came before.
            if backend != "nccl" or entry["time_created_ns"] > self.registry.captured_at:
                by_id.setdefault(entry["pg_id"], []).append(entry)
        self.registry.talkers.update(int(entry.get("thread_id") or 0) for entry in every)
        if backend == "nccl":
            self.overdue = max((flight_recorder.overdue(of, time.time_ns()) for of in by_id.values()), default=0)
        groups = [group for group in self.registry.groups if backend in group.backends and not group.forming]
        owned = {_owner(groups, backend, of[0]): of for of in by_id.values()}
        # The ring may have lost an unfinished call, and at debug level DETAIL no entry has its group's name.
        nothing = None if None in owned or self.unfinished(backend) - set(by_id) else 0
        return {
            (group, backend): {
                "issued": max(map(flight_recorder.number_of, owned.get(group, ())), default=nothing),
                "calls": flight_recorder.calls(owned.get(group, ()), group.members),
            }
            for group in groups
        }

    def groups(self, recorded: dict[tuple[Group, str], dict[str, Any]]) -> tuple[list[Any], dict[int, list[int]]]:
        """The view of each group, and where in them each send or recv stands, by the id of its Work."""
        live = set(self.c10d._world.pg_names.values())
        under_way: dict[Group, list[Any]] = {}
        for key, transfer in list(self.registry.transfers.items()):
            under_way.setdefault(transfer.group, []).append((key, transfer))
        views: list[dict[str, Any]] = []
        places = {}
        for group in list(self.registry.groups):
            closed = not group.forming and (group.name not in live or self.registry.current[group.name] is not group)
            for backend in group.backends:
                view = {"name": group.name, "backend": backend, "life": group.life, "purpose": group.purpose}
                known = recorded.get((group, backend), {})
                calls = list(known.get("calls", ()))
                traffic = []
                if backend == "gloo" and len(under_way.get(group, ())) <= MAX_TRANSFERS:
                    traffic = [[*channel, *counts] for channel, counts in list(group.finished.items())]
                    for key, transfer in under_way.get(group, ()):
                        places[key] = [len(views), len(calls)]
                        calls.append({"op": transfer.op, "peer": transfer.peer, "tag": transfer.tag})
                elif backend == "gloo":
                    known = {}
                state = {"forming": group.forming, "closed": closed, "issued": known.get("issued")}
                views.append({**view, **state, "members": group.runs(), "calls": calls, "traffic": traffic})
        return views, places


def _owner(groups: list[Group], backend: str, entry: dict[str, Any]) -> Group | None:
    """The life of a group that an entry belongs to: names recur after `destroy_process_group`, `pg_id` only grows."""
    name = entry["process_group"][0]
    lives = [group for group in groups if group.name == name and group.floors.get(backend, -1) < entry["pg_id"]]
    return lives[-1] if lives else None


def _sequence_number(process_group: Any) -> int:
    try:
        return int(process_group._get_sequence_number_for_group())
    except (RuntimeError, AttributeError):  # Only Gloo, NCCL and UCC count.
        return 0


@contextlib.contextmanager
def _without_inductor(torch: Any) -> Iterator[None]:
    """A dump with frames asks for `torch._inductor`, which would import 800 modules in the probe's thread."""
    lazy, reader = vars(torch).get("__getattr__"), _thread.get_ident()
    if lazy is None:
        yield
        return

    def guarded(name: str) -> Any:
        if name == "_inductor" and _thread.get_ident() == reader:
            raise AttributeError(name)
        return lazy(name)

    torch.__getattr__ = guarded
    try:
        yield
    finally:
        torch.__getattr__ = lazy
