"""Whether the RDMA ports and addresses that NCCL would take can carry traffic."""

import ipaddress
import re
from collections.abc import Iterator, Mapping, Sequence

from rankcall.diagnose.host.risks import risk
from rankcall.model import words
from rankcall.model.backends import selects
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Severity
from rankcall.model.hosts import Gid, RdmaPort, Result, not_checked

LINK_LAYERS = ("InfiniBand", "Ethernet")  # NCCL passes over others, such as EFA, which has its own plugin.
PICKS_ITS_GID = (2, 21)  # Older releases of NCCL take index 0, which is link-local.


def ports_in_use(ports: Sequence[RdmaPort], settings: Mapping[str, str]) -> list[RdmaPort]:
    return [port for port in _selected(ports, settings) if port.accessible]


def _selected(ports: Sequence[RdmaPort], settings: Mapping[str, str]) -> list[RdmaPort]:
    if _switched_off(settings):
        return []
    wanted = settings.get("NCCL_IB_HCA", "")
    return [port for port in ports if _is_up(port) and selects(wanted, port.adapter, port.number)]


def rdma(ports: Sequence[RdmaPort] | None, settings: Mapping[str, str], nccl: str, has_verbs: bool = True) -> Result:
    """`nccl` is its version, if known. `has_verbs`: libibverbs was found."""
    if _switched_off(settings):
        return not_checked("RDMA is switched off")
    if ports is None:
        return not_checked("no /sys")
    if not settings.get("NCCL_IB_HCA") and not any(port.link_layer in LINK_LAYERS for port in ports):
        return not_checked("no InfiniBand or RoCE adapter")
    used = ports_in_use(ports, settings)
    inventory = [_describe(port) for port in ports[:16]] or ["There is no adapter in /sys/class/infiniband."]
    if (selected := _selected(ports, settings)) and not (used and has_verbs):
        return Result("no port in use", [_cannot_open(selected, bool(used), has_verbs)])
    findings = [
        risk(Code.RDMA_FAULT, summary, [why, *inventory], _fix(ports), likely=likely)
        for summary, why, likely in [*_port_faults(ports, used, settings), *_gid_faults(used, settings, nccl)]
    ]
    if not used and not findings:  # Many servers have an adapter that is not plugged in.
        evidence = ["NCCL will use TCP, which is slower.", *inventory]
        findings = [risk(Code.RDMA_FAULT, "no RDMA port is up", evidence, _fix(ports)).at(Severity.NOTE)]
    if len({port.link_layer for port in used}) > 1:
        # Many nodes have InfiniBand for training and Ethernet for storage, and NCCL takes the ports nearest each GPU.
        evidence = ["NCCL fails if it happens to pair one kind with the other.", *inventory]
        mixed = risk(Code.RDMA_FAULT, "both InfiniBand and RoCE ports are up", evidence, _fix(ports), likely=True)
        findings.append(mixed.at(Severity.NOTE))
    return Result("; ".join(map(_describe, used[:16])) or "no port in use", findings)


def _cannot_open(ports: Sequence[RdmaPort], has_devices: bool, has_verbs: bool) -> Finding:
    evidence, steps = [f"These ports are up: {words.listing([port.name for port in ports])}."], []
    if not has_devices:
        evidence.append("Their device files in /dev/infiniband are missing, or closed to this user.")
        steps.append("Docker needs `--device=/dev/infiniband`; Kubernetes, an RDMA device plugin's resource.")
    if not has_verbs:
        evidence.append("libibverbs.so.1 was not found.")
        steps.append("Install rdma-core (Debian and Ubuntu: `libibverbs1` and `ibverbs-providers`).")
    summary = "NCCL would fall back to TCP, since it cannot open the RDMA adapters"
    return risk(Code.RDMA_FAULT, summary, evidence, " ".join(steps), likely=has_devices)


