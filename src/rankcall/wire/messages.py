"""Everything that agents and the coordinator say to each other."""

from collections.abc import Sequence

from msgspec import Struct

from rankcall.model.finding import Finding
from rankcall.model.plan import Plan
from rankcall.model.ranks import Pulse, RankView, Scene
from rankcall.model.roll import Card

VERSION = 1  # Raised when an older agent would misread a message. A new field with a default does not need it.


class _Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Hello(_Message):
    """A node asks to join."""

    card: Card


class Welcome(_Message):
    """The coordinator's answer to Hello, with the main node's nonce."""

    nonce: str


class OtherJob(_Message):
    """The coordinator's answer to a Hello that carries another job id."""


class Ask(_Message):
    """On the side port: does a job like mine wait for me on another port? If so, the answer is the main node's Ask."""

    card: Card


class Waiting(_Message):
    """Why the roll call is not over. Each agent decides when to say so, and when to give up."""

    reason: Finding
    found: bool  # Some other node has found the main node, so its address is right.


class Agreed(_Message):
    plan: Plan
    node: int
    key: str  # Proves membership in a Rejoin.


class Rejoin(_Message):
    node: int
    key: str


class Beat(_Message):
    """A sign of life in either direction. From an agent it carries its ranks' progress."""

    attempt: int = 0
    pulses: Sequence[Pulse] = ()


class Notice(_Message):
    """Warnings and notes. One from an agent is passed on to all."""

    findings: Sequence[Finding]


class Parcel(_Message):
    """A trial's entry or answer. `node` is the receiver on the way in, and the sender on the way out."""

    node: int
    step: int
    content: bytes


class Ready(_Message):
    """This node can start its ranks again."""

    attempt: int


class Start(_Message):
    attempt: int


class Failing(_Message):
    attempt: int
    rank: int


class Look(_Message):
    number: int


class Views(_Message):
    number: int
    views: Sequence[RankView]


class Finished(_Message):
    """All of this node's ranks have ended."""

    attempt: int
    views: Sequence[RankView] = ()


class Leaving(_Message):
    """This node cannot go on, and knows why."""

    cause: Finding
    signal: str = "SIGTERM"


class Stop(_Message):
    """Ends an attempt, by sending `signal` to the ranks, if it names one. No attempt follows a final one."""

    cause: Finding
    attempt: int = 0
    final: bool = True
    signal: str = "SIGTERM"


class Over(_Message):
    """Every node's ranks have ended."""

    attempt: int


class Evidence(_Message):
    """The look behind a finding, for the run folder."""

    scene: Scene


class Status(_Message):
    """`rankcall status`: empty as the question, the table as the answer."""

    table: str = ""


Message = (
    Hello | Welcome | OtherJob | Ask | Waiting | Agreed | Rejoin | Beat | Notice | Parcel | Ready | Start | Failing
    | Look | Views | Finished | Leaving | Stop | Over | Evidence | Status
)  # fmt: skip
