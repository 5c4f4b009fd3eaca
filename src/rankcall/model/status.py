"""The state of a running job. `rankcall status --json` prints a JobStatus, so its field names are public."""

from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from rankcall.model.calls import Frame


class Idleness(Struct, frozen=True, omit_defaults=True):
    """For how long no rank of a node, and no process that a rank started, has done any work."""

    seconds: float
    channels: Mapping[int, str] = field(default_factory=dict)  # By rank: the kernel function that it sleeps in.


class Pace(Struct, frozen=True, kw_only=True):
    """How one rank is getting on. It comes from counters, so knowing it costs the rank nothing."""

    rank: int
    steps: int = 0  # Optimizer steps in this attempt.
    steps_per_second: float | None = None  # This and the next are over the last 5 to 10 s, once those have passed.
    waiting_share: float | None = None  # Of its time, spent waiting inside torch.distributed.
    seconds_since_progress: float = 0  # Since its last optimizer step or call of torch.distributed.


class GpuLoad(Struct, frozen=True, kw_only=True):
    """Of one or more GPUs: the mean utilization, and the highest memory use and temperature."""

    utilization: int | None = None  # Percent.
    memory_used: int | None = None  # Bytes.
    temperature: int | None = None  # Degrees Celsius.


class Row(Struct, frozen=True, kw_only=True):
    """Ranks that are in the same state at the same line."""

    ranks: Sequence[int]
    nodes: Sequence[str]
    state: str
    seconds_since_call: float | None = None
    phase: str = ""  # With `step`, the Trainer's.
    step: int | None = None
    file: str = ""
    line: int | None = None
    code: str = ""
    gpu: GpuLoad | None = None


class JobStatus(Struct, frozen=True, kw_only=True):
    world: int
    attempt: int = 0
    rows: Sequence[Row] = ()
    ranks: Sequence[Pace] = ()


class TimeSpent(Struct, frozen=True, array_like=True):
    """How many of the probe's samples found a rank's main thread at one line of the user's code."""

    rank: int
    kind: Literal["data", "saving", "waiting", "compute"]  # Waiting is for other ranks, and compute is all the rest.
    frame: Frame | None
    samples: int
