"""The lines that a probe sends to its agent, and the agent's end of one probe's socket."""

import contextlib
import socket
import struct
import time
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec import Struct, field

from rankcall.agent.time_profile import Seen
from rankcall.model.calls import Frame, GroupView, ModelShape, ThreadView
from rankcall.model.failures import Raised
from rankcall.model.ranks import Abort
from rankcall.model.training import Sample

LONGEST_LINE = 16 << 20


class Message(Struct, frozen=True, tag_field="kind", tag=str.lower):
    pass


class Hello(Message, frozen=True):
    pid: int
    rank: int
    world: int
    attempt: int
    port: str


class Environment(Message, frozen=True):
    """What the process's secrets can be told from. The script may have added to both. It never leaves the agent."""

    variables: Mapping[str, str]
    arguments: Sequence[str]


class Torch(Message, frozen=True):
    """The process begins to import torch."""


class Thread(Message, frozen=True):
    """The probe's thread has started."""

    native: int
    main: int


class Member(Message, frozen=True):
    """The process is making a default group."""

    ours: bool  # With the rank and world size that its launcher gave it.


class Progress(Message, frozen=True):
    moves: int = 0
    moving: bool = False  # The latest sample saw a new call or step.
    waiting: bool = False
    samples: int = 0
    waits: int = 0
    cost: float = 0  # CPU seconds that the probe's thread has used.
    steps: int = 0
    calls: int = 0
    clock: int = 0
    seen: Sequence[Seen] = ()
    training: Sequence[Sample] = ()


class Note(Message, frozen=True):
    what: str
    detail: str


class Training(Message, frozen=True):
    """The last samples of the training checks. The others come with the progress reports."""

    samples: Sequence[Sample]


class Failure(Struct, frozen=True):
    """What the frames of an exception tell."""

    label: str = ""
    model: ModelShape | None = None
    phase: str = ""
    step: int | None = None


class View(Message, frozen=True):
    """The answer to a snapshot or, unasked, the process's last words."""

    answers: int = 0
    cost: float = 0
    stale: bool = False
    moves: int = 0
    groups: Sequence[GroupView] = ()
    threads: Sequence[ThreadView] = ()
    interfaces: Mapping[str, str] = field(default_factory=dict)
    graphs: bool = False
    label: str = ""
    model: ModelShape | None = None
    phase: str = ""
    step: int | None = None
    notes: Sequence[str] = ()
    lock: str = ""
    sharded: Sequence[tuple[str, int]] = ()
    unused: Sequence[str] = ()
    unguarded: bool = False
    raised: Raised | None = None
    failure: Failure | None = None
    handling: Raised | None = None
    abort: Abort | None = None
    dump: str = ""
    last_words: Sequence[str] = ()
    leaving: bool = False
    status: int | None = None  # What it will exit with, if that is known.
    stack: Sequence[Frame] = ()  # Of its `sys.exit`.


_Sent = Hello | Environment | Torch | Thread | Member | Progress | Note | Training | View
_decode = msgspec.json.Decoder(_Sent).decode


class Peer:
    """A process that runs the probe: a rank, or a Python that a rank has started."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection = connection
        self.open = True
        self.inbox = bytearray()
        self.pid = 0
        self.own_pid = 0  # As it sees it, which differs inside a container.
        self.rank = -1
        self.thread = Thread(0, 0)
        self.heard_at = time.monotonic()
        self.progress = Progress()
        self.changed_at = self.heard_at  # When a progress report last showed a move, or the start or end of a wait.
        self.cost = 0.0
        self.answer = View()
        self.held_at: Sequence[Frame] = ()  # Where it has kept the GIL since it was last heard, if that was seen.
        self.last: View | None = None  # Its first failure, or else its exit.

    def greeted(self, hello: Hello) -> None:
        self.rank, self.pid, self.own_pid = hello.rank, hello.pid, hello.pid
        with contextlib.suppress(AttributeError, OSError):  # Linux only.
            self.pid = struct.unpack("3i", self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]

    def receive(self) -> Iterator[Message]:
        """All that has come. A line that cannot be read becomes a note."""
        while self.open:
            try:
                data = self.connection.recv(1 << 16)
            except BlockingIOError:
                return
            except OSError:
                data = b""
            self.inbox += data
            self.open = bool(data) and len(self.inbox) <= LONGEST_LINE
            self.heard_at, self.held_at = time.monotonic(), ()
            if b"\n" in data:
                *lines, self.inbox = self.inbox.split(b"\n")
                yield from map(_read, lines)

    def ask(self, number: int) -> None:
        with contextlib.suppress(OSError):  # A stopped process does not read, and its socket may be full.
            self.connection.send(b"%d\n" % number)


def _read(line: bytearray) -> Message:
    try:
        message: Message = _decode(line)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return Note("trouble", f"it sent a message that cannot be read: {error}")
    return message
