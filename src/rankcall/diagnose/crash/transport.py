"""What a backend's own error says about the network, where preflight has not found the path broken.

A live rank gives that error in its exception. A log may also have it as a line by itself, so the rules take its fields.
"""

import re
from collections.abc import Iterable, Sequence

from rankcall.diagnose import fixes
from rankcall.diagnose.candidates import FIREWALL, NODE_LOST, PEER_DIED, RDMA, TRANSLATED, WRONG_INTERFACE, Candidate
from rankcall.diagnose.fixes import CHECK_THE_NODES as CHECK
from rankcall.diagnose.guesses import likely, proven
from rankcall.diagnose.secondary_failures import said
from rankcall.model.backends import GLOO, NCCL
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import JobSnapshot, RankView

CODES = frozenset([Code.WRONG_INTERFACE, Code.ADDRESS_TRANSLATED, Code.DATA_PATH_BLOCKED, Code.RDMA_FAULT])

# gloo/transport/tcp, and NCCL's socket.cc, net_ib.cc and its plugin for libfabric (AWS EFA).
GLOO_RETRIED = r"local=\[(?P<local>[\da-f.:]{3,45})\].{0,300}?remote=\[(?P<address>[\da-f.:]{3,45})\]"
GLOO_DIAL = (
    r"(?:connectFullMesh failed|\] connect|timed out connecting|\] Connect timeout)"
    r"(?:.{0,300}?(?:remote=|connect |timeout |^|(?<= ))\[(?P<address>[\da-f.:]{3,45})\]:)?"
)
NCCL_DIAL = (
    r"(?:[Ss]ocket\w{1,20}: |Net : |WARN )[Cc]onnect to (?P<address>[\w.:%-]{1,80})<\d{1,5}> "
    r"(?:failed :|returned) (?P<why>[A-Za-z ]{1,60})"
)
RDMA_COMPLETION = (
    r"Got completion (?:from peer (?P<peer>[\w.:%-]{1,80})<\d{1,5}> )?with "
    r"(?:error |status=(?:\w{1,40}\()?)(?P<status>\d{1,12})|NET/OFI Request .{0,60}?completed with error"
)
RETRIES_EXCEEDED, FLUSHED = "12", "5"  # ibv_wc_status, from rdma-core's verbs.h.

FABRIC = Candidate(
    Code.RDMA_FAULT,
    "a link, an adapter or a switch failed, or congestion outlasted NCCL_IB_TIMEOUT",
    "Check the ports of both nodes with `ibstat`, and raise NCCL_IB_TIMEOUT to 22.",
)
_LOOPBACK = re.compile(r"127\.|::1$")
_LINK_LOCAL = re.compile(r"169\.254\.|fe80:")
_PRIVATE = re.compile(r"10\.|192\.168\.|172\.(?:1[6-9]|2\d|3[01])\.")
_DOCKER_DEFAULT = "172.17."
IPV4 = re.compile(r"\d+\.\d+\.\d+\.\d+")


def cause(bystanders: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    """For a job on several nodes in which every failed rank says only that it lost a peer."""
    if len({view.host for view in snapshot.ranks if view.host}) < 2:
        return None
    for view in bystanders:
        for line in said(view).splitlines():
            if (seen := re.search(RDMA_COMPLETION, line)) and seen["status"] != FLUSHED:
                return rdma_failed(view.host, seen["peer"] or "", seen["status"] or "", False, line)
            if seen := re.search(NCCL_DIAL, line):
                return nccl_cannot_connect(seen["address"], seen["why"], True, "", (), line)
            if (seen := re.search(GLOO_RETRIED, line) or re.search(GLOO_DIAL, line)) and seen["address"]:
                return gloo_cannot_connect(seen["address"], seen.groupdict().get("local", ""), True, line)
    return None


def gloo_cannot_connect(address: str, local: str, several_nodes: bool, *evidence: object) -> Finding:
    """A rank at the address `local` failed to dial `address`. Either may be unknown."""
    wrong = WRONG_INTERFACE._replace(fix=fixes.choose_interface(GLOO.interface_variable))
    if _LOOPBACK.match(address):
        summary = f"Gloo told the other nodes to dial {address}, which is each host's own address"
        why = "Gloo takes GLOO_SOCKET_IFNAME or, without it, whatever the host's name resolves to."
        if several_nodes:
            return proven(Code.WRONG_INTERFACE, summary, *evidence, why, fix=wrong.fix)
        died = PEER_DIED._replace(why="if the job has one node only, the rank that listened there had died")
        return likely(Code.WRONG_INTERFACE, summary, *evidence, why, causes=[wrong, died], fix="")
    summary = f"the ranks met, but Gloo could not connect them{f' at {address}' if address else ''}"
    own = address and address == local and several_nodes
    if own or address.startswith(_DOCKER_DEFAULT) or _LINK_LOCAL.match(address):
        note = own and "That is the dialling host's own address too, as with Docker's bridge on every host."
        return likely(Code.WRONG_INTERFACE, summary, *evidence, note, causes=[wrong, TRANSLATED], fix=CHECK)
    return likely(Code.DATA_PATH_BLOCKED, summary, *evidence, causes=[FIREWALL, wrong, TRANSLATED], fix=CHECK)


def nccl_cannot_connect(
    address: str, why: str, several_nodes: bool, main: str, chosen: Iterable[str], *evidence: object
) -> Finding:
    """`why` is the system's error. `main` is the main node's address, and `chosen` are those that NCCL took."""
    summary = f"the ranks met on the main port, but NCCL could not connect{f' to {address}' if address else ''}"
    wrong = WRONG_INTERFACE._replace(fix=fixes.choose_interface(NCCL.interface_variable))
    if _LOOPBACK.match(address) and several_nodes:
        return proven(Code.WRONG_INTERFACE, summary, *evidence, fix=wrong.fix)
    # No netmask is known, so addresses that differ in their first 16 bits are taken to be on different networks.
    networks = {tuple(text.split(".")[:2]) for text in [main, *chosen, address] if IPV4.match(text)}
    if address.startswith(_DOCKER_DEFAULT) or (main and _PRIVATE.match(address) and not _PRIVATE.match(main)):
        causes = [TRANSLATED, wrong, FIREWALL]
    elif len(networks) > 1 or _LINK_LOCAL.match(address):
        causes = [wrong, FIREWALL]
    else:
        causes = [FIREWALL, wrong, *([PEER_DIED] if "refused" in why or "abort" in why else [])]
    return likely(causes[0].code, summary, *evidence, causes=causes, fix=CHECK)


def rdma_failed(host: str, peer: str, status: str, first: bool, *evidence: object) -> Finding:
    """With `first`, no transfer had worked before this one."""
    where = (f" from {host}" if host else "") + (f" to {peer}" if peer else "")
    if first:
        meaning = status == RETRIES_EXCEEDED and "Status 12: no packet was answered, though the set-up over TCP worked."
        return proven(Code.RDMA_FAULT, f"the first RDMA transfer{where} failed", *evidence, meaning, fix=fixes.RDMA)
    causes = [FABRIC, RDMA, NODE_LOST]
    summary = f"an RDMA transfer{where} failed"
    return likely(Code.RDMA_FAULT, summary, *evidence, causes=causes, fix=fixes.TRY_THE_LINKS)
