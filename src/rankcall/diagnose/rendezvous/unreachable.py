"""Rules for a node that cannot open the main port, or cannot get through to it."""

from collections.abc import Sequence

from rankcall.diagnose import fixes
from rankcall.diagnose.rendezvous.roll_call import meeting_point, quote_meeting_point
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.rendezvous import Dialled, NodeInfo

_COMPARE = "Compare this address and port with those that the main node prints."
# What was seen, and what to do about it.
_RESULTS = {
    "refused": (
        "The connection is refused: nothing listens on that port, or a firewall rejects it.",
        f"Start the job on the main node. {_COMPARE}",
    ),
    "dropped": (
        "Nothing answers: a firewall drops the packets, or no host has that address.",
        f"{_COMPARE} Let this node through the firewall to TCP port {{port}} there.",
    ),
    "unroutable": (
        "No route leads there: the address is wrong, that host is down, or a firewall rejects it.",
        f"{_COMPARE} Use an address of the main node on a network that this node shares.",
    ),
    "foreign": (
        "Something answers, but no roll call: another program, or a job that has started without this node.",
        f"Put `rankcall` in front of the main node's command too, with the same number of nodes. {_COMPARE}",
    ),
    "other-job": (
        "A rankcall job with another job_id is waiting there.",
        "Give all nodes of one job the same --job_id, and separate jobs separate ports.",
    ),
}


def unreachable(info: NodeInfo, seen: Dialled, own_address: bool) -> Finding:
    """For a node that has not got through to the coordinator. `own_address`: the main address is this host's."""
    if seen.result == "unresolved":
        return _unresolvable(info, seen)
    meaning, fix = _RESULTS[seen.result]
    evidence = [meaning, quote_meeting_point(info)]
    if own_address and info.shape.node_rank.value:
        evidence.append(f"That address is this host's own, but its node rank is {info.shape.node_rank}.")
        fix = f"If this host is the main node, give it rank 0; if not, give it the main node's address. {fix}"
    return Finding(
        code=Code.MAIN_UNREACHABLE,
        summary=f"{info.host} cannot reach the main node at {meeting_point(info.shape)}",
        evidence=evidence,
        fix=fix.format(port=info.shape.main_port.value),
    )


def not_local(info: NodeInfo, seen: Dialled, own_addresses: Sequence[str]) -> Finding:
    """For a main node that nobody has joined, and whose address does not lead back to it."""
    if seen.result == "unresolved":
        return _unresolvable(info, seen)
    address = info.shape.main_address.value
    return Finding(
        code=Code.MAIN_ADDRESS_NOT_LOCAL,
        certainty=Certainty.LIKELY,
        summary=f"{info.host} is node 0, but the main address {address} does not seem to be its own",
        nodes=[info.host],
        evidence=[
            quote_meeting_point(info),
            f"Its own addresses: {words.listing(own_addresses) or 'none but loopback'}.",
            f"Dialling {meeting_point(info.shape)} did not lead back here ({seen.result}), and no node has joined.",
            "A cloud's forwarded address can look like this from the inside and still work.",
        ],
        fix="Use an address of this host on every node. If another host is the main node, give this one another rank.",
    )


def address_replaced(info: NodeInfo) -> Finding:
    """For a one-node job, which needs no address but its own."""
    return Finding(
        code=Code.MAIN_ADDRESS_NOT_LOCAL,
        severity=Severity.WARNING,
        summary=f"the main address {info.shape.main_address} is not this host's; the ranks meet on 127.0.0.1",
        nodes=[info.host],
        evidence=[f"Nodes in this job: {info.shape.nodes}."],
        fix="For one node, leave the address out. For several, set the number of nodes.",
    )


def port_in_use(info: NodeInfo, reason: str, holder: str) -> Finding:
    port = info.shape.main_port
    evidence = [f"Port: {port}.", holder]
    if info.shape.nodes.value > 1:
        evidence.append("If the holder is another node of this job, the two nodes both have rank 0.")
    return Finding(
        code=Code.PORT_IN_USE,
        summary=f"{info.host} cannot listen on port {port.value}: {reason}",
        nodes=[info.host],
        evidence=evidence,
        fix=fixes.ANOTHER_PORT,
    )


def wrong_token(info: NodeInfo, why: str) -> Finding:
    return Finding(
        code=Code.CONFIG_MISMATCH,
        summary=f"the main node at {meeting_point(info.shape)} refused {info.host}: {why}",
        nodes=[info.host],
        fix="Set RANKCALL_TOKEN to the same value on every node, or on none.",
    )


def wrong_version(info: NodeInfo, why: str) -> Finding:
    return Finding(
        code=Code.VERSION_MISMATCH,
        summary=f"the main node at {meeting_point(info.shape)} runs another rankcall than {info.host}: {why}",
        nodes=[info.host],
        fix="Install the same release of rankcall on every node.",
    )


def timed_out(waiting: Finding, seconds: float) -> Finding:
    """A notice as the error that it becomes at the join timeout."""
    return waiting.at(Severity.ERROR).noting(f"Gave up after {words.duration(seconds)} (--join_timeout).")


def _unresolvable(info: NodeInfo, seen: Dialled) -> Finding:
    return Finding(
        code=Code.NAME_UNRESOLVABLE,
        summary=f"{info.host} cannot look up the main node's name, {info.shape.main_address.value}",
        nodes=[info.host],
        evidence=[f"The resolver says: {seen.detail}.", quote_meeting_point(info)],
        fix="Correct the name, use the main node's IP address, or add the name to /etc/hosts on every node.",
    )
