"""Evidence from the roll call."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from rankcall.model.request import Policy, Shape


class NodeInfo(Struct, frozen=True, kw_only=True):
    """What a node says of itself when it joins. The script, its arguments and the job id travel as hashes."""

    nonce: str  # Random for each agent, so that it knows itself behind a forwarded address.
    host: str
    shape: Shape
    policy: Policy = Policy()
    job: str = ""  # Of the job id.
    script: str = ""  # Of the script's name.
    command: str = ""  # Of the script's name and its arguments.
    identity: str = ""  # Of the script, its arguments, the node count and the job id.


class Dialled(Struct, frozen=True):
    """What came of dialling the main address."""

    result: Literal["unresolved", "refused", "dropped", "unroutable", "foreign", "other-job"]
    detail: str = ""


class RollCall(Struct, frozen=True, kw_only=True):
    """Who has come so far. The main node is first."""

    nodes: Sequence[NodeInfo]
    sightings: Sequence[str] = ()  # Other visits to the main port, as sentences.
