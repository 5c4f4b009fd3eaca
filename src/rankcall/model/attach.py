"""What `rankcall attach` sees on one host."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from rankcall.model.finding import Finding
from rankcall.model.ranks import RankView
from rankcall.model.rendezvous import NodeInfo
from rankcall.model.status import Idleness

SAMPLES_FLAG = "--print_attach_samples"  # With it, `rankcall attach` only samples this host, for another.


class Unanswered(Struct, frozen=True):
    """A TCP connection whose packets the kernel has sent again and again."""

    address: str  # The other end's.
    port: int
    connecting: bool
    backlog: int  # Bytes that are not acknowledged.
    mtu: int  # Of the interface at this end.


class SampledJob(Struct, frozen=True, kw_only=True):
    """One job's ranks on one host. A view's `still` is how long its stack did not change."""

    name: str  # The same on all of the job's hosts.
    world: int
    host: str
    launcher: int  # A pid that has these ranks below it.
    views: Sequence[RankView]
    numbered_here: bool  # As under mp.spawn: the ranks' numbers, and `world`, count this host's processes only.
    idleness: Idleness | None
    unanswered: Sequence[tuple[int, Unanswered]]  # With the rank that each belongs to.
    has_spy: bool  # py-spy is installed there.


class WaitingLauncher(Struct, frozen=True, kw_only=True):
    """A torchrun that has started no ranks yet."""

    name: str
    pid: int
    node: NodeInfo
    link: Literal["connected", "unconnected", "dropped", "unresolved"] = "unconnected"  # To the main port.
    main_addresses: Sequence[str] = ()  # What the main address resolves to there.
    fault: Finding | None = None  # What is wrong with its flags.


class SampledHost(Struct, frozen=True, kw_only=True):
    host: str
    addresses: Sequence[str]
    jobs: Sequence[SampledJob]
    launchers: Sequence[WaitingLauncher]


class Search(Struct, frozen=True, kw_only=True):
    """All that one `rankcall attach` has gathered."""

    hosts: Sequence[SampledHost]
    origin: str = ""  # The host on which it runs.
    silent: Sequence[str] = ()  # Hosts to which ssh could make no connection.
    stalled: Sequence[str] = ()  # Hosts to which it connected, and then heard no more.
    small_packets: Sequence[str] = ()  # Hosts that answered only when ssh kept to small packets, by their own names.
