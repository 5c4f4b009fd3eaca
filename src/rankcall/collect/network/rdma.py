"""What NCCL reads besides its environment: nccl.conf, and the RDMA adapters in /sys."""

import os
from collections.abc import Mapping

from rankcall.collect.host.resources import entries, read
from rankcall.model.hosts import Gid, RdmaPort

SYSTEM_CONF = "/etc/nccl.conf"
_EMPTY_GIDS = ("", ":".join(["0000"] * 8), "fe80" + ":0000" * 7)


def nccl_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """`environ` with nccl.conf beneath it. NCCL keeps the first value that it meets, and trims nothing."""
    settings = dict(environ)
    for path in (environ.get("NCCL_CONF_FILE") or f"{environ.get('HOME', '')}/.nccl.conf", SYSTEM_CONF):
        for line in read(path).splitlines():
            name, equals, value = line.partition("=")
            if equals and not line.startswith("#"):
                settings.setdefault(name, value)
    return settings


def rdma_ports(root: str = "/sys") -> list[RdmaPort] | None:
    """None where there is no /sys to look in."""
    if not os.path.isdir(f"{root}/class"):
        return None
    adapters = f"{root}/class/infiniband"
    return [
        _port(adapter, int(number), f"{adapters}/{adapter}/ports/{number}")
        for adapter in entries(adapters)
        for number in entries(f"{adapters}/{adapter}/ports")
    ]


def _port(adapter: str, number: int, folder: str) -> RdmaPort:
    state, link_layer = read(f"{folder}/state").rpartition(" ")[2], read(f"{folder}/link_layer")  # As "4: ACTIVE".
    indexes = sorted(map(int, entries(f"{folder}/gids"))) if link_layer == "Ethernet" and state == "ACTIVE" else []
    gids = [
        Gid(index, address, read(f"{folder}/gid_attrs/types/{index}"), read(f"{folder}/gid_attrs/ndevs/{index}"))
        for index in indexes
        if (address := read(f"{folder}/gids/{index}")) not in _EMPTY_GIDS
    ]
    rate = read(f"{folder}/rate").partition(" (")[0]
    return RdmaPort(adapter=adapter, number=number, state=state, link_layer=link_layer, rate=rate, gids=gids)
