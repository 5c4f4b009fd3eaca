"""The agent's end of the probes: it loads them into the ranks, hears their pulses and asks them for a look."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from rankcall.agent import probe_messages as messages
from rankcall.agent.private_folder import private_folder
from rankcall.agent.probe_looks import Looker
from rankcall.agent.probe_messages import Peer
from rankcall.agent.probe_outside import StackFiles, within
from rankcall.agent.probe_slots import Slot
from rankcall.agent.probe_text import Polisher
from rankcall.collect import process
from rankcall.diagnose import probe_notes
from rankcall.model.finding import Finding
from rankcall.model.ranks import Ending, Pulse, RankView
from rankcall.model.request import Options

BOOT = str(Path(__file__).parent.parent / "probe" / "boot")
PRINTING_TIME = 0.1  # torch holds back a traceback until our hook has returned.
UPKEEP_PERIOD = 0.5
SWEEP_EVERY = 20  # Periods.
ABORT_TIME = 3.0  # Seconds that the probe's last word may delay an abort.


class ProbeListener(Protocol):
    def torch_imported(self) -> None:
        """A rank begins to import torch. It is called once."""

    def rank_raised(self, rank: int) -> None:
        """The process that the launcher started has an uncaught exception in its main thread, so it will fail."""

    def notice(self, finding: Finding) -> None:
        """A warning or a note. Each comes once."""

    def rank_appeared(self, rank: int, world: int, attempt: int) -> None:
        """A rank that was not adopted has made itself known."""

    def rank_vanished(self, rank: int) -> None:
        """Such a rank has ended. Its evidence stays until ranks of a new attempt appear."""


class ProbeHub:
    """Serves one attempt or, under `watch`, each attempt of the other launcher in turn."""

    def __init__(self, host: str, options: Options, listener: ProbeListener) -> None:
        self.host = host
        self.options = options
        self.listener = listener
        self.folder: Path | None = None  # None until opened, and where no folder can be made.
        self._undo = contextlib.ExitStack()
        self._files = StackFiles()
        self._server: socket.socket | None = None
        self._peers: set[Peer] = set()
        self._slots: dict[int, Slot] = {}
        self._job = (0, "")  # Under `watch`: the attempt, and the port that its ranks meet on.
        self._polisher = Polisher()
        self._looker = Looker(host, self._slots, self._files, self._polisher)
        self._told: set[object] = set()
        self._upkeep: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._polisher.hide(os.environ)
        self._upkeep = asyncio.create_task(self._keep_up())
        if self.options.no_probe:
            if self.options.collective_timeout:
                self._notice(probe_notes.timeout_needs_probe())
            return
        try:
            self.folder = self._undo.enter_context(private_folder())
            self._files.folder = self.folder
            self._server = socket.create_server(str(self.folder / "socket"), family=socket.AF_UNIX, backlog=1024)
        except OSError as error:
            self._notice(probe_notes.unwatched(self.host, f"The probe's socket could not be made: {error}"))
            return
        self._server.setblocking(False)
        asyncio.get_running_loop().add_reader(self._server, self._accept)

    async def close(self) -> None:
        for task in filter(None, [self._upkeep, self._looker.ras_query]):
            task.cancel()
        self._drain()
        for peer in list(self._peers):
            self._drop(peer)
        if self._server:
            asyncio.get_running_loop().remove_reader(self._server)
            self._server.close()
            self._server = None
        if self.folder:
            self._files.sweep(())
        self._undo.close()

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """`env`, with what loads the probe."""
        self._polisher.hide(env)
        self._looker.environ = env
        if self._server is None:
            return dict(env)
        path = env.get("PYTHONPATH")  # An empty entry would stand for the working folder.
        ours = {"PYTHONPATH": BOOT + os.pathsep + path if path else BOOT, "RANKCALL_PROBE": str(self.folder)}
        if self.options.collective_timeout:
            ours["RANKCALL_PROBE_TIMEOUT"] = str(self.options.collective_timeout)
        return {**env, **ours}

    def adopt(self, rank: int, pid: int) -> None:
        """`pid` is the process that our launcher has started for this rank."""
        slot = self._slots.setdefault(rank, Slot(rank, pid, adopted=True))  # Its probe may have spoken first.
        slot.root, slot.adopted = pid, True

    def ended(self, rank: int, ending: Ending) -> None:
        self._drain()
        if slot := self._slots.get(rank):
            self._files.read_crash(slot)
            slot.ending = ending
        self._looker.heard.set()

    def pids(self) -> dict[int, int]:
        """The process of each live rank."""
        return {rank: slot.pid for rank, slot in self._slots.items() if not slot.ending}

    def pulses(self) -> list[Pulse]:
        return [slot.pulse() for slot in self._slots.values()]

    async def look(self) -> list[RankView]:
        """All that is known of each local rank, within a second."""
        self._drain()
        return await self._looker.look()

    # Hearing the probes.

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while self._server:
                peer = Peer(self._server.accept()[0])
                self._peers.add(peer)
                asyncio.get_running_loop().add_reader(peer.connection, self._hear, peer)

    def _drain(self) -> None:
        """Reads all that is waiting, so that a rank's last words are known by the time that its exit is."""
        self._accept()
        for peer in list(self._peers):
            self._hear(peer)

    def _hear(self, peer: Peer) -> None:
        for message in peer.receive():
            self._handle(peer, message)
        if not peer.open:
            self._drop(peer)
        self._looker.heard.set()

    def _drop(self, peer: Peer) -> None:
        if peer in self._peers:
            peer.open = False
            self._peers.remove(peer)
            asyncio.get_running_loop().remove_reader(peer.connection)
            peer.connection.close()

    def _handle(self, peer: Peer, message: messages.Message) -> None:
        if isinstance(message, messages.Hello):
            self._greet(peer, message)
        if not (slot := self._slots.get(peer.rank)):
            return
        match message:
            case messages.Pulse():
                if peer is slot.peer and message.moves != peer.pulse.moves:
                    slot.moved_at = time.monotonic()
                if (message.moves, message.waiting) != (peer.pulse.moves, peer.pulse.waiting):
                    peer.changed_at = time.monotonic()
                peer.pulse, peer.cost = message, message.cost
            case messages.Torch() if "torch" not in self._told:
                self._told.add("torch")
                self.listener.torch_imported()
            case messages.Thread():
                peer.thread = message
            case messages.Member(ours=True):
                slot.offer(peer, claims=True)
            case messages.Note() if peer is slot.peer:
                self._note(message)
            case messages.View() if message.answers:
                peer.answer, peer.cost = message, message.cost
            case messages.View() if not (peer.last and peer.last.raised):
                peer.last = message
                if message.raised and peer.pid == slot.root:
                    asyncio.get_running_loop().call_later(PRINTING_TIME, self._raised, slot)

    def _raised(self, slot: Slot) -> None:
        if self._server and not slot.ending:
            self.listener.rank_raised(slot.rank)

    def _greet(self, peer: Peer, hello: messages.Hello) -> None:
        peer.greeted(hello)
        slot = self._slots.get(hello.rank)
        if not any(other.adopted for other in self._slots.values()):
            slot = self._discover(peer, hello)
        elif slot and not {peer.pid, *process.ancestors(peer.pid)}.isdisjoint(self._roots(slot)):
            slot = None  # It descends from another rank, which gave it a RANK of its own.
        if slot:
            slot.offer(peer, claims=False)
        else:
            peer.rank = -1

    def _roots(self, but: Slot) -> set[int]:
        return {slot.root for slot in self._slots.values() if slot is not but and not slot.ending}

    def _discover(self, peer: Peer, hello: messages.Hello) -> Slot | None:
        """Under `watch`: the slot of a process, which may be the first sign of a rank or of a new attempt."""
        self._check_roots()
        slot = self._slots.get(hello.rank)
        live = {other.root: other for other in self._slots.values() if not other.ending}
        family = [live[pid] for pid in (peer.pid, *process.ancestors(peer.pid)) if pid in live]
        if family:
            return slot if family[0] is slot else None
        if hello.attempt > self._job[0] or not live:
            same_job = (hello.attempt, hello.port) == self._job and slot is None
            for rank in [] if same_job else list(self._slots):
                if not self._slots.pop(rank).ending:
                    self.listener.rank_vanished(rank)
        elif (hello.attempt, hello.port) != self._job or slot:
            return None  # A second job that runs beside the first: their collectives must not be compared.
        self._job = (hello.attempt, hello.port)
        root = process.outermost_with(peer.pid, ["RANK", "LOCAL_RANK"])
        slot = self._slots[hello.rank] = Slot(hello.rank, root, adopted=False)
        self.listener.rank_appeared(hello.rank, hello.world, hello.attempt)
        return slot

    def _note(self, note: messages.Note) -> None:
        detail = self._polisher.redact(note.detail)
        if note.what == "trouble":
            self._notice(probe_notes.unwatched(self.host, f"The probe met an error: {detail}"))
        else:
            self._notice(probe_notes.each_alone(detail) if note.what == "alone" else probe_notes.stacks_only(detail))

    def _notice(self, finding: Finding) -> None:
        if finding.key not in self._told:
            self._told.add(finding.key)
            self.listener.notice(finding)

    # Watching from outside.

    async def _keep_up(self) -> None:
        periods = 0
        while True:
            await asyncio.sleep(UPKEEP_PERIOD)
            periods += 1
            for slot in list(self._slots.values()):
                if not slot.ending:
                    self._sample(slot)
            if periods % SWEEP_EVERY == 0 and self._server:
                self._files.sweep({slot.pid for slot in self._slots.values() if not slot.ending})
                await self._check_loaded()

    def _sample(self, slot: Slot) -> None:
        now = time.monotonic()
        if usage := slot.sample(now):
            slot.usages.append(usage)
        elif not slot.adopted:
            self._drain()
            self._check_roots()
        if slot.peer and (slot.silent or slot.last):
            self._files.read_crash(slot)
        if slot.crash and slot.peer and slot.peer.open and slot.claimed and "Abort" in slot.crash.fatal:
            slot.aborted_at = slot.aborted_at or now
            if now - slot.aborted_at >= ABORT_TIME:
                with contextlib.suppress(OSError):
                    os.kill(slot.peer.pid, signal.SIGABRT)

    def _check_roots(self) -> None:
        for slot in list(self._slots.values()):
            if not slot.adopted and not slot.ending and process.usage(slot.root, 0) is None:
                if slot.peer:
                    self._hear(slot.peer)
                self._files.read_crash(slot)
                slot.ending = slot.presumed_ending()
                self._looker.heard.set()
                self.listener.rank_vanished(slot.rank)

    async def _check_loaded(self) -> None:
        """Python skips `sitecustomize` in silence under -I, -S and -E."""
        mute = {slot.rank: slot.root for slot in self._slots.values() if not slot.peer and not slot.ending}
        if mute and "unloaded" not in self._told:
            ranks = await within(1, lambda: _with_torch(mute)) or []
            self._drain()
            if rank := [rank for rank in ranks if rank in self._slots and not self._slots[rank].peer]:
                self._told.add("unloaded")
                self._notice(probe_notes.not_loaded(self.host, rank[0]))


def _with_torch(roots: Mapping[int, int]) -> list[int]:
    children = process.children_by_parent()
    families = {rank: [root, *process.descendants(root, children)] for rank, root in roots.items()}
    return [rank for rank, pids in families.items() if any(process.has_loaded(pid, "libtorch_python") for pid in pids)]
