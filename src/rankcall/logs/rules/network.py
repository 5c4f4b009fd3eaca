"""What NCCL's and Gloo's own messages show about the paths between ranks."""

import re
from collections.abc import Sequence

from rankcall.diagnose import fixes
from rankcall.diagnose.secondary_failures import said
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import CHECK, EARLY, STUCK, TEST, LoggedJob, likely, proven
from rankcall.logs.reconstruct.topology import short
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding

_LOOPBACK = re.compile(r"127\.|::1$")
_LINK_LOCAL = re.compile(r"169\.254\.|fe80:")
_PRIVATE = re.compile(r"10\.|192\.168\.|172\.(?:1[6-9]|2\d|3[01])\.")
_DOCKER_DEFAULT = "172.17."
_HOST_ONLY = re.compile(r"docker|virbr|br-[\da-f]{12}|veth|usb|idrac")  # Bridges, and links to the host's own BMC.
_IPV4 = re.compile(r"\d+\.\d+\.\d+\.\d+")
_BLOCKED = (Code.DATA_PATH_BLOCKED, "a firewall lets the main port through, but not the ports that the kernel picks")
_WRONG = (Code.WRONG_INTERFACE, "the address is on an interface that the other nodes cannot reach")
_TRANSLATED = (Code.ADDRESS_TRANSLATED, "the nodes reach each other only through NAT or a container's bridge")
# ibv_wc_status, from rdma-core's verbs.h.
_RETRIES_EXCEEDED, _FLUSHED = "12", "5"


def _choose(variable: str) -> str:
    return f"Set {variable} on every node to the interface that the nodes share; `ip -br addr` lists them."


def versions_differ(job: LoggedJob) -> Finding | None:
    versions: dict[str, Match] = {}
    for one in job.log.all(Kind.NCCL_VERSION):
        versions.setdefault(one["version"], one)
    sign = job.log.first(Kind.NCCL_VERSIONS_DIFFER, Kind.NCCL_GIBBERISH)
    differ = len(versions) > 1 and job.log.first(Kind.NCCL_FAILED) and not job.trained
    if not job.failed or not (sign or differ):
        return None
    seen = [f"{job.topology.name(one.place.source)} has {version} ({one.place})." for version, one in versions.items()]
    summary = "the nodes run different versions of NCCL" + f": {words.listing(list(versions))}" * (len(versions) > 1)
    if sign and (len(versions) > 1 or sign.kind is Kind.NCCL_VERSIONS_DIFFER):
        return proven(Code.VERSION_MISMATCH, summary, *seen[:8], sign, fix=fixes.SAME_SOFTWARE)
    causes = [
        (Code.VERSION_MISMATCH, "different releases of NCCL misread each other's first messages"),
        (Code.ENV_MISMATCH, "an NCCL_ variable differs between the nodes"),
    ]
    summary = summary if differ else "NCCL could not make sense of what another rank sent it at start-up"
    return likely(Code.VERSION_MISMATCH, summary, *seen[:8], sign, causes=causes, fix=CHECK)


def nccl_head_count(job: LoggedJob) -> Finding | None:
    if one := job.decisive(Kind.NCCL_RANK_TWICE):
        fix = "Give each node its own machine_rank (--node_rank)."
        return likely(Code.DUPLICATE_NODE_RANK, "two processes have the same rank", one, causes=[], fix=fix)
    if one := job.decisive(Kind.NCCL_RANKS_DIFFER):
        fix = "Give every node the same number of nodes and the same total number of ranks."
        return proven(Code.CONFIG_MISMATCH, "the ranks disagree about how many they are", one, fix=fix)
    return None


def no_interface(job: LoggedJob) -> Finding | None:
    if one := job.decisive(Kind.NO_INTERFACE):
        variable = "GLOO_SOCKET_IFNAME" if one["name"] else "NCCL_SOCKET_IFNAME"
        summary = f"{variable} names no interface that this node has"
        return proven(
            Code.WRONG_INTERFACE, summary, one, nodes=[job.topology.host(one.place.source)], fix=_choose(variable)
        )
    if one := job.decisive(Kind.FAMILIES_DIFFER):
        summary = "Gloo chose IPv4 on one node and IPv6 on another"
        return proven(Code.WRONG_INTERFACE, summary, one, fix=_choose("GLOO_SOCKET_IFNAME"))
    return None


