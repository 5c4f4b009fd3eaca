"""The agent's end of the probes: it loads them into the ranks, hears their progress and asks them for a snapshot."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from rankcall.agent.monitor import messages
from rankcall.agent.monitor.identify import RankListener, RankRegistry
from rankcall.agent.monitor.messages import Peer
from rankcall.agent.monitor.process_view import StackFiles, within
from rankcall.agent.monitor.rank_state import Slot
from rankcall.agent.monitor.redact import Redactor
from rankcall.agent.monitor.server import ProbeServer
from rankcall.agent.monitor.snapshot import Snapshotter
from rankcall.agent.tempdir import private_folder
from rankcall.agent.time_profile import TimeProfile
from rankcall.agent.training_samples import SampleQueue
from rankcall.collect.process import processes
from rankcall.diagnose import probe_faults
from rankcall.model.failures import Ending
from rankcall.model.finding import Finding
from rankcall.model.ranks import Progress, RankView
from rankcall.model.request import Options
from rankcall.model.training import Sample
from rankcall.wire.background import Timer, next_multiple

BOOT = str(Path(__file__).parents[2] / "probe" / "boot")
DUMPS = "dumps"  # The subfolder that --keep_dumps fills.
PRINTING_TIME = 0.1  # torch holds back a traceback until our hook has returned.
UPKEEP_PERIOD = 0.5
SWEEP_EVERY = 20  # Periods.
ABORT_TIME = 3.0  # Seconds that the probe's last word may delay an abort.


class ProbeListener(RankListener, Protocol):
    def torch_imported(self) -> None:
        """A rank begins to import torch. It is called once."""

    def rank_raised(self, rank: int) -> None:
        """The process that the launcher started has an uncaught exception in its main thread, so it will fail."""

    def notice(self, finding: Finding) -> None:
        """A warning or a note. Each comes once."""


class ProbeHub:
    """Serves one attempt or, under `watch`, each attempt of the other launcher in turn."""

    def __init__(self, host: str, options: Options, listener: ProbeListener, own_folder: Path | None = None) -> None:
        """`own_folder` is this node's part of the run folder."""
        self._own_folder = own_folder
        self.host = host
        self.options = options
        self.listener = listener
        self.folder: Path | None = None  # None until opened, and where no folder can be made.
        self._undo = contextlib.ExitStack()
        self._files = StackFiles()
        self._registry = RankRegistry(listener)
        self._slots = self._registry.slots
        self._redactor = Redactor()
        self.profile = TimeProfile(self._redactor)
        self.standstill = Timer()  # Rung when a rank no longer moves.
        self._snapshotter = Snapshotter(host, self._slots, self._files, self._redactor)
        self._server = ProbeServer(self._handle, self._snapshotter.heard)
        self._samples = SampleQueue(self._redactor.redact)
        self._told: set[object] = set()
        self._upkeep: asyncio.Task[None] | None = None

    async def open(self) -> None:
        self._redactor.hide(os.environ)
        self._upkeep = asyncio.create_task(self._keep_up())
        if self.options.no_probe:
            if self.options.collective_timeout:
                self._notice(probe_faults.timeout_needs_probe())
            return
        try:
            self.folder = self._undo.enter_context(private_folder())
            self._files.folder = self.folder
            self._server.open(self.folder / "socket")
        except OSError as error:
            self._notice(probe_faults.unwatched(self.host, f"The probe's socket could not be made: {error}"))

    async def close(self) -> None:
        if self._upkeep:
            self._upkeep.cancel()
        self._server.close()
        if self.folder:
            self._files.sweep(())
        self._undo.close()

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        """`env`, with what loads the probe."""
        self._redactor.hide(env)
        if not self._server.is_open:
            return dict(env)
        # An empty entry would stand for the working folder, so our folder twice stands for an empty variable.
        path = BOOT + os.pathsep + (env["PYTHONPATH"] or BOOT) if "PYTHONPATH" in env else BOOT
        ours = {"PYTHONPATH": path, "RANKCALL_PROBE": str(self.folder)}
        if self.options.keep_dumps and self._own_folder:
            ours["RANKCALL_PROBE_DUMPS"] = str(self._own_folder / DUMPS)
        if self.options.collective_timeout:
            ours["RANKCALL_PROBE_TIMEOUT"] = str(self.options.collective_timeout)
        if self.options.policy.ignore:
            ours["RANKCALL_PROBE_IGNORE"] = ",".join(sorted(self.options.policy.ignore))
        return {**env, **ours}

    def adopt(self, rank: int, pid: int) -> None:
        """`pid` is the process that our launcher has started for this rank."""
        self._registry.adopt(rank, pid)

    def ended(self, rank: int, ending: Ending) -> None:
        self._server.drain()
        if slot := self._slots.get(rank):
            self._files.read_crash(slot)
            slot.ending = ending
        self.standstill.ring()
        self._snapshotter.heard.set()

    def pids(self) -> dict[int, int]:
        """The process of each live rank."""
        return {slot.rank: slot.pid for slot in self._registry.live()}

    def progress(self) -> list[Progress]:
        return [slot.progress() for slot in self._slots.values()]

    def is_moving(self) -> bool:
        """Whether every rank keeps issuing calls or taking steps. Such ranks need little attention."""
        return bool(self._slots) and all(slot.moving for slot in self._slots.values())

    def samples(self) -> list[Sample]:
        """What the training checks have sent since the last call."""
        return self._samples.take()

    async def snapshot(self) -> list[RankView]:
        """All that is known of each local rank, within a second."""
        self._server.drain()
        return await self._snapshotter.snapshot()

    # Hearing the probes.

    def _handle(self, peer: Peer, message: messages.Message) -> None:
        if isinstance(message, messages.Hello):
            self._check_roots()  # Under `watch` it may be the first of a new attempt.
            self._registry.greet(peer, message)
        if isinstance(message, messages.Environment):
            self._redactor.hide(message.variables, message.arguments)
        if not (slot := self._slots.get(peer.rank)):
            return
        match message:
            case messages.Progress():
                if peer is slot.peer and message.moves != peer.progress.moves:
                    slot.moved_at = time.monotonic()
                if (message.moves, message.waiting) != (peer.progress.moves, peer.progress.waiting):
                    peer.changed_at = time.monotonic()
                peer.progress, peer.cost = message, message.cost
                self._samples.add(slot.rank, message.training if peer is slot.peer else ())
                self.profile.add(slot.rank, message.seen if peer is slot.peer else ())
            case messages.Torch() if "torch" not in self._told:
                self._told.add("torch")
                self.listener.torch_imported()
            case messages.Thread():
                peer.thread = message
            case messages.Member(ours=True):
                slot.offer(peer, claims=True)
            case messages.Training() if peer is slot.peer:
                self._samples.add(slot.rank, message.samples)
            case messages.Note() if peer is slot.peer:
                self._note(message)
            case messages.View() if message.answers:
                peer.answer, peer.cost = message, message.cost
            case messages.View() if not (peer.last and peer.last.raised):
                peer.last = message
                if message.raised and peer.pid == slot.root:
                    asyncio.get_running_loop().call_later(PRINTING_TIME, self._raised, slot)
        if peer is slot.peer and not slot.moving:
            self.standstill.ring()

    def _raised(self, slot: Slot) -> None:
        if self._server.is_open and not slot.ending:
            self.listener.rank_raised(slot.rank)

    def _note(self, note: messages.Note) -> None:
        detail = self._redactor.redact(note.detail)
        if note.what == "trouble":
            self._notice(probe_faults.unwatched(self.host, f"The probe met an error: {detail}"))
        else:
            self._notice(probe_faults.each_alone(detail) if note.what == "alone" else probe_faults.stacks_only(detail))

    def _notice(self, finding: Finding) -> None:
        if finding.key not in self._told:
            self._told.add(finding.key)
            self.listener.notice(finding)

    # Watching from outside.

    async def _keep_up(self) -> None:
        periods = 0
        while True:
            await next_multiple(UPKEEP_PERIOD)
            periods += 1
            for slot in self._registry.live():
                if slot.moving:
                    slot.usages.clear()
                else:
                    self._sample(slot)
            if periods % SWEEP_EVERY == 0 and self._server.is_open:
                self._files.sweep(self.pids().values())
                await self._check_loaded()

    def _sample(self, slot: Slot) -> None:
        now = time.monotonic()
        if usage := slot.sample(now):
            slot.usages.append(usage)
        elif not slot.adopted:
            self._server.drain()
            self._check_roots()
        if slot.peer and (slot.silent or slot.last):
            self._files.read_crash(slot)
        if slot.crash and slot.peer and slot.peer.open and slot.claimed and "Abort" in slot.crash.fatal:
            slot.aborted_at = slot.aborted_at or now
            if now - slot.aborted_at >= ABORT_TIME:
                with contextlib.suppress(OSError):
                    os.kill(slot.peer.pid, signal.SIGABRT)

    def _check_roots(self) -> None:
        """Under `watch`: finds the ranks that have ended."""
        for slot in self._registry.live():
            if not slot.adopted and not slot.ending and processes.usage(slot.root, 0) is None:
                if slot.peer:
                    self._server.hear(slot.peer)
                self._files.read_crash(slot)
                slot.ending = slot.presumed_ending()
                self._snapshotter.heard.set()
                self.listener.rank_vanished(slot.rank)

    async def _check_loaded(self) -> None:
        """Python skips `sitecustomize` in silence under -I, -S and -E."""
        mute = {slot.rank: slot.root for slot in self._registry.live() if not slot.peer}
        if mute and "unloaded" not in self._told:
            ranks = await within(1, lambda: _with_torch(mute)) or []
            self._server.drain()
            if unloaded := [rank for rank in ranks if rank in self._slots and not self._slots[rank].peer]:
                self._told.add("unloaded")
                self._notice(probe_faults.not_loaded(self.host, unloaded[0]))


def _with_torch(roots: Mapping[int, int]) -> list[int]:
    children = processes.children_by_parent()
    families = {rank: [root, *processes.descendants(root, children)] for rank, root in roots.items()}
    return [
        rank for rank, pids in families.items() if any(processes.has_loaded(pid, "libtorch_python") for pid in pids)
    ]
