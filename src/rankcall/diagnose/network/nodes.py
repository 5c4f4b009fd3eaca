"""Each node's own addresses, compared with the address by which the roll call knows it."""

import ipaddress
from collections.abc import Iterable, Sequence

from rankcall.diagnose.network.matrix import Failure, PathMap, is_loopback
from rankcall.model import words
from rankcall.model.network import Endpoint
from rankcall.model.plan import Member


class Nodes:
    def __init__(self, paths: PathMap, members: Sequence[Member]) -> None:
        self.paths, self.members = paths, members

    def host(self, node: int) -> str:
        return self.members[node].host

    def names(self, nodes: Iterable[int]) -> str:
        return words.listing(list(dict.fromkeys(map(self.host, nodes))), 3)

    def known_as(self, node: int, source: int) -> str:
        """The address by which the roll call knows a node, as far as `source` is concerned."""
        address = self.members[node].address if node else self.paths.offers[source].main_address
        return address.removeprefix("::ffff:").partition("%")[0]

    def control(self, node: int) -> Endpoint | None:
        """The node's own end of its control link, unless that is translated."""
        known = {self.known_as(node, source) for source in self.paths.peers[node]}
        own = self.paths.offers[node].addresses
        return next((end for end in own if end.address in known and not is_loopback(end.address)), None)

    def is_translated(self, failure: Failure) -> bool:
        """Whether the dialler knows its target by an address that the target does not have."""
        try:
            ipaddress.ip_address(self.known_as(failure.target, failure.source))
        except ValueError:
            return False
        if self.control(failure.target):
            return False
        # In a cloud the main node is often dialled at a public address by nodes of its own subnet.
        near = self.control(failure.source) if failure.source else None
        own = [ipaddress.ip_address(endpoint.address) for endpoint in self.paths.offers[failure.target].addresses]
        return not (near and failure.target == 0 and any(address in near.subnet for address in own))
