"""The probe at work in one process: a thread that sends pulses and answers snapshots, and the process's last words."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import time
from types import FrameType
from typing import TYPE_CHECKING, Any, Iterator

from . import model_state, stacks, state, threads, training
from .exits import Exits
from .link import Link

if TYPE_CHECKING:
    from .abort import AbortHook
    from .recorder import Recorder

PERIOD = 0.2  # Mean seconds between samples.
QUIET_SAMPLES = 4  # While nothing changes, only one sample in so many is sent.
SETTLED = 0.2  # An entry's `retired` lags the counters, so only entries read this long after a move are reused.
LINGER = 0.3  # After Gloo's abort, for the other ranks to reach the same call, so that a majority shows.
_GOLDEN = 0.6180339887  # Spreads the samples, so that they cannot keep step with the job, and leaves `random` alone.
_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_OWN_SIGNALS = {state.STACK_SIGNAL, signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class Session:
    def __init__(self, process: state.Process) -> None:
        self.process = process
        self.world = int(os.environ["WORLD_SIZE"]) if os.environ.get("WORLD_SIZE", "").isdigit() else 0
        self.link: Link | None = None
        self.recorder: Recorder | None = None
        self.abort: AbortHook | None = None
        self.thread = 0
        self.over = False
        self.progress: object = None
        self.moves = self.samples = self.waits = 0
        self.seen: list[object] = []  # Where the samples since the last pulse found the main thread.
        self.moved_at = time.monotonic()
        self.cached: tuple[int, Any] = (-1, None)
        self.told: set[str] = set()
        self.environment: object = None  # As last sent.
        self.failed = False
        self.exits = Exits(process)

    # Called in the rank's own threads.

    def importing_torch(self) -> None:
        self._send("torch")
        self._watch()

    def joining(self, rank: int, world: int) -> bool:
        """Notes that the default group is being made, and says whether it is the job that the launcher started."""
        from .abort import AbortHook
        from .groups import registry
        from .recorder import Recorder

        if self.process.rank is None:  # As under mpirun or torch.multiprocessing.spawn.
            self.process.rank, self.world = rank, world
        if self.process.stack_file < 0:
            state.contained(state.open_stack_file)
        ours = (rank, world) == (self.process.rank, self.world)
        self._send("member", ours=ours)
        if self.recorder is None:
            self.recorder = Recorder(sys.modules["torch"], registry)
            self.abort = AbortHook(self._aborting)
            state.contained(self.abort.arm)
        self._watch()
        return ours

    def floors(self) -> dict[str, int]:
        with self._reading() as recorder:
            return recorder.floors() if recorder else {}

    def recorded(self) -> list[list[dict[str, Any]]] | None:
        """For the training checks: each recorder's entries, or None if some of the rank's traffic has none."""
        with self._reading() as recorder:
            return recorder.all_entries() if recorder else None

    def failing(self, error: BaseException) -> None:
        self.failed = True
        self._send("view", **self.exits.failure(error), **self._view(last=True))

    def complain(self, error: Exception) -> None:
        with contextlib.suppress(Exception):
            self._tell("trouble", stacks.headline(error)[:300])

    def release_abort(self) -> None:
        if self.abort is not None:
            self.abort.release()

    def disown(self) -> None:
        """In a forked child, which has the parent's socket and handlers but not its thread."""
        self.over = True
        self.release_abort()
        if self.link is not None:
            self.link.close()

    def _watch(self) -> None:
        if self.thread or self.link is None or not self.link.open:
            return
        # Unknown to `threading`, so that the script neither counts nor joins it.
        self.thread = _thread.start_new_thread(state.contained, (self._run,))
        self.exits.install()
        state.answer_for_stacks(all_threads=True)

    def leaving(self) -> None:
        if self.over or not self.thread:
            return
        try:
            self._check_accelerate()
            self._send_samples(training.flush(self.failed))
            if not self.failed:
                self._send("view", **self._view(last=True), leaving=True, **self.exits.manner())
        finally:
            with self._reading():  # A thread that is inside torch's C++ as Python shuts down aborts the process.
                self.over = True
            self.release_abort()

    def _aborting(self, thread: str) -> None:
        if self.over or not ("gloo" in thread or "nccl" in thread):  # Any other abort may be of a broken heap.
            return
        view = self._view(last=True)
        words = f"SIGABRT came from the thread {thread}"
        if "nccl" in thread and self.recorder is not None and self.recorder.overdue:
            words += f", after an NCCL collective timeout of {self.recorder.overdue / 1000:g} s"
        self._send("view", **view, last_words=[words])
        if "gloo" in thread:
            time.sleep(LINGER)

    # The probe's own thread.

    def _run(self) -> None:
        # A script that blocks a signal in order to wait for it must not lose it to this thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _OWN_SIGNALS)
        self._send("thread", native=_thread.get_native_id(), main=self.process.main)
        said: object = None
        while self.link is not None and self.link.open and not self.over:
            asked = self.link.receive(PERIOD * (0.5 + self.samples * _GOLDEN % 1))
            try:
                self._send_samples(training.take())
                waiting = self._sample()
                news = (self.moves, waiting, training.steps())
                if news != said or self.samples % QUIET_SAMPLES == 0 or asked is not None:
                    said = news
                    self._pulse(waiting)
                if asked is not None and not self.over:
                    self._send("view", answers=asked, **self._view(last=False), cost=time.thread_time())
            except Exception as error:
                self.complain(error)

    def _pulse(self, waiting: bool) -> None:
        counts = {"moves": self.moves, "samples": self.samples, "waits": self.waits, "steps": training.steps()}
        seen, self.seen = self.seen, []
        self._send("progress", timeout=0, waiting=waiting, cost=time.thread_time(), seen=seen, **counts)
        self._check_accelerate()

    def _sample(self) -> bool:
        talkers, unfinished, queued = {self.process.main}, False, False
        with self._reading() as recorder:
            if recorder is not None:
                self._notice_moves(recorder)
                talkers |= recorder.registry.talkers
                unfinished, queued = bool(recorder.unfinished("gloo")), bool(recorder.unfinished("nccl"))
                unfinished = unfinished or bool(recorder.unrecorded)
        blocked = queued or threads.is_waiting(talkers, unfinished)
        self.samples += 1
        self.waits += blocked
        if training.steps():
            self.seen.append((blocked, stacks.lines_by_file(sys._current_frames().get(self.process.main))))
        return blocked or (unfinished and self.recorder is not None and not self.recorder.unrecorded)

    def _notice_moves(self, recorder: Recorder) -> None:
        recorder.discover()
        for reason in recorder.unrecorded.values():
            self._tell("unrecorded", reason)
        progress = (recorder.progress(), recorder.registry.events)
        if progress != self.progress:
            self.progress, self.moves, self.moved_at = progress, self.moves + 1, time.monotonic()

    def _check_accelerate(self) -> None:
        theirs = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
        if self.world > 1 and theirs is not None and theirs._shared_state.get("num_processes") == 1:
            self._tell("alone", str(self.world))

    # Any thread.

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Recorder | None]:
        """The recorder, unless there is none yet or another thread is stuck in it."""
        recorder = self.recorder
        if recorder is None or not recorder.registry.torch_lock.acquire(timeout=1):
            yield None
            return
        try:
            yield None if self.over else recorder
        finally:
            recorder.registry.torch_lock.release()

    def _view(self, last: bool) -> dict[str, Any]:
        view: dict[str, Any] = {"interfaces": {name: os.environ[name] for name in _INTERFACES if name in os.environ}}
        talkers: set[int] = set()
        transfers: dict[int, list[int]] = {}
        try:
            with self._reading() as recorder:
                view["stale"] = recorder is None and self.recorder is not None
                if recorder is not None:
                    view["groups"], transfers = recorder.groups(self._entries(recorder, last))
                    view["graphs"], talkers = recorder.registry.graphs, recorder.registry.talkers
        except Exception as error:  # A torch whose recorder we misread still has its stacks.
            self.complain(error)
        frames = sys._current_frames()
        frames.pop(self.thread, None)
        on_gloo = {group["backend"] for group in view.get("groups", ())} == {"gloo"}
        view["threads"] = threads.thread_views(frames, self.process.main, talkers, transfers, on_gloo)
        state.contained(self._read_main_thread, stacks.chain(frames.get(self.process.main)), view)
        return {**view, "moves": self.moves, "label": self.process.labels.get(self.process.main, "")}

    def _entries(self, recorder: Recorder, last: bool) -> Any:
        self._notice_moves(recorder)
        moves, recorded = self.cached
        if moves != self.moves or last:
            recorded = recorder.read(last)
            settled = time.monotonic() - self.moved_at >= SETTLED and not recorder.registry.captures
            self.cached = (self.moves, recorded) if settled else (-1, None)
        return recorded

    def _read_main_thread(self, frames: list[FrameType], view: dict[str, Any]) -> None:
        handled = threads.handled_error(self.process.main)
        notes = [self.exits.dead_thread, f"It is handling {stacks.headline(handled)[:200]}" if handled else ""]
        view.update(notes=list(filter(None, notes)), lock=stacks.awaited_lock(frames), **stacks.trainer_state(frames))
        with contextlib.suppress(Exception):  # A lazy module's parameters have no shape yet.
            view["model"] = stacks.wrapped_model(frames)
        with contextlib.suppress(Exception):  # It asks torch's private names.
            view["module"] = model_state.running_module(frames)
            if self.failed or (frames and stacks.position(frames[0])[0]):
                view["unused"] = model_state.unused_parameters()

    def _send_samples(self, samples: list[dict[str, Any]]) -> None:
        if samples:
            self._send("training", samples=samples)

    def _tell(self, what: str, detail: str) -> None:
        if what not in self.told:
            self.told.add(what)
            self._send("note", what=what, detail=detail)

    def _send(self, kind: str, **fields: Any) -> None:
        if self.link is None and self.process.rank is not None:
            self.link = Link(f"{state.FOLDER}/socket")
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
            identity: dict[str, Any] = {"pid": os.getpid(), "rank": self.process.rank, "world": self.world}
            identity["port"] = os.environ.get("MASTER_PORT", "")
            self.link.send("hello", attempt=int(attempt) if attempt.isdigit() else 0, **identity)
        if self.link is not None:
            if kind in ("view", "note"):
                self._send_environment(self.link)
            self.link.send(kind, **fields)

    def _send_environment(self, link: Link) -> None:
        """Goes before any text of the script's, so that the agent can hide a secret that the script has set."""
        with contextlib.suppress(Exception):  # Another thread may be changing them.
            now = {"variables": dict(os.environ), "arguments": [str(word) for word in sys.argv]}
            if now != self.environment:
                self.environment = now
                link.send("environment", **now)


def current() -> Session:
    """This process's session. The first call starts it."""
    session = state.process.session
    if not isinstance(session, Session):
        session = state.process.session = Session(state.process)
    return session
