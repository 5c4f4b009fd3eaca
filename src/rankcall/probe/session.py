"""The probe in one process: a thread that reports progress and answers snapshots, and the last words at its end."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import sys
import time
from types import FrameType
from typing import TYPE_CHECKING, Any, Iterator

from . import backends, group_views, model_state, stacks, state, threads, training
from .exits import Exits
from .link import Link
from .time_samples import TimeSampler

if TYPE_CHECKING:
    from .abort import AbortHook
    from .recorder import Recorder

QUIET_SAMPLES = 4  # While a rank keeps moving, or keeps still, it reports at one sample in so many.
STALLED = 0.5  # Seconds without a move before DDP's reducer is asked, which a rank that runs is using.
MAX_DUMPS = 12  # Kept of each process under --keep_dumps: the latest.
LINGER = 0.3  # After Gloo's abort, for the other ranks to reach the same call, so that a majority shows.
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
        self.moves = self.samples = self.waits = self.calls = 0
        self.counts = {"steps": 0, "calls": 0}
        self.clock = 0  # When a sample first saw those counts, in milliseconds.
        self.seen: list[object] = []  # Where the samples since the last progress report found the main thread.
        self.moved_at = time.monotonic()
        self.dumps: list[str] = []
        self.told: set[str] = set()
        self.environment: object = None  # As last sent.
        self.failed = False
        self.exits = Exits(process)
        with contextlib.suppress(OSError):
            stacks.started_in = stacks.started_in or os.getcwd()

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
        view = self._view()
        with contextlib.suppress(Exception):  # The stack has unwound, so the model is in the exception's frames.
            frames = stacks.frames_of(error)
            view.update(unguarded=stacks.spawns_unguarded(frames), sharded=model_state.sharded_modules(frames))
        self._send("view", **self.exits.failure(error), **view)

    def exiting(self, status: object, frame: FrameType) -> None:
        self.exits.note(status, frame)

    def _script_ended(self) -> None:
        error = None if self.failed or self.over else self.exits.fatal()
        if error is not None:
            self.failing(error)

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
        self.exits.install(self._script_ended)
        state.answer_for_stacks(all_threads=True)

    def leaving(self) -> None:
        if self.over or not self.thread:
            return
        try:
            self._check_accelerate()
            if samples := training.flush(self.failed):
                self._send("training", samples=samples)
            if not self.failed:
                self._send("view", **{**self._view(at_exit=True), **self.exits.manner()}, leaving=True)
        finally:
            with self._reading():  # A thread that is inside torch's C++ as Python shuts down aborts the process.
                self.over = True
            self.release_abort()

    def _aborting(self, thread: str) -> None:
        from .abort import uncaught_message

        reason = ""
        with contextlib.suppress(OSError, AttributeError):  # Only libstdc++ is asked.
            reason = uncaught_message()[: stacks.LONGEST_MESSAGE]
        # conda-forge's builds of torch do not name their threads, so there only the exception tells the backend.
        backend = next((each for text in (thread, reason.lower()) for each in backends.ALL if each.name in text), None)
        if self.over or backend is None:  # Any other abort may be of a broken heap.
            return
        self.failed = True
        view = self._view()
        timeout = max((group.get("overdue", 0) for group in view.get("groups", ())), default=0)
        overrun = bool(backend.aborts_in) and (thread == backend.aborts_in or backend.aborts_with in reason)
        abort = {"backend": backend.name, "thread": thread, "overrun": overrun, "reason": reason}
        self._send("view", **view, abort={**abort, "timeout": timeout if backend.on_gpus else 0})
        if backend.aborts_in:
            time.sleep(LINGER)

    # The probe's own thread.

    def _run(self) -> None:
        # A script that blocks a signal in order to wait for it must not lose it to this thread.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _OWN_SIGNALS)
        self._send("thread", native=_thread.get_native_id(), main=self.process.main)
        said, last = None, (self.moves, self.clock)
        sampler = TimeSampler(self.process.main)
        while self.link is not None and self.link.open and not self.over:
            asked = self.link.receive(sampler.due_in())
            try:
                taken = sampler.take(wanted=bool(self.calls or training.steps()))
                waiting = self._sample(taken)
                moving, last = last != (self.moves, self.clock), (self.moves, self.clock)
                news = (moving, waiting and not moving)  # A wait begins with the first sample that sees no move.
                if news != said or self.samples % QUIET_SAMPLES == 0 or asked is not None:
                    said = news
                    self._send_progress(*news)
                if asked is not None and not self.over:
                    self._send("view", answers=asked, **self._view(), cost=time.thread_time())
            except Exception as error:
                self.complain(error)

    def _send_progress(self, moving: bool, waiting: bool) -> None:
        counts = {"moves": self.moves, "samples": self.samples, "waits": self.waits, "clock": self.clock, **self.counts}
        self.seen, found = [], {"seen": self.seen, "training": training.take(), "cost": time.thread_time()}
        self._send("progress", optional=not found["training"], moving=moving, waiting=waiting, **found, **counts)
        self._check_accelerate()

    def _sample(self, taken: tuple[object, ...] | None) -> bool:
        """Notes any move, and says whether the rank waits for others."""
        talkers, unfinished, queued, blind = {self.process.main}, False, False, False
        with self._reading() as recorder:
            if recorder is not None:
                self._notice_moves(recorder)
                talkers |= recorder.registry.talkers
                unfinished, blind = recorder.unfinished(on_gpus=False), bool(recorder.blind)
                queued = recorder.unfinished(on_gpus=True) or recorder.hides_a_call(time.monotonic() - self.moved_at)
        blocked = queued or threads.is_waiting(talkers, unfinished or blind)
        self.samples += 1
        self.waits += blocked
        counts = {"steps": training.steps(), "calls": self.calls}
        if counts != self.counts:
            self.counts, self.clock = counts, int(time.monotonic() * 1000)
        if taken:
            self.seen.append((blocked, *taken))
        return blocked or unfinished

    def _notice_moves(self, recorder: Recorder) -> None:
        moved = recorder.has_moved()
        if recorder.blind:
            moved = threads.entered_a_call({self.process.main, *recorder.registry.talkers}) or moved
        for reason in recorder.blind.values():
            self._tell("unrecorded", reason)
        if moved:
            self.moves, self.moved_at = self.moves + 1, time.monotonic()
            if not training.steps():  # The job's pace is then that of its collectives.
                self.calls = sum(recorder.sequence_numbers().values())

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

    def _view(self, at_exit: bool = False) -> dict[str, Any]:
        names = (backend.interface_variable for backend in backends.ALL)
        view: dict[str, Any] = {"interfaces": {name: os.environ[name] for name in names if name in os.environ}}
        talkers: set[int] = set()
        try:
            reading = None
            with self._reading() as recorder:
                view["stale"] = recorder is None and self.recorder is not None
                if recorder is not None:
                    if at_exit:
                        recorder.check_sight(moves=1)
                    self._notice_moves(recorder)
                    reading = recorder.read(self._frames(), self.process.main, self.world)
                    view["graphs"], talkers = recorder.registry.graphs, recorder.registry.talkers
            if reading is not None:
                view["dump"] = self._keep(reading)
                view["groups"] = group_views.views(reading)
        except Exception as error:  # A torch whose recorder we misread still has its stacks.
            self.complain(error)
        groups, frames = view.get("groups", ()), self._frames()
        calls = ((call, [at, index]) for at, group in enumerate(groups) for index, call in enumerate(group["calls"]))
        transfers = {call.pop("work"): place for call, place in calls if "work" in call}
        on_cpus = bool(groups) and all(backends.of(group["backend"]).wraps_transfers for group in groups)
        view["threads"] = threads.thread_views(frames, self.process.main, talkers, transfers, on_cpus)
        state.contained(self._read_main_thread, stacks.chain(frames.get(self.process.main)), view)
        return {**view, "moves": self.moves, "label": self.process.labels.get(self.process.main, "")}

    def _frames(self) -> dict[int, FrameType]:
        return {thread: frame for thread, frame in sys._current_frames().items() if thread != self.thread}

    def _keep(self, reading: dict[str, Any]) -> str:
        """Under --keep_dumps, stores a reading in the run folder, and returns the file's name."""
        folder = os.environ.get("RANKCALL_PROBE_DUMPS")
        if not folder:
            return ""
        import gzip
        import json

        name = f"rank{self.process.rank}-{reading['at']}.json.gz"
        try:
            os.makedirs(folder, mode=0o700, exist_ok=True)
            with open(os.path.join(folder, name), "wb") as file:
                file.write(gzip.compress(json.dumps(reading, default=str).encode(), compresslevel=1))
            self.dumps.append(name)
            if len(self.dumps) > MAX_DUMPS:
                os.unlink(os.path.join(folder, self.dumps.pop(0)))
        except OSError as error:
            self.complain(error)
        return name

    def _read_main_thread(self, frames: list[FrameType], view: dict[str, Any]) -> None:
        handled = threads.handled_error(self.process.main) or self.exits.uncaught()
        view["handling"] = stacks.describe_error(handled) if handled else None
        view["notes"] = [self.exits.dead_thread] if self.exits.dead_thread else []
        view.update(lock=stacks.awaited_lock(frames), unguarded=stacks.spawns_unguarded(frames))
        view.update(stacks.trainer_state(frames))
        with contextlib.suppress(Exception):  # A lazy module's parameters have no shape yet.
            view["model"] = stacks.wrapped_model(frames)
        with contextlib.suppress(Exception):  # It asks torch's private names.
            view["sharded"] = model_state.sharded_modules(frames)
            waits = frames and stacks.position(frames[0])[0] and time.monotonic() - self.moved_at >= STALLED
            if self.failed or waits:
                view["unused"] = model_state.unused_parameters()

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
            now: dict[str, Any] = {"variables": dict(os.environ), "arguments": [str(word) for word in sys.argv]}
            if now != self.environment:
                self.environment = now
                link.send("environment", **now)


def current() -> Session:
    """This process's session. The first call starts it."""
    session = state.process.session
    if not isinstance(session, Session):
        session = state.process.session = Session(state.process)
    return session
