"""Reads torch's Flight Recorders: the counters all the time, and the entries when a snapshot is asked for."""

from __future__ import annotations

import _thread
import contextlib
import os
import pickle
import time
from types import FrameType
from typing import Any, Iterator

from . import backends, stacks
from .backends import Backend
from .groups import Group, GroupRegistry

MAX_TRANSFERS = 256  # With more under way in one group, nothing is said of its calls.
MAX_LISTED = 1024  # In a larger job, the members are listed only of a group that has sent or received.
DOUBT_AFTER = 1.0  # Seconds without a move before counters that may hide a call are checked against the entries.
BLIND_AFTER = 3  # Samples in which calls were made, and none recorded.
_FALSE = ("0", "n", "no", "f", "false")  # As c10d's getCvarBool reads them.


class Source:
    """One of torch's recorders."""

    def __init__(self, key: str, backend: Backend, dump: backends.Dump, hooked: bool, polled: bool) -> None:
        self.key, self.backend, self.dump, self.hooked, self.polled = key, backend, dump, hooked, polled
        self.status: dict[str, dict[str, Any]] = {}  # torch's counters, by `pg_id`.

    def load(self, entries: bool = False, frames: bool = False, only_unfinished: bool = False) -> dict[str, Any]:
        loaded: dict[str, Any] = pickle.loads(self.dump(entries, frames, only_unfinished))
        return loaded

    @property
    def unfinished(self) -> bool:
        return any(of["last_enqueued_collective"] != of["last_completed_collective"] for of in self.status.values())

    @property
    def counts(self) -> bool:
        """Whether its counters have moved. Under TORCH_NCCL_BLOCKING_WAIT they never do."""
        return any(int(of["last_enqueued_collective"]) >= 0 for of in self.status.values())


