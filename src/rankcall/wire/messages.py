"""Everything that agents and the coordinator say to each other.

Recordings store what agents say, as JSON. So that old ones still replay, add fields with defaults and rename none.
"""

from collections.abc import Sequence

from msgspec import Struct, field

from rankcall.model.finding import Finding
from rankcall.model.nodes import NodeView
from rankcall.model.plan import Plan
from rankcall.model.ranks import JobSnapshot, Progress, RankView
from rankcall.model.rendezvous import NodeInfo
from rankcall.model.status import Idleness, JobStatus, TimeSpent
from rankcall.model.training import Sample

VERSION = 2  # Raised when an older agent would misread a message. A new field with a default does not need it.


class _Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Hello(_Message, frozen=True):
    """A node asks to join."""

    info: NodeInfo


class Welcome(_Message, frozen=True):
    """The coordinator's answer to Hello, with the main node's nonce."""

    nonce: str


class OtherJob(_Message, frozen=True):
    """The coordinator's answer to a Hello that carries another job id."""


class Ask(_Message, frozen=True):
    """On the side port: does a job like mine wait for me on another port? If so, the answer is the main node's Ask."""

    info: NodeInfo


class Waiting(_Message, frozen=True):
    """Why the roll call is not over. Each agent decides when to say so, and when to give up."""

    reason: Finding
    found: bool  # Some other node has found the main node, so its address is right.


class Agreed(_Message, frozen=True):
    plan: Plan
    node: int
    key: str  # Proves membership in a Rejoin.


class Rejoin(_Message, frozen=True):
    node: int
    key: str


class Beat(_Message, frozen=True):
    """A sign of life in either direction. From an agent it carries its ranks' progress."""

    attempt: int = 0
    progress: Sequence[Progress] = field(default=(), name="pulses")  # The name is that in stored recordings.
    idleness: Idleness | None = None


class Training(_Message, frozen=True):
    """What the training checks in this node's ranks have seen."""

    attempt: int
    samples: Sequence[Sample]


class Profile(_Message, frozen=True):
    """Where this node's ranks have spent their time since its last Profile."""

    attempt: int
    spent: Sequence[TimeSpent]


class Notice(_Message, frozen=True):
    """Warnings and notes. One from an agent is passed on to all."""

    findings: Sequence[Finding]


class Parcel(_Message, frozen=True):
    """Preflight's entry or answer. `node` is the receiver on the way in, and the sender on the way out."""

    node: int
    step: int
    content: bytes


class Ready(_Message, frozen=True):
    """This node can start its ranks again."""

    attempt: int


class Start(_Message, frozen=True):
    attempt: int


class Failing(_Message, frozen=True):
    attempt: int
    rank: int


class TakeSnapshot(_Message, frozen=True):
    number: int


class Views(_Message, frozen=True):
    number: int
    views: Sequence[RankView]
    node: NodeView | None = None


class Finished(_Message, frozen=True):
    """All of this node's ranks have ended."""

    attempt: int
    views: Sequence[RankView] = ()
    node: NodeView | None = None


class Leaving(_Message, frozen=True):
    """This node cannot go on, and knows why."""

    cause: Finding
    signal: str = "SIGTERM"


class Stop(_Message, frozen=True):
    """Ends an attempt, by sending `signal` to the ranks, if it names one. No attempt follows a final one."""

    cause: Finding
    attempt: int = 0
    final: bool = True
    signal: str = "SIGTERM"


class Over(_Message, frozen=True):
    """Every node's ranks have ended."""

    attempt: int


class Evidence(_Message, frozen=True):
    """The snapshot behind a finding, for the run folder."""

    snapshot: JobSnapshot


class Status(_Message, frozen=True):
    """Asks for the job's state, or answers. Without `look` it has only what the beats tell, and no rows."""

    answer: JobStatus | None = None
    look: bool = True


Message = (
    Hello | Welcome | OtherJob | Ask | Waiting | Agreed | Rejoin | Beat | Notice | Parcel | Ready | Start | Failing
    | TakeSnapshot | Views | Finished | Leaving | Stop | Over | Evidence | Status | Training | Profile
)  # fmt: skip
