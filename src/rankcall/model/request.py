"""What one node was asked to run. A Request never leaves its node; only its Shape and Policy do."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.setting import Setting

MAX_RANKS_PER_NODE = 4096
# torchrun's defaults for --signals_to_handle, --shutdown_timeout, --exit_barrier_timeout and the prefix of --tee.
USUAL_SIGNALS = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT")
USUAL_SHUTDOWN_TIMEOUT = 30
USUAL_EXIT_BARRIER_TIMEOUT = 300
USUAL_LOG_PREFIX = "[${role_name}${local_rank}]:"
VARIABLE_REFERENCE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\})", re.ASCII)  # As a shell writes one.

Dialect = Literal["launch", "accelerate", "torchrun", "deepspeed"]
Stream = Literal["stdout", "stderr"]


class Shape(Struct, frozen=True, kw_only=True):
    """Who is in the job and where they meet, as one node sees it."""

    nodes: Setting[int] = Setting(1)
    node_rank: Setting[int | None] = Setting(0)  # None under c10d: the coordinator deals node ranks out.
    ranks: Setting[int] = Setting(1)  # On this node.
    world: Setting[int] | None = None  # Only where the user states a total, as with num_processes.
    main_address: Setting[str] = Setting("127.0.0.1")  # A name or a bare address, without brackets.
    main_port: Setting[int] = Setting(0)  # 0, on one node only: the kernel picks.
    spare_port: bool = False  # On one node only: if main_port is taken, the kernel picks another.


class Policy(Struct, frozen=True, kw_only=True):
    """The settings that apply to the job as a whole. Times are seconds."""

    hang_timeout: float | None = None
    notice_after: float | None = None  # None: 5 s, and 30 s for a rank that is working.
    ignore: frozenset[Code] = frozenset()
    stop_on: frozenset[Code] = frozenset()  # A warning with one of these codes becomes an error.
    no_preflight: bool = False
    max_restarts: int = 0


class Options(Struct, frozen=True, kw_only=True):
    """rankcall's own settings. Times are seconds."""

    policy: Policy = Policy()
    join_timeout: float = 900
    collective_timeout: float | None = None
    on_finding: str | None = None
    notify: Sequence[str] = ()  # URLs. They are secrets.
    metrics_file: str | None = None
    keep_dumps: bool = False
    run_dir: str | None = None
    job_id: str = ""
    no_probe: bool = False
    dry_run: bool = False


class Program(Struct, frozen=True):
    kind: Literal["script", "module", "executable"]
    target: str
    arguments: Sequence[str] = ()


class Logs(Struct, frozen=True, kw_only=True):
    """Per-rank logs. By default the ranks write straight to the launcher's own streams."""

    folder: str | None = None  # None: in the run folder.
    layout: Literal["torchrun", "deepspeed"] = "torchrun"
    redirected: Mapping[int, frozenset[Stream]] = field(default_factory=dict)  # By local rank: to the file only.
    teed: Mapping[int, frozenset[Stream]] = field(default_factory=dict)  # To the file, and labelled on screen.
    shown: frozenset[int] | None = None  # The local ranks that may write to the screen; None for all.
    role: str = "default"
    prefix: str = USUAL_LOG_PREFIX


class Share(Struct, frozen=True):
    """Where a scheduler starts one launcher per GPU: this launcher's place among those of its host."""

    index: int
    count: int


class Host(Struct, frozen=True):
    """A machine of a hostfile or of `--hosts`."""

    name: str  # As ssh takes it: an alias or `user@host` will do.
    ranks: Setting[int] | None = None  # None: the host works it out.
    devices: Sequence[int] = ()  # Only where a filter picks them by number.

    @property
    def address(self) -> str:
        """The name without its user."""
        return self.name.rpartition("@")[2]


class OverSsh(Struct, frozen=True, kw_only=True):
    """The command runs no ranks itself: it starts an agent on each host."""

    hosts: Sequence[Host]
    main_address: Setting[str] | None = None  # None: the address at which ssh reached the first host.
    ssh_port: int | None = None
    setup_script: str | None = None  # Sourced on each host first.
    variables: Mapping[str, str] = field(default_factory=dict)  # Forwarded; they may hold secrets.
    expanded: Sequence[str] = ()  # Those in which each host fills in a VARIABLE_REFERENCE, as a shell would.
    config: tuple[str, str] | None = None  # The config file's path and text, since a host may lack the file.


class UnderSrun(Struct, frozen=True):
    """The command stands in a batch script: it runs itself again under srun, with these options."""

    options: Sequence[str]


class Elastic(Struct, frozen=True):
    """The number of nodes may change: this torchrun command runs under `watch`."""

    command: Sequence[str]


class Request(Struct, frozen=True, kw_only=True):
    dialect: Dialect
    shape: Shape
    options: Options
    program: Program | None  # None for `check` and `test`.
    python: Setting[str]
    device: Literal["cpu", "gpu", "any"] = "any"  # "any": the script chooses, as under torchrun.
    exports: Mapping[str, str] = field(default_factory=dict)  # Variables that every rank of this node gets.
    agent_store: bool = True  # False where the original is DeepSpeed's launcher: rank 0 hosts the store.
    logs: Logs = Logs()
    signals: Sequence[str] = USUAL_SIGNALS  # Passed on to the ranks.
    shutdown_timeout: float = USUAL_SHUTDOWN_TIMEOUT  # Between such a signal and SIGKILL.
    exit_barrier_timeout: float = USUAL_EXIT_BARRIER_TIMEOUT  # How long a node that is done waits for the others.
    settings: Mapping[str, Setting[object]] = field(default_factory=dict)  # Everything, for --dry_run.
    warnings: Sequence[Finding] = ()
    protocol: Literal["torchrun", "deepspeed", "plain"] = "torchrun"  # Whose rank variables; "plain" has none.
    local_rank_argument: bool = False  # DeepSpeed's `--local_rank=N` goes before the script's arguments.
    share: Share | None = None
    start: OverSsh | UnderSrun | Elastic | None = None  # None: this process is the node's agent.
