"""Evidence about the paths between nodes."""

import ipaddress
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct, field


class Endpoint(Struct, frozen=True):
    """One address of one interface."""

    interface: str
    address: str
    prefix: int = 0  # The length of its subnet's.
    scope: int = 0  # The interface's index, for a link-local IPv6 address.
    mtu: int = 0
    speed: int = 0  # Mbit/s; 0 if unknown.
    running: bool = True
    tunnel: bool = False

    @property
    def family(self) -> int:
        """4 or 6."""
        return 6 if ":" in self.address else 4

    @property
    def subnet(self) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
        return ipaddress.ip_network((self.address, self.prefix), strict=False)

    def __str__(self) -> str:
        return f"{self.address} ({self.interface})"


class Advert(Struct, frozen=True, kw_only=True):
    """Where one backend on one node would tell its peers to connect."""

    chosen: Sequence[Endpoint]  # Empty if the setting names no interface.
    others: Sequence[Endpoint] = ()  # What it would advertise if told to use each other interface.
    reason: str  # Why it chooses so, as a clause.
    variable: str = ""  # The value of its interface variable in the ranks' environment.
    by_user: bool = False  # The user chose, by that variable or in nccl.conf.


class Offer(Struct, frozen=True, kw_only=True):
    """What a node tells the main node so that its paths can be tested."""

    adverts: Mapping[str, Advert]  # By backend.
    addresses: Sequence[Endpoint] = ()
    stack: str = ""  # Equal for nodes that share a kernel and a network namespace.
    main_address: str = ""  # Where it reached the main node.
    port_range: tuple[int, int] = (32768, 60999)
    probes_mtu: bool = False  # Its kernel falls back to smaller packets where large ones vanish.
    ports: Mapping[str, int] = field(default_factory=dict)  # Of its listeners, by address.
    password: bytes = b""  # Tells its listeners from whatever else answers at such an address.


class Dial(Struct, frozen=True):
    """A request to try one address of another node."""

    node: int
    address: str
    scope: int
    port: int
    password: bytes
    mtu: int = 0  # Send no packet larger than this; 0 leaves the size to the interface.


Outcome = Literal[
    "passed",
    "unknown",  # The peer's kernel took everything and its agent never answered, or we could not make a socket.
    "local",  # From the dialler the address leads to the dialler itself.
    "refused",
    "dropped",
    "unreachable",
    "cut",  # Connected, and then not even a small packet passed.
    "stranger",
    "large-lost",
    "altered",
]


class Dialled(Struct, frozen=True):
    node: int
    address: str
    mtu: int
    outcome: Outcome
