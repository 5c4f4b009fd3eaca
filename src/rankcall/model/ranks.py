"""Evidence about ranks, whether it comes from a live job or from an old log."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from rankcall.model.calls import Frame, GroupView, ModelShape, ThreadView
from rankcall.model.failures import Ending, Raised
from rankcall.model.finding import Finding
from rankcall.model.nodes import NodeView

UNKNOWN_RANK = -1  # A log may not show which rank printed an error.


class Progress(Struct, frozen=True, array_like=True):
    """The cheap sign of progress that each rank gives at least once a second."""

    rank: int
    moves: int = 0  # Grows whenever the rank has issued or finished a call.
    waiting: bool = False  # It stands inside torch.distributed, or has a call that is not finished.
    gone: bool = False  # It has ended, or is about to.
    stopped: bool = False
    samples: int = 0  # How often its probe has looked,
    waits: int = 0  # and how often it found the rank waiting.
    waited: float = 0  # Seconds without a move in the present wait, for a watchdog that takes over from another.
    wedged: bool = False  # No Python runs in it, and its main thread sleeps until another thread wakes it.
    steps: int = 0  # Optimizer steps.
    calls: int = 0  # Collectives, which are counted only until the first optimizer step.
    clock: int = 0  # When the probe first saw those two counts, in milliseconds of the rank's own clock.


Activity = Literal["idle", "working", "stopped", "unknown"]


class Abort(Struct, frozen=True, omit_defaults=True):
    """A thread of a backend has aborted the rank's process."""

    backend: str
    thread: str
    overrun: bool = False  # It is the thread that receives, which aborts on getting more than the call has room for.
    timeout: float = 0  # The limit, in seconds, that an unfinished call had run past; 0 if none had.
    reason: str = ""  # The text of the C++ exception that nothing caught, as its `what():` line has it.


class Helper(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A process that a rank has started, such as a loader worker."""

    pid: int
    name: str
    activity: Activity = "unknown"
    stack: Sequence[Frame] = ()


class RankView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that is known about one rank at one moment."""

    rank: int
    host: str
    ending: Ending | None = None
    raised: Raised | None = None
    stack: Sequence[Frame] = ()  # The main thread's, or the crashing thread's after a fatal signal.
    last_words: Sequence[str] = ()  # Fatal messages that are not exceptions, such as a C++ abort's.
    abort: Abort | None = None
    handling: Raised | None = None  # The exception that its main thread is in an `except` or `finally` block for.
    interfaces: Mapping[str, str] = field(default_factory=dict)  # GLOO_ and NCCL_SOCKET_IFNAME, where it has them.
    backends: Sequence[str] = ()  # "gloo", "nccl": of its groups, and of one that it is still making.
    # What it has asked of torch.distributed.
    groups: Sequence[GroupView] = ()
    threads: Sequence[ThreadView] = ()  # The main thread first. Empty where threads are unknown, as in a log.
    moves: int = 0  # As in its Progress.
    stale: bool = False  # Its probe did not answer, so `groups` and `threads` are unknown.
    leaving: bool = False  # Its Python has run to the end: `groups` is its last word, `stack` its `sys.exit`.
    status_unseen: bool = False  # It left as by `raise SystemExit`, so any status in `ending` is a guess.
    graphs: bool = False  # It has captured collectives in a CUDA graph, whose replays leave no entries.
    dump: str = ""  # Under --keep_dumps: the file that holds what `groups` was made from.
    label: str = ""  # The Accelerator method that its main thread is in, or failed in.
    model: ModelShape | None = None
    sharded: Sequence[tuple[str, int]] = ()  # FSDP2 modules and the elements that each gathers; two of each size.
    unused: Sequence[str] = ()  # Parameters that got no gradient in its last backward pass, and that DDP waits for.
    unguarded: bool = False  # It has spawned a process, which imports the script again, and that has no main guard.
    phase: str = ""  # The Trainer's: "training", "evaluation" or "saving".
    step: int | None = None
    # What an outsider sees.
    pid: int = 0
    activity: Activity = "unknown"  # Of its own process.
    still: float = 0  # Seconds since `moves` last grew.
    helpers: Sequence[Helper] = ()
    notes: Sequence[str] = ()  # Sentences that may explain a stall: a lock's holder, a thread that died.

    @property
    def is_working(self) -> bool:
        """Whether it computes, reads or writes, itself or through a process that it started."""
        return self.activity == "working" or any(helper.activity == "working" for helper in self.helpers)


class Absence(Struct, frozen=True):
    """A node that did not answer a snapshot."""

    host: str
    ranks: Sequence[int]
    closed: bool  # Its control link was closed, as opposed to silent.


class JobSnapshot(Struct, frozen=True, kw_only=True):
    """The whole job at one moment: what the rules judge."""

    world: int
    ranks: Sequence[RankView]
    absent: Sequence[Absence] = ()
    nodes: Sequence[NodeView] = ()  # Of the nodes that have GPUs or RDMA ports.
    suspects: Sequence[Finding] = ()  # Earlier warnings, preflight's among them, that may turn out to be the cause.
