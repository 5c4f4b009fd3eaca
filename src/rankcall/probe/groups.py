"""What the Flight Recorder does not keep: who is in each group, and Gloo's sends and recvs."""

from __future__ import annotations

import _thread
import weakref
from typing import Any, Sequence

from . import flight_recorder

MAX_GROUPS = 256  # Of those that were destroyed, older ones are forgotten.
CHANNELS = 61  # Tags are counted in so many classes, since a script may use a new tag at each step.


class Group:
    """One life of a process group."""

    def __init__(self, name: str, life: str, members: Sequence[int], backends: Sequence[str], purpose: str) -> None:
        self.name = name
        self.life = life  # Tells it from other groups of the same name.
        self.members = members  # Global ranks, by group rank.
        self.runs = flight_recorder.runs(members)
        self.backends = backends
        self.purpose = purpose
        self.forming = True
        self.timeout = 0.0  # In seconds; 0 if unknown.
        self.last_counts: dict[str, int] = {}  # By backend: the calls that it had made when it was destroyed.
        self.posted = 0  # Sends and recvs.
        self.floors: dict[str, int] = {}  # By recorder: entries with a higher `pg_id` are of this life or a later one.
        self.finished: dict[tuple[int | None, int], list[int]] = {}  # By peer and class of tag: sends and recvs.


class Transfer:
    """A send or recv that has not been waited for to its end."""

    __slots__ = ("group", "op", "peer", "tag", "thread", "work")

    def __init__(self, group: Group, op: str, peer: int | None, tag: int) -> None:
        self.group = group
        self.op = op
        self.peer = peer
        self.tag = tag
        self.thread = _thread.get_ident()
        self.work: object = None


class GroupRegistry:
    """Written by the rank's own threads, so it does little, and each step is atomic under the GIL."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.current: dict[str, Group] = {}
        self.lives: dict[str, int] = {}
        self.foreign = False  # The script numbers its ranks in its own way, so its groups say nothing of the job's.
        self.transfers: dict[int, Transfer] = {}  # By the id of their Work.
        self.talkers: set[int] = set()  # Threads that have communicated.
        self.events = 0
        self.waits = 0  # Calls of `Work.wait` that have returned.
        self.torch_lock = _thread.allocate_lock()  # Held while the probe reads torch, and as a graph capture begins.
        self.captures = 0  # Of CUDA graphs, under way.
        self.calls_before_capture: int | None = None
        self.captured_at = 0  # When the latest that held communication ended, in ns on the recorder's clock.
        self.graphs = False  # Whether one has held communication.

    def begin(self, name: str, members: Sequence[int], backends: Sequence[str], purpose: str) -> Group:
        # Older torch gives all the parts of one `split_group` the same name, so the lowest member counts too.
        group = Group(name, f"{self.lives.get(name, 0)}.{min(members)}", members, backends, purpose)
        kept = [old for old in self.groups if not (old.forming and old.name == name)]
        self.groups = [*kept, group]
        self.current[name] = group
        self.events += 1
        return group

    def formed(self, name: str, group: Group | None, live: set[str]) -> None:
        """Counts a life of this name, also where this rank is no member, so that all ranks count alike."""
        self.lives[name] = self.lives.get(name, 0) + 1
        if group is not None:
            group.forming = False
        dead = [old for old in self.groups if old.name not in live or self.current.get(old.name) is not old]
        for old in dead[:-MAX_GROUPS]:
            self.groups.remove(old)
        self.events += 1

    def post(self, work: Any, name: str, op: str, group_peer: int | None, tag: int) -> None:
        """Counts a send or recv, and follows its `work` to the end if that is given."""
        group = self.current.get(name)
        self.talkers.add(_thread.get_ident())
        self.events += 1
        if group is not None:
            group.posted += 1
        if group is not None and work is not None:
            key = id(work)
            transfer = Transfer(group, op, None if group_peer is None else group.members[group_peer], tag)
            transfer.work = weakref.ref(work, lambda _: self.finish(key))
            self.transfers[key] = transfer

    def finish(self, key: int) -> None:
        transfer = self.transfers.pop(key, None)
        if transfer is not None:
            counts = transfer.group.finished.setdefault((transfer.peer, transfer.tag % CHANNELS), [0, 0])
            counts[transfer.op == "recv"] += 1
            self.events += 1


registry = GroupRegistry()