def rdma_fault(job: LoggedJob) -> Finding | None:
    found = job.log.all(Kind.RDMA_FAILED)
    # A failed completion is fatal by itself. NCCL may try the set-up of a connection again.
    fatal = any(one["status"] for one in found) and not job.log.first(Kind.FINISHED)
    if not found or not (fatal or job.log.first(Kind.NCCL_FAILED, Kind.WORK)):
        return None
    one = next((one for one in found if one["status"] != _FLUSHED), found[0])  # A flush follows another error.
    where = f" from {host}" if (host := job.topology.host(one.place.source)) else ""
    where += f" to {one['peer']}" * bool(one["peer"])
    # Only rank 0 prints progress, so a log without any may be of any age. The watchdog's numbers tell.
    numbers = [work.number("seq") or 0 for work in job.log.all(Kind.WORK)]
    early = all(0 < number < EARLY for number in numbers) and (numbers or not one["status"])
    if early and not job.trained:
        meaning = one["status"] == _RETRIES_EXCEEDED and "Status 12: no packet was answered, though TCP set-up worked."
        return proven(
            Code.RDMA_FAULT,
            f"the first RDMA transfer{where} failed",
            one,
            meaning,
            fix="Set NCCL_IB_HCA, and on RoCE NCCL_IB_GID_INDEX, to an adapter and GID that the nodes share, with "
            "equal MTUs: `rankcall check` lists them. NCCL_IB_DISABLE=1 trains over TCP meanwhile, more slowly.",
        )
    causes = [
        (Code.RDMA_FAULT, "a link, an adapter or a switch failed, or congestion outlasted NCCL_IB_TIMEOUT"),
        (Code.NODE_LOST, "the peer died: read its log"),
    ]
    return likely(Code.RDMA_FAULT, f"an RDMA transfer{where} failed", one, causes=causes, fix=TEST)


def rdma_event(job: LoggedJob) -> Finding | None:
    """NCCL logs the events of every port of an adapter, also of those that the job does not use."""
    if not (one := job.log.first(Kind.RDMA_EVENT)) or not job.log.first(Kind.NCCL_FAILED, Kind.WORK):
        return None
    causes = [(Code.RDMA_FAULT, "a link or an adapter failed, if the job used that port"), STUCK]
    return likely(Code.RDMA_FAULT, "an RDMA adapter reported an error, and NCCL failed", one, causes=causes, fix=TEST)


def p2p_refused(job: LoggedJob) -> Finding | None:
    if job.log.first(Kind.NCCL_FAILED) and (one := job.log.first(Kind.P2P_FAILED)) and _only_nccl_failed(job):
        fix = f"{TEST} NCCL_P2P_DISABLE=1 gets round it, more slowly."
        nodes = [job.topology.host(one.place.source)]
        return proven(Code.GPU_P2P_BROKEN, "two GPUs cannot reach each other's memory", one, nodes=nodes, fix=fix)
    return None


def _only_nccl_failed(job: LoggedJob) -> bool:
    return all("NCCL" in said(view) for view in job.own_faults)


def gloo_cannot_connect(job: LoggedJob) -> Finding | None:
    found = job.log.all(Kind.GLOO_DIAL_FAILED)
    if not found or not job.failed:
        return None
    one = next((one for one in found if one["local"]), None) or next((one for one in found if one["address"]), found[0])
    address, fallback, fix = one["address"], job.log.first(Kind.GLOO_LOOPBACK), _choose("GLOO_SOCKET_IFNAME")
    if _LOOPBACK.match(address) or (fallback and not address):
        summary = f"Gloo told the other nodes to dial {address or 'loopback'}, which is each host's own address"
        why = "Gloo takes GLOO_SOCKET_IFNAME or, without it, whatever the host's name resolves to."
        if job.topology.several_nodes:
            return proven(Code.WRONG_INTERFACE, summary, fallback, one, why, fix=fix)
        causes = [_WRONG, (Code.RANK_CRASHED, "if the job has one node only, the rank that listened there had died")]
        return likely(Code.WRONG_INTERFACE, summary, fallback, one, why, causes=causes, fix=fix)
    summary = f"the ranks met, but Gloo could not connect them{f' at {address}' if address else ''}"
    own = address and address == one["local"] and job.topology.several_nodes
    if own or address.startswith(_DOCKER_DEFAULT) or _LINK_LOCAL.match(address):
        note = own and "That is the dialling host's own address too, as with Docker's bridge on every host."
        return likely(Code.WRONG_INTERFACE, summary, one, note, causes=[_WRONG, _TRANSLATED], fix=f"{fix} {CHECK}")
    if not address and re.search("Connection (?:reset|closed)|Broken pipe|wait timeout|Socket Timeout", one.text):
        return None  # The store's error, passed on.
    return likely(Code.DATA_PATH_BLOCKED, summary, one, causes=[_BLOCKED, _WRONG, _TRANSLATED], fix=CHECK)


