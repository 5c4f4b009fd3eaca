"""The main node's table of paths: which to try, how each try ended, and which other interfaces work."""

import ipaddress
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rankcall.model import backends
from rankcall.model.network import Advert, Dial, Dialled, Endpoint, Offer, Outcome

ALL_PAIRS_UP_TO = 8
SMALLER_MTUS = (4200, 1500, 1450, 1400, 1280)  # Of common switches, overlays and tunnels.
_HARMLESS = ("passed", "unknown")
_EITHER_WAY = ("large-lost", "altered")  # Data flows both ways on a connection, whichever end has dialled.


@dataclass(frozen=True)
class Failure:
    source: int
    target: int
    endpoint: Endpoint
    outcome: Outcome


def peers(index: int, count: int) -> list[int]:
    """The nodes that a node connects to. The relation is mutual, and includes the neighbours, which form a ring."""
    steps = range(1, count) if count <= ALL_PAIRS_UP_TO else (1, math.isqrt(count), count // 2)
    return sorted({(index + sign * step) % count for step in steps for sign in (1, -1)})


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


class PathMap:
    def __init__(self, offers: Mapping[int, Offer]) -> None:
        self.offers = offers
        nodes = sorted(offers)
        self.peers = {node: [nodes[peer] for peer in peers(index, len(nodes))] for index, node in enumerate(nodes)}
        offered = dict.fromkeys(backend for node in nodes for backend in offers[node].adverts)
        self.adverts: dict[str, dict[int, Advert]] = {
            backend: {node: offers[node].adverts[backend] for node in nodes if backend in offers[node].adverts}
            for backend in offered
        }
        self._outcomes: dict[tuple[int, int, str, int], Outcome] = {}

    def first_dials(self) -> dict[int, list[Dial]]:
        """What the backends would use."""
        dials: dict[int, list[Dial]] = {node: [] for node in self.offers}
        for backend, adverts in self.adverts.items():
            for target, advert in adverts.items():
                for source in self.diallers(backend, target):
                    dials[source] += self._orders(source, target, advert.chosen)
        return dials

    def second_dials(self) -> dict[int, list[Dial]]:
        """The other interfaces of the nodes in trouble, and smaller packets where large ones were lost."""
        dials: dict[int, list[Dial]] = {node: [] for node in self.offers}
        for backend, adverts in self.adverts.items():
            for target in adverts if self.mixes_families(backend) else self._troubled(backend):
                for source in self.diallers(backend, target):
                    dials[source] += self._orders(source, target, adverts[target].others)
            for failure in self.failures(backend):
                for mtu in SMALLER_MTUS if failure.outcome == "large-lost" else ():
                    if mtu < failure.endpoint.mtu:
                        dials[failure.source] += self._orders(failure.source, failure.target, [failure.endpoint], mtu)
        return dials

    def record(self, source: int, results: Sequence[Dialled]) -> None:
        for result in results:
            if (key := (source, result.node, result.address, result.mtu)) in self._outcomes:
                self._outcomes[key] = result.outcome

    def diallers(self, backend: str, target: int) -> list[int]:
        return [node for node in self.peers[target] if node in self.adverts[backend]]

    def outcome(self, source: int, target: int, endpoint: Endpoint, mtu: int = 0) -> Outcome:
        return self._outcomes.get((source, target, endpoint.address, mtu), "unknown")

    def failures(self, backend: str) -> list[Failure]:
        adverts = self.adverts[backend].items()
        return [f for node, advert in adverts for end in advert.chosen for f in self.failures_at(backend, node, end)]

    def failures_at(self, backend: str, target: int, endpoint: Endpoint) -> list[Failure]:
        outcomes = {source: self.outcome(source, target, endpoint) for source in self.diallers(backend, target)}
        return [Failure(source, target, endpoint, end) for source, end in outcomes.items() if end not in _HARMLESS]

    def is_verified(self, backend: str, target: int, endpoint: Endpoint) -> bool:
        return {self.outcome(source, target, endpoint) for source in self.diallers(backend, target)} == {"passed"}

    def verified_others(self, backend: str, node: int) -> list[Endpoint]:
        """The fastest first. A tunnel's stated speed is made up."""
        others = [other for other in self.adverts[backend][node].others if self.is_verified(backend, node, other)]
        return sorted(others, key=lambda endpoint: (endpoint.tunnel, -endpoint.speed))

    def mixes_families(self, backend: str) -> bool:
        """Gloo refuses a pair of one IPv4 and one IPv6 address, and NCCL a connection between them."""
        return len({advert.chosen[0].family for advert in self.adverts[backend].values() if advert.chosen}) > 1

    def is_needed(self, backend: str, failure: Failure) -> bool:
        """Whether a job on this backend cannot work despite this failure."""
        if failure.outcome == "large-lost":
            return not (self.offers[failure.source].probes_mtu and self.offers[failure.target].probes_mtu)
        own = self.adverts[backend][failure.source].chosen
        if not backends.of(backend).connects_all_pairs or failure.outcome == "altered" or len(own) != 1:
            return True
        # Of each pair of Gloo's ranks only the one with the greater address dials.
        return _packed(own[0]) >= _packed(failure.endpoint)

    def repairs(self, backend: str) -> dict[int, Endpoint]:
        """New interfaces that make every tried path of a backend work, or none, since half a repair could do harm."""
        adverts, failures = self.adverts[backend], self.failures(backend)
        # Repair an unusable address even if this job would not use it: the next job may order its nodes otherwise.
        useless = any(f.outcome in ("local", "unreachable") or self.is_needed(backend, f) for f in failures)
        sampled = len(self.offers) > ALL_PAIRS_UP_TO
        if not (useless or (failures and sampled) or self.mixes_families(backend)):
            return {}
        troubled = self._troubled(backend)
        for version in (4, 6):
            moving = [n for n, advert in adverts.items() if n in troubled or advert.chosen[0].family != version]
            choices = {
                node: next((other for other in self.verified_others(backend, node) if other.family == version), None)
                for node in moving
                if not adverts[node].by_user
            }
            if len(choices) == len(moving) and all(choices.values()):
                return {node: endpoint for node, endpoint in choices.items() if endpoint}
        return {}

    def _troubled(self, backend: str) -> set[int]:
        failures = self.failures(backend)
        ends = {failure.target for failure in failures} | {f.source for f in failures if f.outcome in _EITHER_WAY}
        return ends | {node for node, advert in self.adverts[backend].items() if not advert.chosen}

    def _orders(self, source: int, target: int, endpoints: Sequence[Endpoint], mtu: int = 0) -> Iterator[Dial]:
        here, there = self.offers[source], self.offers[target]
        for endpoint in endpoints:
            if (key := (source, target, endpoint.address, mtu)) in self._outcomes:
                continue
            own = is_loopback(endpoint.address) or any(endpoint.address == e.address for e in here.addresses)
            # Such a dial would reach whatever the dialler's own host runs on that port.
            self._outcomes[key] = "local" if own and here.stack != there.stack else "unknown"
            if self._outcomes[key] == "unknown" and (port := there.ports.get(endpoint.address)):
                yield Dial(target, endpoint.address, endpoint.scope, port, there.password, mtu)


def _packed(endpoint: Endpoint) -> bytes:
    return ipaddress.ip_address(endpoint.address).packed
