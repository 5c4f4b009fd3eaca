"""Finds other networks that all nodes are on, for `rankcall test` to retry with."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from rankcall.collect.network import interfaces, rdma
from rankcall.diagnose.network.in_use import setting
from rankcall.model import backends
from rankcall.model.network import Endpoint
from rankcall.preflight.exchange import Exchange
from rankcall.preflight.local_checks import TIMEOUT, ask

MAX_ITEMS = 2


class Spare(Struct, frozen=True):
    addresses: Mapping[str, str]  # By subnet.


class Shared(Struct, frozen=True):
    subnets: Sequence[str]


async def other_networks(exchange: Exchange, backend: str, environ: Mapping[str, str]) -> list[dict[str, str]]:
    """For each, the variables that select it on this node. Every node gets as many."""

    def read() -> Sequence[Endpoint]:
        known = interfaces.endpoints()
        if backend == backends.GLOO.name:
            return interfaces.gloo_advert(known, environ).others
        return interfaces.nccl_advert(known, environ, rdma.nccl_settings(environ)).others

    own = {str(endpoint.subnet): endpoint for endpoint in await ask(read, TIMEOUT) or ()}

    def settle(entries: Mapping[int, Spare]) -> dict[int, Shared]:
        # Every host has the same Docker bridge, at the same address.
        addresses = {subnet: {entry.addresses.get(subnet) for entry in entries.values()} for subnet in own}
        subnets = [s for s, seen in addresses.items() if None not in seen and len(seen) == len(exchange.plan.members)]
        return dict.fromkeys(entries, Shared(subnets[:MAX_ITEMS]))

    shared = await exchange.round(Spare({subnet: e.address for subnet, e in own.items()}), settle, Shared, TIMEOUT + 5)
    return [
        {backends.of(backend).interface_variable: setting(backend, own[subnet])}
        for subnet in (shared.subnets if shared else ())
    ]
