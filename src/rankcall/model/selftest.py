"""What the ranks of `rankcall test` tell their agents, and the result of one start of them."""

from collections.abc import Sequence

from msgspec import Struct

from rankcall.model.measurements import Device, Pair, Point, Result, Stage


class Event(Struct, frozen=True, omit_defaults=True):
    """A line of a rank's log. One with a `stage` and no `result` begins that stage; any line is a sign of life."""

    at: float = 0
    stage: str = ""
    result: Result | None = None
    reason: str = ""
    corrupted: bool = False
    late: bool = False  # Added by the agent, when the stage's deadline has passed.
    device: Device | None = None
    point: tuple[int, float] | None = None  # Bytes and seconds.
    sent_to: int | None = None
    bandwidth: float = 0
    damaged: tuple[int, int] | None = None  # Source and target.
    broken: tuple[int, int] | None = None  # A pair that hung or crashed.


class Run(Struct, frozen=True, kw_only=True):
    """All ranks' logs of one start, put together. Every node gets it, and so takes the same next step."""

    stages: Sequence[Stage]
    placement: Sequence[Device] = ()
    sweep: Sequence[Point] = ()
    pairs: Sequence[Pair] = ()
    corrupted: bool = False
    late: bool = False

    @property
    def failure(self) -> Stage | None:
        return next((stage for stage in self.stages if stage.result == "failed"), None)

    @property
    def bad_pairs(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.result != "passed"]

    @property
    def on_gpus(self) -> bool:
        return any(device.name != "cpu" for device in self.placement)
