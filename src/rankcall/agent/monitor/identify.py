"""Decides which rank a process is. Its RANK is not enough: a rank's children inherit it, or are given their own."""

from typing import Protocol

from rankcall.agent.monitor.messages import Hello, Peer
from rankcall.agent.monitor.rank_state import Slot
from rankcall.collect.process import processes


class RankListener(Protocol):
    def rank_appeared(self, rank: int, world: int, attempt: int) -> None:
        """A rank that was not adopted has made itself known."""

    def rank_vanished(self, rank: int) -> None:
        """Such a rank has ended. Its evidence stays until ranks of a new attempt appear."""


class RankRegistry:
    """This node's ranks: adopted from our own launcher or, under `watch`, discovered as their probes speak."""

    def __init__(self, listener: RankListener) -> None:
        self.slots: dict[int, Slot] = {}
        self._listener = listener
        self._job = (0, "")  # Under `watch`: the attempt, and the port that its ranks meet on.
        self._world = 0

    def live(self) -> list[Slot]:
        return [slot for slot in self.slots.values() if not slot.ending]

    def adopt(self, rank: int, pid: int) -> None:
        slot = self.slots.setdefault(rank, Slot(rank, pid, adopted=True))  # Its probe may have spoken first.
        slot.root, slot.adopted = pid, True

    def greet(self, peer: Peer, hello: Hello) -> None:
        """Offers a process to its rank's slot, or else marks it as no rank of this job."""
        peer.greeted(hello)
        lineage = [peer.pid, *processes.ancestors(peer.pid)]
        roots = {slot.root: slot for slot in self.live()}
        family = [roots[pid] for pid in lineage if pid in roots]  # The ranks that it descends from, the nearest first.
        slot = self.slots.get(hello.rank)
        watching = not any(other.adopted for other in self.slots.values())
        if family and family[0] is not slot:
            # Lightning's rank 0 starts the other ranks itself. Any other child is a helper of its rank.
            is_rank = slot is None and (hello.attempt, hello.port, hello.world) == (*self._job, self._world)
            slot = self._discover(peer, hello) if watching and is_rank else None
        elif not family and watching:
            slot = self._discover(peer, hello)
        if slot:
            slot.offer(peer, claims=False)
        else:
            peer.rank = -1

    def _discover(self, peer: Peer, hello: Hello) -> Slot | None:
        """Under `watch`: a slot for a process that is the first sign of a rank, or of a new attempt."""
        is_new_rank = (hello.attempt, hello.port) == self._job and hello.rank not in self.slots
        if not is_new_rank:
            if hello.attempt <= self._job[0] and self.live():
                return None  # A second job that runs beside the first: their collectives must not be compared.
            for rank in list(self.slots):
                if not self.slots.pop(rank).ending:
                    self._listener.rank_vanished(rank)
        self._job, self._world = (hello.attempt, hello.port), hello.world
        root = processes.outermost_with(peer.pid, ["RANK", "LOCAL_RANK"])
        slot = self.slots[hello.rank] = Slot(hello.rank, root, adopted=False)
        self._listener.rank_appeared(hello.rank, hello.world, hello.attempt)
        return slot
