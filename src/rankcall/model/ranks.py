"""Evidence about ranks, whether it comes from a live job or from an old log."""

from collections.abc import Sequence

from msgspec import Struct

from rankcall.model.finding import Finding


class Frame(Struct, frozen=True, omit_defaults=True):
    """A line of a Python stack. Stacks list the innermost frame first."""

    file: str
    line: int
    function: str = ""
    text: str = ""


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


class Pulse(Struct, frozen=True, array_like=True):
    """The cheap sign of progress that each rank gives several times a second."""

    rank: int


class RankView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that is known about one rank at one look."""

    rank: int
    host: str
    ending: Ending | None = None
    raised: Raised | None = None
    stack: Sequence[Frame] = ()  # The main thread's, or the crashing thread's after a fatal signal.
    last_words: Sequence[str] = ()  # Fatal messages that are not exceptions, such as a C++ abort's.


class Absence(Struct, frozen=True):
    """A node that did not answer a look."""

    host: str
    ranks: Sequence[int]
    closed: bool  # Its control link was closed, as opposed to silent.


class Scene(Struct, frozen=True, kw_only=True):
    """The whole job at one look: what the rules weigh."""

    world: int
    ranks: Sequence[RankView]
    absent: Sequence[Absence] = ()
    suspects: Sequence[Finding] = ()  # Earlier warnings, preflight's among them, that may turn out to be the cause.
