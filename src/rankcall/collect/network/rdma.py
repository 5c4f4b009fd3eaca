"""What NCCL reads besides its environment: nccl.conf, the RDMA adapters in /sys, and the library that opens them."""

import contextlib
import os
from collections.abc import Mapping

from msgspec import structs

from rankcall.collect.host.resources import entries, read
from rankcall.model.hosts import Gid, RdmaPort

SYSTEM_CONF = "/etc/nccl.conf"
VERBS = ("libibverbs.so", "libibverbs.so.1")
# A port's counters that grow only when something is wrong. Those in hw_counters are the mlx5 driver's.
ERROR_COUNTERS = (
    *("counters/link_downed", "counters/link_error_recovery", "counters/symbol_error", "counters/port_rcv_errors"),
    *("counters/local_link_integrity_errors", "counters/port_xmit_discards", "hw_counters/local_ack_timeout_err"),
)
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


def finds_libibverbs(settings: Mapping[str, str], python: str) -> bool:
    """Whether NCCL could load it. A conda environment may have a copy beside the ranks' Python."""
    folders = [*settings.get("LD_LIBRARY_PATH", "").split(":"), os.path.join(os.path.dirname(python), "..", "lib")]
    if any(os.path.exists(os.path.join(folder, name)) for folder in folders if folder for name in VERBS):
        return True
    import ctypes

    for name in filter(None, [settings.get("NCCL_IBVERBS_LIB"), *VERBS]):
        with contextlib.suppress(OSError):
            return bool(ctypes.CDLL(name))
    return False


def rdma_ports(root: str = "/") -> list[RdmaPort] | None:
    """None where there is no /sys to look in."""
    if not os.path.isdir(f"{root}/sys/class"):
        return None
    adapters = f"{root}/sys/class/infiniband"
    return [
        _port(adapter, int(number), f"{adapters}/{adapter}/ports/{number}", _is_accessible(root, adapter))
        for adapter in entries(adapters)
        for number in entries(f"{adapters}/{adapter}/ports")
    ]


def port_status(port: RdmaPort, root: str = "/") -> tuple[RdmaPort, dict[str, int]]:
    """The port with its present state, and its error counters by name."""
    folder = f"{root}/sys/class/infiniband/{port.adapter}/ports/{port.number}"
    counts = {os.path.basename(name): read(f"{folder}/{name}") for name in ERROR_COUNTERS}
    errors = {name: int(count) for name, count in counts.items() if count.isdigit()}
    return structs.replace(port, state=_state(folder)), errors


def _is_accessible(root: str, adapter: str) -> bool:
    """A container shows all of the host's adapters in /sys, even those whose device files it was not given."""
    verbs = f"{root}/sys/class/infiniband_verbs"
    devices = [name for name in entries(verbs) if read(f"{verbs}/{name}/ibdev") == adapter]
    return any(os.access(f"{root}/dev/infiniband/{name}", os.R_OK | os.W_OK) for name in devices)


def _state(folder: str) -> str:
    return read(f"{folder}/state").rpartition(" ")[2]  # The file has "4: ACTIVE".


def _port(adapter: str, number: int, folder: str, accessible: bool) -> RdmaPort:
    state, link_layer = _state(folder), read(f"{folder}/link_layer")
    indexes = sorted(map(int, entries(f"{folder}/gids"))) if link_layer == "Ethernet" and state == "ACTIVE" else []
    gids = [
        Gid(index, address, read(f"{folder}/gid_attrs/types/{index}"), read(f"{folder}/gid_attrs/ndevs/{index}"))
        for index in indexes
        if (address := read(f"{folder}/gids/{index}")) not in _EMPTY_GIDS
    ]
    rate = read(f"{folder}/rate").partition(" (")[0]
    return RdmaPort(
        adapter=adapter, number=number, state=state, link_layer=link_layer, rate=rate, accessible=accessible, gids=gids
    )