def nccl_cannot_connect(job: LoggedJob) -> Finding | None:
    dial = job.log.first(Kind.NCCL_DIAL_FAILED)
    chosen = list({short(one["host"]): one for one in job.log.all(Kind.NCCL_ADDRESS)}.values())
    ready = job.trained or any(one["stage"] == "COMPLETE" for one in job.log.all(Kind.NCCL_RANK))
    if not dial and (ready or len(chosen) < 2):
        return None
    if found := None if ready else _unusable_choice(chosen, dial):
        return found
    if not dial or not (job.failed or job.ends_on(dial.place)) or job.trained:
        return None
    address = dial["address"]
    summary = f"the ranks met on the main port, but NCCL could not connect{f' to {address}' if address else ''}"
    if _LOOPBACK.match(address) and job.topology.several_nodes:
        return proven(Code.WRONG_INTERFACE, summary, dial, fix=_choose("NCCL_SOCKET_IFNAME"))
    main = next((text for launch in job.topology.launches if _IPV4.fullmatch(text := launch.text("address"))), "")
    if address.startswith(_DOCKER_DEFAULT) or (main and _PRIVATE.match(address) and not _PRIVATE.match(main)):
        fix = f"{fixes.ONE_NETWORK} {CHECK}"
        return likely(Code.ADDRESS_TRANSLATED, summary, dial, causes=[_TRANSLATED, _WRONG, _BLOCKED], fix=fix)
    networks = {_network(text) for text in [main, *(one["address"] for one in chosen), address] if _IPV4.match(text)}
    if len(networks) > 1 or _LINK_LOCAL.match(address):
        fix = f"{_choose('NCCL_SOCKET_IFNAME')} {CHECK}"
        return likely(Code.WRONG_INTERFACE, summary, *chosen[:4], dial, causes=[_WRONG, _BLOCKED], fix=fix)
    causes = [_BLOCKED, _WRONG]
    if "refused" in dial["why"] or "abort" in dial["why"]:
        causes.append((Code.RANK_CRASHED, "the rank that listened there had died: read its log"))
    fix = f"Allow all TCP ports between the nodes. {CHECK}"
    return likely(Code.DATA_PATH_BLOCKED, summary, dial, causes=causes, fix=fix)


def _unusable_choice(chosen: Sequence[Match], dial: Match | None) -> Finding | None:
    """Addresses that cannot work between hosts, whether NCCL then fails or hangs."""
    if len(chosen) < 2:
        return None
    dialled = [one for one in chosen if dial and dial["address"] == one["address"]]
    own = [one for one in chosen if one["interface"] == "lo"]
    if own := own or [one for one in dialled if _HOST_ONLY.match(one["interface"])]:
        summary = f"NCCL chose the interface {own[0]['interface']}, which other hosts cannot reach"
        nodes = [one["host"] for one in own]
        return proven(Code.WRONG_INTERFACE, summary, *own[:4], dial, nodes=nodes, fix=_choose("NCCL_SOCKET_IFNAME"))
    if len({one["address"] for one in chosen}) == 1 and dial:
        summary = f"every node tells the others to dial {chosen[0]['address']}, an address behind its own bridge"
        return proven(Code.ADDRESS_TRANSLATED, summary, *chosen[:4], dial, fix=fixes.ONE_NETWORK)
    return None


def _network(address: str) -> str:
    """A log shows no netmask. Addresses that differ in their first 16 bits are taken to be on different networks."""
    return ".".join(address.split(".")[:2])