def _port_faults(
    ports: Sequence[RdmaPort], used: Sequence[RdmaPort], settings: Mapping[str, str]
) -> Iterator[tuple[str, str, bool]]:
    wanted = settings.get("NCCL_IB_HCA", "")
    stated = f"NCCL_IB_HCA is {wanted[:200]}."
    # Only an adapter's whole name must have a port that is up. A prefix such as mlx5 also matches unplugged ones.
    names = [] if wanted.startswith("^") else [entry.split(":")[0] for entry in wanted.lstrip("=").split(",")]
    adapters = {port.adapter for port in ports}
    lacking = [name for name in names if name in adapters and not any(port.adapter == name for port in used)]
    lacking += [name for name in names if not any(adapter.startswith(name) for adapter in adapters)]
    if wanted and not used:
        yield "NCCL_IB_HCA selects no RDMA port that is up", f"{stated} NCCL will fall back to TCP.", False
    elif lacking:
        yield "NCCL_IB_HCA names an adapter that is down or missing", f"{stated} See {words.listing(lacking)}.", False


def _gid_faults(used: Sequence[RdmaPort], settings: Mapping[str, str], nccl: str) -> Iterator[tuple[str, str, bool]]:
    roce = [port for port in used if port.link_layer == "Ethernet"]
    given = re.match(r"[0-9]{1,9}", settings.get("NCCL_IB_GID_INDEX", ""))
    is_old = bool(nccl) and tuple(map(int, re.findall(r"[0-9]+", nccl)[:2])) < PICKS_ITS_GID
    if given or is_old:
        index = int(given[0]) if given else 0
        why = f"NCCL_IB_GID_INDEX is {index}" if given else f"NCCL {nccl} takes index 0 unless it is told another"
        if empty := [port.name for port in roce if index not in {gid.index for gid in port.gids}]:
            yield "NCCL's GID index names an empty entry", f"{why}; {words.listing(empty)} has none there.", False
        elif local := [p.name for p in roce if _routable(p) and index not in {gid.index for gid in _routable(p)}]:
            why += f"; on {words.listing(local)} that entry is link-local or RoCE v1, which no router forwards."
            yield "NCCL's GID index names an address that cannot be routed", why, True
    bare = [port.name for port in roce if not _routable(port)]
    if bare and len(bare) < len(roce):
        yield "NCCL would use a RoCE port that has no IP address", f"See {words.listing(bare)}.", True


def _fix(ports: Sequence[RdmaPort]) -> str:
    up = [port for port in ports if _is_up(port) and port.accessible]
    infiniband = [port for port in up if port.link_layer == "InfiniBand"]
    usable = infiniband or [port for port in up if _routable(port)]
    if not usable:
        return "Bring a port up (see `ibstat`), or set NCCL_IB_DISABLE=1. A container needs /dev/infiniband."
    fix = f"export NCCL_IB_HCA=={','.join(port.name for port in usable)}"
    if infiniband:
        return fix
    common = set.intersection(*({gid.index for gid in _routable(port)} for port in usable))
    return f"{fix} NCCL_IB_GID_INDEX={min(common)}" if common else f"{fix}; unset NCCL_IB_GID_INDEX"


def _describe(port: RdmaPort) -> str:
    kind = "RoCE" if port.link_layer == "Ethernet" else port.link_layer
    text = " ".join(filter(None, [port.name, kind, port.state, port.rate]))
    if not port.accessible:
        return f"{text}, not in /dev/infiniband"
    if kind != "RoCE" or not _is_up(port):
        return text
    gids = [f"{gid.index} ({' on '.join(filter(None, [_readable(gid), gid.interface]))})" for gid in _routable(port)]
    return f"{text}, usable GID index {words.listing(gids, 3)}" if gids else f"{text}, no routable GID"


def _readable(gid: Gid) -> str:
    address = ipaddress.IPv6Address(gid.address)
    return str(address.ipv4_mapped or address)


def _routable(port: RdmaPort) -> list[Gid]:
    return [gid for gid in port.gids if "v1" not in gid.kind and not gid.address.startswith("fe80:")]


def _is_up(port: RdmaPort) -> bool:
    return port.state == "ACTIVE" and port.link_layer in LINK_LAYERS


def _switched_off(settings: Mapping[str, str]) -> bool:
    return settings.get("NCCL_IB_DISABLE", "0") not in ("0", "") or settings.get("NCCL_NET", "").lower() == "socket"
