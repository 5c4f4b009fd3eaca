"""What `rankcall test` tested and measured, in the shape of `measurements.json`."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

FILE = "measurements.json"

Result = Literal["passed", "failed", "skipped"]


class Stage(Struct, frozen=True):
    name: str
    result: Result
    reason: str = ""  # Why it failed or was skipped; for one that passed, what it covered.
    seconds: float = 0


class Point(Struct, frozen=True):
    """One size of the sweep. The bandwidths are in bytes a second, as nccl-tests defines them."""

    bytes: int
    seconds: float  # Of one operation, on the slowest rank.
    algorithm_bandwidth: float
    bus_bandwidth: float


class Pair(Struct, frozen=True):
    """A cell of the pair matrix: what rank `source` sent to rank `target`. Pairs that were not tried have no cell."""

    source: int
    target: int
    result: Literal["passed", "slow", "corrupted", "failed"]
    bandwidth: float = 0  # Bytes a second; 0 if it could not be measured.


class Device(Struct, frozen=True):
    """Where one rank really ran."""

    rank: int
    node: str
    name: str  # "cpu" or "cuda:0".
    model: str = ""
    uuid: str = ""


class Workaround(Struct, frozen=True):
    """A retry with other settings."""

    setting: str  # As one would paste it: "NCCL_P2P_DISABLE=1".
    worked: bool
    bus_bandwidth: float = 0  # The best of its sweep.

    @property
    def names(self) -> set[str]:
        """The variables that it sets."""
        return {assignment.partition("=")[0] for assignment in self.setting.split()}


class Measurements(Struct, frozen=True, kw_only=True):
    format: int = 1
    ranks: int = 0  # These three count what really took part, not what was asked for.
    nodes: int = 0
    devices: int = 0  # Distinct GPUs; 0 on CPU.
    backend: str = ""
    placement: Sequence[Device] = ()
    stages: Sequence[Stage] = ()
    collective: str = "all_reduce"  # What the sweep ran.
    sweep: Sequence[Point] = ()  # By size. The time of the first is the latency.
    pairs: Sequence[Pair] = ()
    workarounds: Sequence[Workaround] = ()
