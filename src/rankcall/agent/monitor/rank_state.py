"""What the agent remembers of one rank, and how that becomes a Progress and a RankView."""

import time
from collections import deque
from collections.abc import Sequence

from msgspec import Struct, structs

from rankcall.agent.monitor.messages import Failure, Peer, View
from rankcall.collect.process import processes
from rankcall.collect.process.stacks import Dump
from rankcall.model.calls import Frame
from rankcall.model.failures import Ending, Raised
from rankcall.model.ranks import Activity, Helper, Progress, RankView

SILENT = 2.0  # Seconds without a progress report after which a probe is taken to be kept from running.
MOVING_FOR = 1.2  # Seconds within which the probe of a rank that moves reports again.
EXIT_TIME = 2.8  # Seconds that a Python with torch may take from its exit handlers to its end.
HOLDS_GIL = "It gives its other threads no turn: native code holds the GIL"

# The first line that faulthandler writes for each signal.
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating": "SIGFPE",
}


class Outside(Struct, frozen=True):
    """What was seen of a rank without its probe's help, at one snapshot."""

    stack: Sequence[Frame] = ()
    helpers: Sequence[Helper] = ()
    notes: Sequence[str] = ()


class Slot:
    """A rank's place. The process that the launcher started may be a shell, and the rank one of its descendants."""

    def __init__(self, rank: int, root: int, adopted: bool) -> None:
        self.rank = rank
        self.root = root
        self.adopted = adopted  # Our own launcher started it, and tells us of its end.
        self.peer: Peer | None = None  # The first process to make a group; until then, the first to import torch.
        self.claimed = False
        self.generation = 0  # How many processes have been this rank, as in `python first.py; python second.py`.
        self.earlier_moves = 0
        self.moved_at = time.monotonic()
        self.ending: Ending | None = None
        self.crash: Dump | None = None
        self.aborted_at: float | None = None
        self.usages: deque[processes.Usage] = deque(maxlen=3)
        self.helper_usages: dict[int, processes.Usage] = {}

    @property
    def pid(self) -> int:
        return self.peer.pid if self.peer and self.peer.open else self.root

    @property
    def last(self) -> View | None:
        return self.peer.last if self.peer else None

    @property
    def waiting(self) -> bool:
        return bool(self.peer and self.peer.open and self.peer.progress.waiting and not self.last and not self.ending)

    @property
    def moving(self) -> bool:
        if self.peer is None or not (self.peer.open and self.peer.progress.moving) or self.peer.last or self.ending:
            return False
        return time.monotonic() - self.peer.heard_at < MOVING_FOR

    @property
    def silent(self) -> bool:
        return not (self.peer and self.peer.open) or time.monotonic() - self.peer.heard_at >= SILENT

    @property
    def has_left(self) -> bool:
        """Whether its Python has run to the end. `raise SystemExit(3)` looks the same until the process has exited."""
        if self.peer is None or not (self.last and self.last.leaving):
            return False
        return (
            self.ending is not None
            or self.last.status is not None
            or time.monotonic() - self.peer.heard_at >= EXIT_TIME
        )

    def is_ending(self) -> bool:
        """Whether the next moment may show how it ends. Other ranks feel a rank leave before its exit is known."""
        if self.ending or self.peer is None or (self.last and self.last.raised):
            return False
        if self.last or not self.peer.open:
            if self.last and self.last.status is not None and self.peer.pid == self.root:
                return False
            return time.monotonic() - self.peer.heard_at < SILENT
        groups = self.peer.answer.groups  # As after `finally: destroy_process_group()`.
        return bool(groups) and all(group.closed for group in groups) and time.monotonic() - self.moved_at < SILENT

    def offer(self, peer: Peer, claims: bool) -> None:
        """Makes a process the rank, unless one with a better title is."""
        taken = self.peer is not None and self.peer.open and (self.claimed or not claims)
        if self.ending or (taken and self.peer is not peer) or (self.claimed and not claims and self._died()):
            return
        if self.peer is not peer:
            self.earlier_moves += (self.peer.progress.moves if self.peer else 0) + 1
            self.peer, self.claimed, self.crash, self.moved_at = peer, False, None, time.monotonic()
            self.usages.clear()
        if claims and not self.claimed:
            self.claimed = True
            self.generation += 1

    def _died(self) -> bool:
        """Whether the rank failed inside a wrapper that went on. What the wrapper runs next must not hide that."""
        return bool(self.crash or (self.last and self.last.raised))

    def sample(self, now: float) -> processes.Usage | None:
        """The process's use of the host so far, less the probe's own."""
        usage = processes.usage(self.pid, now)
        return usage._replace(cpu=usage.cpu - self.peer.cost) if usage and self.peer else usage

    def activity(self) -> Activity:
        latest = None if self.ending else self.sample(time.monotonic())
        if latest and self.moving and not latest.stopped:
            return "working"
        return processes.activity(self.usages[0] if self.usages else None, latest) if latest else "unknown"

    def is_wedged(self) -> bool:
        """Whether it sleeps on a lock while its probe cannot run: the GIL is held, or Python has shut down."""
        if self.peer is None or not self.silent:
            return False
        is_there = self.peer.open or (self.has_left and self.peer.pid == self.root)
        return is_there and processes.waits_for_thread(self.pid) and self.activity() == "idle"

    def presumed_ending(self) -> Ending:
        """How it ended, where another launcher has its exit status."""
        fatal = self.crash.fatal if self.crash else ""
        if name := next((name for words, name in _SIGNALS.items() if words in fatal), ""):
            return Ending(signal=name)
        if self.last and self.last.raised:
            return Ending(self.last.status or 1)
        return Ending(self.last.status or 0) if self.last and self.last.leaving else Ending()

    def progress(self) -> Progress:
        stopped = bool(self.usages and self.usages[-1].stopped and not self.ending)
        if self.peer is None:
            return Progress(self.rank, gone=self.ending is not None, stopped=stopped)
        own, gone = self.peer.progress, bool(self.ending or (self.has_left and self.peer.pid == self.root))
        waited = round(time.monotonic() - self.peer.changed_at, 1) if self.waiting else 0
        moves = self.earlier_moves + own.moves
        wedged = self.is_wedged()
        pace = own.steps, own.calls, own.clock
        return Progress(self.rank, moves, self.waiting, gone, stopped, own.samples, own.waits, waited, wedged, *pace)

    def view(self, host: str, asked: int, activity: Activity, outside: Outside) -> RankView:
        answer = self.peer.answer if self.peer else View()
        told = self.last or (answer if answer.answers == asked else None)
        # A process that was killed, or that holds the GIL, says nothing; what it said before holds unless it has moved.
        unmoved = self.peer is not None and answer.answers > 0 and answer.moves == self.peer.progress.moves
        known = told or (answer if unmoved else View(interfaces=answer.interfaces))
        failure = known.failure or Failure(known.label, known.model, known.phase, known.step)
        groups = [structs.replace(group, life=f"{self.generation}.{group.life}") for group in known.groups]
        is_root = self.peer is not None and self.peer.pid == self.root
        mute = self.peer is not None and self.peer.open and self.silent and told is None
        outside_stack = outside.stack or (self.peer.held_at if self.peer and mute else ())
        holds_gil = mute and activity != "stopped" and bool(outside_stack)
        return RankView(
            rank=self.rank,
            host=host,
            ending=self.ending or (Ending(known.status) if known.status is not None and is_root else None),
            raised=self._raised(known),
            handling=known.handling if told and not told.leaving else None,
            abort=known.abort,
            dump=known.dump,
            stack=self._stack(told) or outside_stack,
            last_words=[*([self.crash.fatal] if self.crash else ()), *known.last_words],
            interfaces=known.interfaces,
            backends=sorted({group.backend for group in known.groups or answer.groups}),
            groups=groups,
            threads=told.threads if told and not told.leaving else (),
            moves=self.earlier_moves + max(known.moves, self.peer.progress.moves if self.peer else 0),
            stale=told is None or told.stale,
            leaving=self.has_left,
            status_unseen=known.leaving and known.status is None and not (self.adopted and self.ending),
            graphs=known.graphs,
            label=failure.label,
            model=failure.model,
            sharded=known.sharded,
            unused=known.unused,
            unguarded=known.unguarded,
            phase=failure.phase,
            step=failure.step,
            pid=self.pid,
            activity=activity,
            still=time.monotonic() - self.moved_at,
            helpers=outside.helpers,
            notes=[*known.notes, *outside.notes, *([HOLDS_GIL] if holds_gil else ())],
        )

    def _raised(self, known: View) -> Raised | None:
        """Where the script's own exception hook may have exited with 0, the exit status decides."""
        if known.leaving and known.handling and self.ending and self.ending.status:
            return known.raised or known.handling
        return known.raised

    def _stack(self, told: View | None) -> Sequence[Frame]:
        if self.crash:  # A thread of Gloo or NCCL runs no Python: the main thread then shows what it was doing.
            main = self.crash.main(self.peer.thread.main if self.peer else 0)
            return self.crash.threads.get(self.crash.current or -1) or main
        if told is None:
            return ()
        if told.raised:
            return told.raised.stack
        return told.stack if told.leaving or not told.threads else told.threads[0].stack
