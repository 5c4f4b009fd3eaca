"""How a rank failed or ended."""

from collections.abc import Sequence
from enum import Enum

from msgspec import Struct

from rankcall.model.calls import Frame


class Raised(Struct, frozen=True, omit_defaults=True):
    """An exception."""

    type: str  # Qualified unless built in: "KeyError", "torch.distributed.DistBackendError".
    message: str
    stack: Sequence[Frame] = ()
    causes: Sequence[str] = ()  # "Type: message" for each exception that it was raised from.

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class ClueKind(str, Enum):
    OOM_VICTIM = "oom-victim"  # The kernel's OOM killer ended this process.
    OOM_NEARBY = "oom-nearby"  # It ended some process since the ranks started.
    SHM_SHORT = "shm-short"
    SHM_ROOMY = "shm-roomy"
    DISK_SHORT = "disk-short"


class Clue(Struct, frozen=True, omit_defaults=True):
    """What the host showed just after a rank had died."""

    kind: ClueKind
    path: str = ""  # The folder whose file system was measured, or the cgroup whose kills were counted.
    free: int = 0  # Bytes.
    total: int = 0  # Bytes in the file system, or the cgroup's limit; 0 for no limit.
    kills: int = 0
    quote: str = ""  # The line of a log that shows it, in place of the figures.


class Ending(Struct, frozen=True, omit_defaults=True):
    """How a rank's process ended. Under `watch` or in a log, the status and the signal may both be unknown."""

    status: int | None = None
    signal: str = ""  # Such as "SIGKILL".
    ours: bool = False  # Its launcher had signalled it.
    clues: Sequence[Clue | str] = ()  # A stored run may hold a sentence in place of a Clue. No rule reads those.

    @property
    def failed(self) -> bool:
        return bool(self.status or self.signal)
