"""A node's addresses, and those that Gloo and NCCL would advertise, by the rules of their own sources."""

import hashlib
import ipaddress
import os
import socket
from collections.abc import Mapping, Sequence

from rankcall.collect.host.resources import read
from rankcall.model.backends import selects
from rankcall.model.network import Advert, Endpoint

MAX_OTHERS = 12
_FAMILIES = {"AF_INET": 4, "AF_INET6": 6}


def endpoints() -> list[Endpoint]:
    """In the order of getifaddrs, which both libraries follow: all IPv4 addresses, then all IPv6 ones."""
    import psutil

    states, found = psutil.net_if_stats(), []
    for name, addresses in psutil.net_if_addrs().items():
        for entry in addresses:
            if entry.family not in (socket.AF_INET, socket.AF_INET6) or not (state := states.get(name.split(":")[0])):
                continue
            address, _, zone = entry.address.partition("%")
            prefix = int(ipaddress.ip_address(entry.netmask or 0)).bit_count()
            scope = socket.if_nametoindex(zone) if zone else 0
            tunnel = "pointopoint" in state.flags
            found.append(Endpoint(name, address, prefix, scope, state.mtu, state.speed, state.isup, tunnel))
    return sorted(found, key=lambda e: socket.if_nametoindex(e.interface) if e.family == 6 else 0)


def stack() -> str:
    """Equal only for processes that share a loopback interface."""
    boot = read("/proc/sys/kernel/random/boot_id")
    if not boot or not os.path.exists("/proc/self/ns/net"):
        return ""
    return hashlib.sha256(f"{boot} {os.stat('/proc/self/ns/net').st_ino}".encode()).hexdigest()[:16]


def port_range() -> tuple[int, int]:
    """The ports from which the kernel picks those that Gloo and NCCL listen on."""
    low, high = (read("/proc/sys/net/ipv4/ip_local_port_range") or "32768 60999").split()
    return int(low), int(high)


def probes_mtu() -> bool:
    """Whether TCP tries smaller packets when large ones go unanswered. It waits some seconds before it does."""
    return read("/proc/sys/net/ipv4/tcp_mtu_probing") in ("1", "2")


def gloo_advert(known: Sequence[Endpoint], environ: Mapping[str, str]) -> Advert:
    """This may wait for a name server, as Gloo would."""
    wanted = environ.get("GLOO_SOCKET_IFNAME", "")
    first = _first_of_each(known)
    by_user = len(wanted) > 1  # torch overlooks a value of one character.
    if by_user:
        names = wanted.removesuffix(",").split(",")
        chosen = [first[name] for name in names] if all(name in first for name in names) else []
        reason = f"GLOO_SOCKET_IFNAME is {wanted}"
    elif own := _address_of_own_name(known):
        chosen, reason = [own], "the host's own name resolves to that address"
    else:
        chosen, reason = [Endpoint("lo", "127.0.0.1", 8)], "the host's own name resolves to none of its addresses"
    return Advert(chosen=chosen, others=_others(first, chosen), reason=reason, variable=wanted, by_user=by_user)


def nccl_advert(known: Sequence[Endpoint], environ: Mapping[str, str], settings: Mapping[str, str]) -> Advert:
    """The interface of NCCL's bootstrap. `settings` is `environ` together with nccl.conf."""
    family = _FAMILIES.get(settings.get("NCCL_SOCKET_FAMILY", ""))
    usable = [e for e in known if e.running and e.address != "::1" and family in (None, e.family)]
    wanted, variable = settings.get("NCCL_SOCKET_IFNAME", ""), environ.get("NCCL_SOCKET_IFNAME", "")
    if root := settings.get("NCCL_COMM_ID"):
        reason = "NCCL_COMM_ID chooses by subnet"
        return Advert(chosen=_in_subnet_of(root, known)[:1], reason=reason, variable=variable, by_user=True)
    by_user = len(wanted) > 1
    patterns = [wanted] if by_user else ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"]
    chosen = [endpoint for pattern in patterns for endpoint in usable if selects(pattern, endpoint.interface)][:1]
    reason = f"NCCL_SOCKET_IFNAME is {wanted}" + ("" if wanted == variable else " in nccl.conf")
    return Advert(
        chosen=chosen,
        others=_others(_first_of_each(usable), chosen),
        reason=reason if by_user else "that interface comes first in NCCL's order",
        variable=variable,
        by_user=by_user,
    )


def _first_of_each(known: Sequence[Endpoint]) -> dict[str, Endpoint]:
    first: dict[str, Endpoint] = {}
    for endpoint in known:
        first.setdefault(endpoint.interface, endpoint)
    return first


def _others(first: Mapping[str, Endpoint], chosen: Sequence[Endpoint]) -> list[Endpoint]:
    # A Kubernetes node has an interface for each pod, each with only a link-local address.
    others = [e for e in first.values() if e.running and not e.scope and e.interface != "lo" and e not in chosen]
    return sorted(others, key=lambda e: e.interface.startswith(("docker", "br-", "virbr", "veth")))[:MAX_OTHERS]


def _address_of_own_name(known: Sequence[Endpoint]) -> Endpoint | None:
    """The first that can be bound, even a loopback one."""
    try:
        answers = socket.getaddrinfo(socket.gethostname().encode(), None, type=socket.SOCK_STREAM)
    except OSError:
        return None
    for family, kind, _, _, place in answers:
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(place)
        except OSError:
            continue
        address = str(place[0]).partition("%")[0]
        return next((endpoint for endpoint in known if endpoint.address == address), Endpoint("lo", address, 8))
    return None


def _in_subnet_of(root: str, known: Sequence[Endpoint]) -> list[Endpoint]:
    place = socket.getaddrinfo(root.rpartition(":")[0].strip("[]"), None, type=socket.SOCK_STREAM)[0][4]
    address = ipaddress.ip_address(place[0])
    return [endpoint for endpoint in known if address in endpoint.subnet]