class Recorder:
    """The caller holds `registry.torch_lock`."""

    def __init__(self, torch: Any, registry: GroupRegistry) -> None:
        self.torch = torch
        self.registry = registry
        self.c10d = torch.distributed.distributed_c10d
        self.sources: list[Source] = []
        self.blind: dict[str, str] = {}  # By backend: why its calls are not recorded.
        self._known: set[str] = set()
        self._last: object = None
        self._counted: dict[tuple[str, str], int] | None = None
        self._unrecorded_moves: dict[str, int] = {}
        self._hidden = False  # Whether the entries showed a call that the counters do not.
        self._doubt_at = DOUBT_AFTER

    def _discover(self) -> None:
        """Finds a backend's recorders once a group has it: the first dump fixes their size, which a script may set."""
        formed = {name for group in self.registry.groups if not group.forming for name in group.backends}
        for backend in map(backends.of, formed - self._known):
            self._known.add(backend.name)
            found, release = backends.recorders(self.torch, backend), f"torch {self.torch.__version__}"
            size = next((name for name in backends.SIZE_VARIABLES if os.environ.get(name)), "")
            if not found:
                self.blind[backend.name] = f"{release} has no Flight Recorder for {backend.name}"
            elif backends.version_of(self.torch) < backend.comparable_from:
                self.blind[backend.name] = f"{release} numbers {backend.name}'s calls differently on each rank"
            elif os.environ.get(size) == "0":
                self.blind[backend.name] = f"the Flight Recorder is turned off by {size}=0"
            for index, (dump, hooked) in enumerate([] if backend.name in self.blind else found):
                # On ROCm each dump of NCCL's own recorder also dumps every communicator.
                costly = backend.on_gpus and not hooked and getattr(self.torch.version, "hip", None)
                self.sources.append(Source(f"{backend.name}-{index}", backend, dump, hooked, not costly))

    def has_moved(self) -> bool:
        """Whether a call was issued or finished since the last time. It takes microseconds."""
        self._discover()
        self._poll()
        earlier, self._last = self._last, ([source.status for source in self.sources], self.registry.events)
        recording = self._known <= {source.backend.name for source in self.sources if source.status}
        if self._last != earlier and recording:
            self._counted, moved = None, True
        else:
            moved = self._count_calls() or self._last != earlier
        if moved:
            self._hidden, self._doubt_at = False, DOUBT_AFTER
        return moved

    def _poll(self) -> None:
        for source in self.sources:
            if source.polled:
                source.status = source.load().get("pg_status", {})

    def _count_calls(self) -> bool:
        """Whether the backends' own counts have grown. They need no recorder, so they also show that one is off."""
        earlier, self._counted = self._counted, self.sequence_numbers()
        grown = {key[1] for key, count in self._counted.items() if count > (earlier or {}).get(key, 0)}
        for name in grown:
            self._unrecorded_moves[name] = self._unrecorded_moves.get(name, 0) + 1
        self.check_sight(BLIND_AFTER)
        self._counted["", ""] = self.registry.waits
        return earlier is not None and earlier != self._counted

    def check_sight(self, moves: int) -> None:
        """Notes each backend that made collectives in so many samples while its recorders stayed empty."""
        for name, count in self._unrecorded_moves.items():
            sources = [source for source in self.sources if source.backend.name == name]
            if count < moves or name in self.blind or any(source.status or not source.polled for source in sources):
                continue
            calls = sum(count for (_, backend), count in (self._counted or {}).items() if backend == name)
            # A GPU's first call has no entry while it connects. Gloo's monitored_barrier counts twice, and has none.
            if calls - sum(group.posted for group in self.registry.groups) > 2:
                self.blind[name] = f"the ranks communicate through {name}, and its Flight Recorder stays empty"

    def sequence_numbers(self) -> dict[tuple[str, str], int]:
        """By the names of the group and of the backend."""
        groups = list(self.c10d._world.pg_names.items())
        return {(name, key): count for group, name in groups for key, count in backends.sequence_numbers(group).items()}

    def unfinished(self, on_gpus: bool) -> bool:
        """Whether the counters show a call under way. On Gloo that is only a hint."""
        return any(source.unfinished for source in self.sources if source.backend.on_gpus == on_gpus)

    def hides_a_call(self, still: float) -> bool:
        """Whether a GPU has a call under way that the counters do not show, `still` seconds after the last move.

        Sends and collectives are numbered apart, and the counters hold whichever came last, so they may be equal by
        chance. The entries are asked ever more rarely, since that holds the GIL and touches CUDA.
        """
        if still >= self._doubt_at and self._may_query_events():
            self._doubt_at = 2 * still
            transfers = any(group.posted for group in self.registry.groups)
            own = (source for source in self.sources if source.backend.on_gpus and not source.hooked)
            doubtful = [one for one in own if not one.polled or (one.status and (transfers or not one.counts))]
            self._hidden = any(map(self._has_live_entry, doubtful))
        return self._hidden

    def _has_live_entry(self, source: Source) -> bool:
        dump = source.load(entries=True, only_unfinished=True)
        for entry in dump.get("entries", ()):
            latest = dump.get("pg_status", {}).get(str(entry["pg_id"]), {}).get("last_enqueued_collective", -1)
            # The parts of a batch stay unfinished for ever.
            is_part = entry["p2p_seq_id"] != int(latest) if entry["is_p2p"] else "_oop" in entry["profiling_name"]
            if not is_part and entry["time_created_ns"] > self.registry.captured_at:
                return True
        return False

    def floors(self) -> dict[str, int]:
        return {source.key: max(map(int, source.load().get("pg_status", {})), default=-1) for source in self.sources}

    def all_entries(self) -> list[list[dict[str, Any]]] | None:
        """Each recorder's entries, without frames, or None if some of the rank's traffic may have left none."""
        self._discover()
        loaded = [(source, source.load(entries=True).get("entries", [])) for source in self._readable()]
        recording = {source.backend.name for source, entries in loaded if entries}
        used = {backend for (_, backend), count in self.sequence_numbers().items() if count}
        sends = any(group.posted for group in self.registry.groups)
        if self.blind or self.registry.graphs or sends or used - recording or len(loaded) < len(self.sources):
            return None
        return [entries for _, entries in loaded]

    def _readable(self) -> list[Source]:
        return [one for one in self.sources if one.hooked or not one.backend.on_gpus or self._may_query_events()]

    def _may_query_events(self) -> bool:
        """An entry that is never retired points to a CUDA event, which only torch's cache of events keeps alive."""
        cached = os.environ.get("TORCH_NCCL_CUDA_EVENT_CACHE", "").lower() not in _FALSE
        retiring = not self.registry.graphs and any(one.counts for one in self.sources if one.backend.on_gpus)
        return not self.registry.captures and (cached or retiring)

    def read(self, frames: dict[int, FrameType], main: int, world: int) -> dict[str, Any]:
        """All that `group_views` needs. It holds the GIL for up to 70 ms, so it is for stalls and endings."""
        self._adopt_split_groups()
        recorders: list[dict[str, Any]] = []
        for source in self._readable():
            with _without_inductor(self.torch):
                dump = source.load(entries=True, frames=True)
            self.registry.talkers.update(int(entry.get("thread_id") or 0) for entry in dump.get("entries", ()))
            recorders.append({"key": source.key, "backend": source.backend.name, "hooked": source.hooked, "dump": dump})
        inside = [[frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name] for frame in frames.values()]
        return {
            "torch": str(self.torch.__version__),
            "nccl": next(filter(None, (one["dump"].get("comm_lib_version") for one in recorders)), ""),
            "at": time.time_ns(),
            "main": main,
            "world": world,
            "folder": stacks.started_in,
            "captured_at": self.registry.captured_at,
            "inside": inside,
            "groups": list(self._groups(frames, main, world)),
            "recorders": recorders,
        }

    def _adopt_split_groups(self) -> None:
        """`split_group` and `shrink_group` go round the helper that we wrap."""
        world = self.c10d._world
        for process_group, name in list(world.pg_names.items()):
            ranks = world.pg_group_ranks.get(process_group)
            if ranks and name not in self.registry.current and not self.registry.foreign:
                names = backends.named_in(self.c10d, world.pg_map[process_group][0])
                self.registry.begin(name, sorted(ranks, key=ranks.get), names, "").forming = False

    def _groups(self, frames: dict[int, FrameType], main: int, world: int) -> Iterator[dict[str, Any]]:
        live, counted = set(self.c10d._world.pg_names.values()), self.sequence_numbers()
        entering, closing = self._calls_on_stacks(frames, main)
        under_way: dict[Group, list[dict[str, Any]]] = {}
        for key, transfer in list(self.registry.transfers.items()):
            call = {"op": transfer.op, "peer": transfer.peer, "tag": transfer.tag, "work": key}
            under_way.setdefault(transfer.group, []).append({**call, "background": transfer.thread != main})
        for group in list(self.registry.groups):
            closed = not group.forming and (group.name not in live or self.registry.current[group.name] is not group)
            for backend in map(backends.of, group.backends):
                transfers = under_way.get(group, []) if backend.wraps_transfers else []
                finished = list(group.finished.items()) if backend.wraps_transfers else []
                # In a group of two backends, a call that the CPU's backend shows is no GPU's first.
                is_gpus = backend.on_gpus and not closed and not (len(group.backends) > 1 and self.unfinished(False))
                count = group.last_counts.get(backend.name) if closed else counted.get((group.name, backend.name))
                yield {
                    "name": group.name,
                    "backend": backend.name,
                    "life": group.life,
                    "purpose": group.purpose,
                    "ranks": list(group.members) if group.posted or world <= MAX_LISTED else [],
                    "members": group.runs,
                    "floors": group.floors,
                    "forming": group.forming,
                    "closed": closed,
                    "closing": backend.on_gpus and not closed and bool({group.name, None} & closing),
                    "timeout": group.timeout if group.timeout < backend.default_timeout else 0,
                    "counted": count,
                    "posted": group.posted,
                    "entering": entering.get(group.name) if is_gpus else None,
                    "transfers": transfers if len(transfers) <= MAX_TRANSFERS else None,
                    "traffic": [[*channel, *counts] for channel, counts in finished],
                }

    def _calls_on_stacks(self, frames: dict[int, FrameType], main: int) -> tuple[dict[str, Any], set[str | None]]:
        """The collective that a thread is in, by group; and the groups being destroyed, with None for all."""
        world = self.c10d._world
        entering: dict[str, Any] = {}
        closing: set[str | None] = set()
        for thread, innermost in frames.items():
            op, frame = stacks.group_call(innermost)
            if frame is None:
                continue
            given = frame.f_locals.get("group", frame.f_locals.get("process_group"))
            group = world.default_pg if given is None else given
            name = world.pg_names.get(group)
            if op == stacks.DESTROY and thread == main:
                closing.add(None if group is world.default_pg else name or "")
            elif op != stacks.DESTROY and name is not None:
                stack = stacks.describe(stacks.chain(innermost))
                entering[name] = {"op": op, "stack": stack, "background": thread != main}
        return entering, closing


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
