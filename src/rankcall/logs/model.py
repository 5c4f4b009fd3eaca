"""What a log shows, before anything is judged."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Literal

from msgspec import Struct, field

from rankcall.model.calls import Frame
from rankcall.model.failures import Raised

# The names under which torchrun, Accelerate and DeepSpeed take or print a job's shape.
SETTINGS = {
    "nodes": ("nnodes", "num_machines", "max_nodes", "NNODES"),
    "node_rank": ("node_rank", "node-rank", "machine_rank", "NODE_RANK", "rdzv_configs"),
    "address": ("master_addr", "master-addr", "main_process_ip", "MASTER_ADDR"),
    "port": ("master_port", "master-port", "main_process_port", "MASTER_PORT"),
    "endpoint": ("rdzv_endpoint", "rdzv-endpoint"),
    "backend": ("rdzv_backend", "rdzv-backend"),
    "ranks": ("nproc_per_node", "nproc-per-node", "num_local_procs"),
    "world": ("dist_world_size", "global_world_size", "Num processes"),
}


class Kind(Enum):
    """The kinds of message that are recognised. `parse.patterns` has the wording and the fields of each."""

    # Signs of life
    PROGRESS = auto()
    LOOP_BEGUN = auto()
    FINISHED = auto()
    HOST = auto()
    MENTION = auto()
    WORLD_SIZE = auto()
    LAST_OUTPUT = auto()  # What the program printed just before a launcher or a watchdog reported a failure.
    # Launchers
    OWN_VERDICT = auto()
    RUN_START = auto()
    SETTING = auto()
    VARIABLE = auto()
    SPAWNED = auto()
    STOPPING = auto()
    KILLING = auto()
    WORKER_FAILED = auto()
    WORKER_SUCCEEDED = auto()
    SOME_WORKER_FAILED = auto()
    COMMAND_FAILED = auto()
    MPI_ABORT = auto()
    SUMMARY = auto()
    SUMMARY_ROW = auto()
    SIGNALLED = auto()
    UNRESPONSIVE = auto()
    EXIT_BARRIER = auto()
    RENDEZVOUS_LOST = auto()
    SSH_FAILED = auto()
    BAD_SETTING = auto()
    NO_PROGRAM = auto()
    SHELL_ERROR = auto()
    # Schedulers, shells and the kernel
    TASK_ENDED = auto()
    CANCELLED = auto()
    NODE_FAILED = auto()
    OOM_KILL = auto()
    KERNEL_KILL = auto()
    SHELL_SAW_SIGNAL = auto()
    # The store
    PORT_TAKEN = auto()
    NAME_UNKNOWN = auto()
    DIAL_FAILED = auto()
    CLIENTS_MISSING = auto()
    KEYS_MISSING = auto()
    STORE_LOST = auto()
    BARRIER_WAITING = auto()
    BARRIER_SHORT = auto()
    RENDEZVOUS_TIMEOUT = auto()
    # Gloo
    GLOO_LOOPBACK = auto()
    GLOO_DIAL_FAILED = auto()
    GLOO_TIMEOUT = auto()
    FAMILIES_DIFFER = auto()
    PEER_GONE = auto()
    # NCCL
    NCCL_ADDRESS = auto()
    NCCL_VERSION = auto()
    NCCL_VERSIONS_DIFFER = auto()
    NCCL_GIBBERISH = auto()
    NCCL_RANK = auto()
    NCCL_RANKS_DIFFER = auto()
    NCCL_RANK_TWICE = auto()
    NCCL_ROUTE = auto()
    NCCL_DIAL_FAILED = auto()
    NCCL_TRUNCATED = auto()
    NCCL_FAILED = auto()
    RDMA_FAILED = auto()
    RDMA_EVENT = auto()
    # torch's watchdog and checks
    WORK = auto()
    WORK_COUNTS = auto()
    WATCHDOG_STUCK = auto()
    WORK_FAILED = auto()  # The watchdog's other lines, which an excerpt may hold without the one that names the call.
    RANKS_ABSENT = auto()
    # The host
    LAST_WORDS = auto()
    GPU_FAULT = auto()
    GPU_NEARLY_FULL = auto()
    EXTENSION_WANTED = auto()
    EXTENSION_MOVED = auto()
    # Training libraries
    JOINING = auto()
    JOINED = auto()
    CHORE = auto()
    SHARDED = auto()


class Place(Struct, frozen=True):
    """Where a line stands, and who printed it as far as its prefixes tell."""

    file: str
    line: int
    source: str  # Lines of one source come from one node, unless several nodes wrote to a file without labels.
    host: str = ""  # From a pdsh or kubectl prefix.
    task: int | None = None  # From `srun --label`.
    rank: int | None = None
    local_rank: int | None = None
    pid: int | None = None
    actor: bool = False  # The source is one process of Ray's.

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def follows(self, other: "Place") -> bool:
        """Lines are in order within a file only: clocks of different hosts are not compared."""
        return self.file == other.file and self.line > other.line


class Match(Struct, frozen=True):
    """A recognised message."""

    kind: Kind
    place: Place
    text: str
    fields: Mapping[str, str]

    def __getitem__(self, name: str) -> str:
        return self.fields.get(name, "")

    def __str__(self) -> str:
        return f"{self.place}: {self.text}"

    @property
    def in_a_subgroup(self) -> bool:
        """Whether its `[Rank N]`, which counts within a group, differs from the rank of its prefix."""
        return self.place.rank not in (None, self.number("rank"))

    def number(self, name: str) -> int | None:
        value = self[name]
        return int(value) if value.removeprefix("-").isdecimal() and len(value) < 19 else None


class Trace(Struct, frozen=True):
    """A stack in a log. `bare` is an exception's last line without its traceback, as a paste leaves it.

    `dump` is the main thread of a process that lives on, as py-spy shows it.
    """

    kind: Literal["traceback", "bare", "fatal", "collective", "dump"]
    place: Place
    stack: Sequence[Frame] = ()
    raised: Raised | None = None
    start: int = 0  # The line of its heading. `place` is that of its exception, if it has one.
    ends_program: bool = False  # A wrapper of the main function printed it, and then exited.

    @property
    def reaches_entry(self) -> bool:
        """An exception that nothing caught has the program's entry as its outermost frame."""
        return self.ends_program or any(
            frame.function in ("<module>", "_run_module_as_main") for frame in self.stack[-1:]
        )

    @property
    def is_ctrl_c(self) -> bool:
        return self.raised is not None and self.raised.type == "KeyboardInterrupt"


class ParsedLog(Struct, frozen=True):
    """All that was recognised in the logs of one job."""

    matches: Mapping[Kind, Sequence[Match]]
    traces: Sequence[Trace] = ()
    speakers: Sequence[Place] = ()  # The first line of each source and rank.
    ends: Mapping[str, int] = field(default_factory=dict)  # Each file's last line that is not blank.
    thinned: bool = False  # Messages were skipped, so a rank's silence means nothing.
    cuts: Sequence[str] = ()  # What was left unread, and why.

    def all(self, *kinds: Kind) -> list[Match]:
        return [match for kind in kinds for match in self.matches.get(kind, ())]

    def first(self, *kinds: Kind) -> Match | None:
        return next((found[0] for kind in kinds if (found := self.matches.get(kind))), None)
