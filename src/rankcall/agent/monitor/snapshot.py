"""One look at this node's ranks: their probes' answers and an outsider's view, put together within a second."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from msgspec import structs

from rankcall.agent.monitor.messages import Peer
from rankcall.agent.monitor.process_view import StackFiles, lock_notes, observe, within
from rankcall.agent.monitor.rank_state import Outside, Slot
from rankcall.agent.monitor.redact import Redactor
from rankcall.model.ranks import RankView

ANSWER_TIME = 0.65  # Seconds for a probe to answer,
LOCK_TIME = 0.1  # for following file locks,
SNAPSHOT_TIME = 0.95  # and for all of it, with the reading of source lines.


class Snapshotter:
    def __init__(self, host: str, slots: Mapping[int, Slot], files: StackFiles, redactor: Redactor) -> None:
        self.host, self.slots, self.files, self.redactor = host, slots, files, redactor
        self.heard = asyncio.Event()  # The hub sets it at any news of a rank.
        self._asked = 0
        self._turn = asyncio.Lock()

    async def snapshot(self) -> list[RankView]:
        began = time.monotonic()
        async with self._turn:  # A snapshot that had to wait for another has that much less time.
            views = await self._gather(max(0.1, began + ANSWER_TIME - time.monotonic()))
        left = max(0.1, began + SNAPSHOT_TIME - time.monotonic())
        prepared = await within(left, lambda: [self.redactor.prepare(view, with_source=True) for view in views])
        return prepared or [self.redactor.prepare(view, with_source=False) for view in views]

    async def _gather(self, seconds: float) -> list[RankView]:
        self._asked += 1
        slots = [(slot, slot.activity()) for _, slot in sorted(self.slots.items())]
        asked = [slot.peer for slot, activity in slots if slot.peer and activity != "stopped" and not slot.last]
        for peer in asked:
            peer.ask(self._asked)
        answers = asyncio.create_task(self._await_answers(asked, seconds))
        free = [(slot, doing) for slot, doing in slots if not slot.ending and (slot.silent or not slot.waiting)]
        seen = (await within(seconds, lambda: observe(free, self.files)) if free else None) or {}
        await answers
        outside = (await within(LOCK_TIME, lambda: self._follow_locks(seen)) if seen else None) or seen
        for slot, _ in slots:
            self.files.read_crash(slot)
        return [slot.view(self.host, self._asked, doing, outside.get(slot.rank, Outside())) for slot, doing in slots]

    async def _await_answers(self, peers: list[Peer], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with contextlib.suppress(asyncio.TimeoutError):
            while any(map(self._owes_answer, peers)) or any(slot.is_ending() for slot in self.slots.values()):
                self.heard.clear()
                await asyncio.wait_for(self.heard.wait(), deadline - time.monotonic())

    def _owes_answer(self, peer: Peer) -> bool:
        return peer.open and not peer.last and peer.answer.answers != self._asked

    def _follow_locks(self, outside: dict[int, Outside]) -> dict[int, Outside]:
        slots = list(self.slots.values())
        ranks_by_pid = {slot.pid: slot.rank for slot in slots}
        followed = dict(outside)
        for slot in slots:
            if seen := outside.get(slot.rank):
                polled = slot.peer.answer.lock if slot.peer else ""
                followed[slot.rank] = structs.replace(seen, notes=lock_notes(slot, seen.helpers, polled, ranks_by_pid))
        return followed
