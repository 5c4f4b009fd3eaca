"""What a supervisor reports about its input, so that a run can be judged again. Times are its monotonic clock's.

These structs and the messages inside them are a stored format: add fields with defaults, and rename none.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct

from rankcall.model.finding import Finding
from rankcall.model.plan import Plan
from rankcall.wire.messages import Message


class _Event(Struct, frozen=True, tag=True, omit_defaults=True):
    time: float


class Heard(_Event, frozen=True):
    node: int
    message: Message


class Lost(_Event, frozen=True):
    """A node's link closed."""

    node: int


class Began(_Event, frozen=True):
    """A supervisor starts on an attempt. It holds all that a replay needs to start here."""

    plan: Plan
    judge: int
    linked: Sequence[int]
    linger: float
    attempt: int = 0
    warnings: Sequence[Finding] = ()  # Those that the nodes sent earlier.
    standing: Sequence[Heard | Lost] = ()  # Earlier events of this attempt that still hold, such as a rank's failure.
    version: str = ""  # Of the rankcall that recorded it.


class Stopped(_Event, frozen=True):
    """The supervisor stopped the attempt. What the ranks do from here on is a result of that, and no evidence."""


class Ended(_Event, frozen=True):
    """The launcher ended."""

    failed: bool


Event = Began | Heard | Lost | Stopped | Ended
Record = Callable[[Event], None]


def discard(event: Event) -> None:
    """The Record of a supervisor that is not recorded."""
