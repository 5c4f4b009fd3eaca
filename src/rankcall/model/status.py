"""The state of a running job. `rankcall status --json` prints a JobStatus, so its field names are public."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field

from rankcall.model.calls import Frame
from rankcall.model.codes import Code
from rankcall.model.finding import Severity

STEP_TIMES_FILE = "steps.json"
MAX_POINTS = 720
MAX_MARKS = 40

# "waiting" is for other ranks, "input" is a wait for a queue or a socket, and "compute" is all the rest.
TimeKind = Literal["data", "saving", "gc", "waiting", "input", "compute"]


class Idleness(Struct, frozen=True, omit_defaults=True):
    """For how long no rank of a node, and no process that a rank started, has done any work."""

    seconds: float
    channels: Mapping[int, str] = field(default_factory=dict)  # By rank: the kernel function that it sleeps in.


class Pace(Struct, frozen=True, kw_only=True):
    """How one rank is getting on. It comes from counters, so knowing it costs the rank nothing."""

    rank: int
    steps: int = 0  # Optimizer steps in this attempt.
    steps_per_second: float | None = None  # This and the next two are over the last 4 s or more.
    collectives_per_second: float | None = None  # Only until the rank's first optimizer step.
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
    world: int = 0
    attempt: int = 0
    rows: Sequence[Row] = ()
    ranks: Sequence[Pace] = ()
    note: str = ""  # Why there are no rows.

    @property
    def steps_per_second(self) -> float | None:
        return _median([pace.steps_per_second for pace in self.ranks])

    @property
    def collectives_per_second(self) -> float | None:
        """The pace of a job that takes no optimizer steps."""
        stepping = any(pace.steps for pace in self.ranks)
        return None if stepping else _median([pace.collectives_per_second for pace in self.ranks])


def _median(rates: Sequence[float | None]) -> float | None:
    known = [rate for rate in rates if rate is not None]
    return statistics.median_low(known) if known else None


class TimeSpent(Struct, frozen=True, array_like=True):
    """How many of the probe's samples found a rank's main thread at one line of the user's code."""

    rank: int
    kind: TimeKind
    frame: Frame | None
    samples: int
    route: int = 0  # A checksum of the user's lines that led there, which tells one loop of a script from another.


class StepTimes(Struct):
    """The step time over a run and when each finding came, in seconds since the launcher started."""

    points: list[tuple[float, float]] = field(default_factory=list)  # A time, and the seconds that a step took then.
    marks: list[tuple[float, Code, Severity]] = field(default_factory=list)
    spacing: float = 0  # The least time between two points, which grows with the run so that the file does not.

    def add(self, at: float, step_time: float) -> None:
        if not self.points or at - self.points[-1][0] >= self.spacing:
            self.points.append((round(at, 1), float(f"{step_time:.4g}")))
        if len(self.points) > MAX_POINTS:
            pairs = [self.points[start : start + 2] for start in range(0, len(self.points), 2)]
            self.points = [(pair[-1][0], statistics.mean(seconds for _, seconds in pair)) for pair in pairs]
            self.spacing = (at - self.points[0][0]) / len(self.points)

    def mark(self, at: float, code: Code, severity: Severity) -> None:
        if severity is Severity.ERROR or (severity is Severity.WARNING and len(self.marks) < MAX_MARKS):
            self.marks.append((round(at, 1), code, severity))
