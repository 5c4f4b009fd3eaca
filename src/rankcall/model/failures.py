"""How a rank failed or ended."""

from collections.abc import Sequence

from msgspec import Struct

from rankcall.model.calls import Frame


class Raised(Struct, frozen=True, omit_defaults=True):
    """An exception that nothing caught."""

    type: str  # Qualified unless built in: "KeyError", "torch.distributed.DistBackendError".
    message: str
    stack: Sequence[Frame] = ()
    causes: Sequence[str] = ()  # "Type: message" for each exception that it was raised from.


class Ending(Struct, frozen=True, omit_defaults=True):
    """How a rank's process ended. Under `watch` or in a log both fields may be unknown."""

    status: int | None = None
    signal: str = ""  # Such as "SIGKILL".
    ours: bool = False  # Its launcher had signalled it.
    clues: Sequence[str] = ()  # Facts that the host showed just then, for `diagnose.deaths`.

    @property
    def failed(self) -> bool:
        return bool(self.status or self.signal)
