"""What the lines that NCCL and Gloo print show about the paths between ranks.

Where a live rank's exception holds the same message, `diagnose.crash.transport` has the rule.
"""

import re
from collections.abc import Sequence

from rankcall.diagnose import fixes
from rankcall.diagnose.candidates import PEER_DIED, Candidate
from rankcall.diagnose.crash import out_of_step, transport
from rankcall.diagnose.guesses import likely, proven
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import EARLY, LoggedJob
from rankcall.logs.reconstruct.topology import short
from rankcall.model import words
from rankcall.model.backends import GLOO, NCCL
from rankcall.model.codes import Code
from rankcall.model.finding import Finding

_HOST_ONLY = re.compile(r"docker|virbr|br-[\da-f]{12}|veth|usb|idrac")  # Bridges, and links to the host's own BMC.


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
        Candidate(Code.VERSION_MISMATCH, "different releases of NCCL misread each other", fixes.SAME_SOFTWARE),
        out_of_step.VARIABLES_DIFFER,
    ]
    summary = summary if differ else "NCCL could not make sense of what another rank sent it at start-up"
    return likely(Code.VERSION_MISMATCH, summary, *seen[:8], sign, causes=causes, fix=fixes.CHECK_THE_NODES)


def nccl_head_count(job: LoggedJob) -> Finding | None:
    if one := job.decisive(Kind.NCCL_RANK_TWICE):
        fix = "Give each node its own machine_rank (--node_rank)."
        return likely(Code.DUPLICATE_NODE_RANK, "two processes have the same rank", one, causes=[], fix=fix)
    if one := job.decisive(Kind.NCCL_RANKS_DIFFER):
        fix = "Give every node the same number of nodes and the same total number of ranks."
        return proven(Code.CONFIG_MISMATCH, "the ranks disagree about how many they are", one, fix=fix)
    return None


def families_differ(job: LoggedJob) -> Finding | None:
    if one := job.decisive(Kind.FAMILIES_DIFFER):
        summary = "Gloo chose IPv4 on one node and IPv6 on another"
        return proven(Code.WRONG_INTERFACE, summary, one, fix=fixes.choose_interface(GLOO.interface_variable))
    return None


def sizes_clash(job: LoggedJob) -> Finding | None:
    return out_of_step.sizes_clash(one) if (one := job.decisive(Kind.NCCL_TRUNCATED)) else None


def rdma_fault(job: LoggedJob) -> Finding | None:
    found = job.log.all(Kind.RDMA_FAILED)
    # A failed completion is fatal by itself. NCCL may try the set-up of a connection again.
    fatal = any(one["status"] for one in found) and not job.log.first(Kind.FINISHED)
    if not found or not (fatal or job.log.first(Kind.NCCL_FAILED, Kind.WORK)):
        return None
    one = next((one for one in found if one["status"] != transport.FLUSHED), found[0])  # A flush follows another error.
    # Only rank 0 prints progress, so a log without any may be of any age. The watchdog's numbers tell.
    numbers = [work.number("seq") or 0 for work in job.log.all(Kind.WORK)]
    early = all(0 < number < EARLY for number in numbers) and bool(
        numbers or "ibv_modify_qp" in one.text or "incompatible" in one.text
    )
    host = job.topology.host(one.place.source)
    return transport.rdma_failed(host, one["peer"], one["status"], early and not job.trained, one)


def rdma_event(job: LoggedJob) -> Finding | None:
    """NCCL logs the events of every port of an adapter, also of those that the job does not use."""
    if not (one := job.log.first(Kind.RDMA_EVENT)) or not job.log.first(Kind.NCCL_FAILED, Kind.WORK):
        return None
    causes = [transport.FABRIC, PEER_DIED]
    return likely(
        Code.RDMA_FAULT,
        "an RDMA adapter reported an error, and NCCL failed",
        one,
        causes=causes,
        fix=fixes.TRY_THE_LINKS,
    )


def gloo_cannot_connect(job: LoggedJob) -> Finding | None:
    found = job.log.all(Kind.GLOO_DIAL_FAILED)
    if not found or not job.failed:
        return None
    one = next((one for one in found if one["local"]), None) or next((one for one in found if one["address"]), found[0])
    fallback = job.log.first(Kind.GLOO_LOOPBACK)
    address = one["address"] or ("127.0.0.1" if fallback else "")
    if not address and re.search("Connection (?:reset|closed)|Broken pipe|wait timeout|Socket Timeout", one.text):
        return None  # The store's error, passed on.
    return transport.gloo_cannot_connect(address, one["local"], job.topology.several_nodes, fallback, one)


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
    addresses = (launch.text("address") for launch in job.topology.launches)
    main = next(filter(transport.IPV4.fullmatch, addresses), "")
    taken = [one["address"] for one in chosen]
    several = job.topology.several_nodes
    return transport.nccl_cannot_connect(dial["address"], dial["why"], several, main, taken, *chosen[:4], dial)


def _unusable_choice(chosen: Sequence[Match], dial: Match | None) -> Finding | None:
    """Addresses that cannot work between hosts, whether NCCL then fails or hangs."""
    if len(chosen) < 2:
        return None
    dialled = [one for one in chosen if dial and dial["address"] == one["address"]]
    own = [one for one in chosen if one["interface"] == "lo"]
    if own := own or [one for one in dialled if _HOST_ONLY.match(one["interface"])]:
        summary = f"NCCL chose the interface {own[0]['interface']}, which other hosts cannot reach"
        nodes = [one["host"] for one in own]
        fix = fixes.choose_interface(NCCL.interface_variable)
        return proven(Code.WRONG_INTERFACE, summary, *own[:4], dial, nodes=nodes, fix=fix)
    if len({one["address"] for one in chosen}) == 1 and dial:
        summary = f"every node tells the others to dial {chosen[0]['address']}, an address behind its own bridge"
        return proven(Code.ADDRESS_TRANSLATED, summary, *chosen[:4], dial, fix=fixes.ONE_NETWORK)
    return None
