"""Which nodes the coordinator can hear."""

from collections.abc import Iterable

from rankcall.diagnose import agent_faults
from rankcall.model.finding import Finding
from rankcall.model.plan import Plan

SILENT_AFTER = 3.0
WARN_AFTER = 6.0
OWN_PAUSE = 1.0  # A longer gap between two ticks means that we were the ones not listening.


class Liveness:
    def __init__(self, plan: Plan, linked: Iterable[int], now: float) -> None:
        self._plan = plan
        self._heard = dict.fromkeys(range(len(plan.members)), now)
        self._ticked = now
        self._warned: set[int] = set()
        self.closed: set[int] = set()
        self.absent = set(self._heard) - set(linked)  # Closed or silent.

    def heard(self, node: int, now: float) -> None:
        self._heard[node] = now
        self.closed.discard(node)
        self.absent.discard(node)

    def lost(self, node: int) -> None:
        self.closed.add(node)
        self.absent.add(node)

    def silent_for(self, node: int, now: float) -> float:
        return now - self._heard[node]

    def tick(self, now: float, excused: Iterable[int]) -> list[Finding]:
        """Notices about contact lost and regained. An `excused` node has finished, and may leave."""
        if (gap := now - self._ticked) > OWN_PAUSE:
            self._heard = {node: min(now, heard + gap) for node, heard in self._heard.items()}
        self._ticked = now
        self.absent |= {node for node, heard in self._heard.items() if now - heard > SILENT_AFTER}
        gone = {node for node in self.absent.difference(excused, self._warned) if now - self._heard[node] > WARN_AFTER}
        back = self._warned - self.absent
        self._warned = (self._warned | gone) - back
        notices = [(agent_faults.out_of_reach, gone), (agent_faults.back_in_reach, back)]
        return [notice(self.hosts(nodes)) for notice, nodes in notices if nodes]

    def hosts(self, nodes: Iterable[int]) -> list[str]:
        return [self._plan.members[node].host for node in sorted(nodes)]
