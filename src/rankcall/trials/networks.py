"""Finds other networks that all nodes are on, for `rankcall test` to retry with."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from rankcall.collect import nccl, network
from rankcall.diagnose.paths import VARIABLES, setting
from rankcall.model.network import Endpoint
from rankcall.trials.survey import PATIENCE, ask
from rankcall.trials.team import Team

MOST = 2


class Spare(Struct, frozen=True):
    addresses: Mapping[str, str]  # By subnet.


class Shared(Struct, frozen=True):
    subnets: Sequence[str]


async def other_networks(team: Team, backend: str, environ: Mapping[str, str]) -> list[dict[str, str]]:
    """For each, the variables that select it on this node. Every node gets as many."""

    def read() -> Sequence[Endpoint]:
        known = network.endpoints()
        if backend == "gloo":
            return network.gloo_advert(known, environ).others
        return network.nccl_advert(known, environ, nccl.nccl_settings(environ)).others

    own = {str(endpoint.subnet): endpoint for endpoint in await ask(read, PATIENCE) or ()}

    def settle(entries: Mapping[int, Spare]) -> dict[int, Shared]:
        # Every host has the same Docker bridge, at the same address.
        addresses = {subnet: {entry.addresses.get(subnet) for entry in entries.values()} for subnet in own}
        subnets = [s for s, seen in addresses.items() if None not in seen and len(seen) == len(team.plan.members)]
        return dict.fromkeys(entries, Shared(subnets[:MOST]))

    shared = await team.round(Spare({subnet: e.address for subnet, e in own.items()}), settle, Shared, PATIENCE + 5)
    return [{VARIABLES[backend]: setting(backend, own[subnet])} for subnet in (shared.subnets if shared else ())]
