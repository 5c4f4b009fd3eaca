"""Rules over the roll call: nodes that disagree about who is in the job, and nodes that have not come."""

from collections.abc import Callable, Iterator, Sequence

from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding
from rankcall.model.rendezvous import NodeInfo, RollCall
from rankcall.model.request import Shape
from rankcall.model.setting import Setting

IN_TOUCH_FOR = 5.0  # After the last word on the side port.


def conflicts(roll: RollCall) -> Iterator[Finding]:
    """Only who is in the job must agree. Unequal ranks per node, or another address for the main node, are legal."""
    yield from _disagreement(roll, "the number of nodes", lambda shape: shape.nodes, "Give every node the same value.")
    yield from _disagreement(
        roll,
        "the total number of ranks",
        lambda shape: shape.world,
        "num_processes is the total over all nodes: give every node the same value. "
        "For unequal nodes, leave it out and use --nproc_per_node.",
    )
    yield from duplicate_node_ranks(roll)


def duplicate_node_ranks(roll: RollCall) -> Iterator[Finding]:
    main, *others = roll.nodes
    claims: dict[int, list[NodeInfo]] = {0: [main]}  # Under c10d it has named no rank, and is node 0 by its address.
    for info in others:
        if info.shape.node_rank.value is not None:
            claims.setdefault(info.shape.node_rank.value, []).append(info)
    for node_rank, claimants in claims.items():
        if len(claimants) > 1:
            hosts = [info.host for info in claimants]
            yield Finding(
                code=Code.DUPLICATE_NODE_RANK,
                summary=f"{words.listing(hosts)} {'both' if len(hosts) == 2 else 'all'} claim to be node {node_rank}",
                nodes=hosts,
                evidence=_quotes(claimants, _claim),
                fix=f"Give each node its own machine_rank (--node_rank), from 0 to {_expected(roll) - 1}. "
                "0 is the host at the main address.",
            )


def unclaimed(roll: RollCall) -> list[int]:
    """The node ranks that nobody has named."""
    claimed = {0, *(info.shape.node_rank.value for info in roll.nodes)}
    return [node_rank for node_rank in range(_expected(roll)) if node_rank not in claimed]


def missing(roll: RollCall) -> Finding:
    shape = roll.nodes[0].shape
    if all(info.shape.node_rank.value is not None for info in roll.nodes):
        who = words.numbered("node", unclaimed(roll))
    else:
        who = words.counted(_expected(roll) - len(roll.nodes), "more node")
    return Finding(
        code=Code.NODE_MISSING,
        summary=f"waiting for {who} to join at {meeting_point(shape)}",
        evidence=[
            f"Here: {words.listing([info.host for info in roll.nodes])}. Nodes expected: {shape.nodes}.",
            quote_meeting_point(roll.nodes[0]),
            *roll.sightings,
        ],
        fix="Start the job on the other nodes. If it runs there, compare their main address and port with these, "
        f"and let them through the firewall to TCP port {shape.main_port.value}.",
    )


def port_mismatch(main: NodeInfo, strays: Sequence[NodeInfo], in_touch: bool) -> Finding:
    """`in_touch`: the two sides still hear each other on the side port."""
    hosts = [info.host for info in strays]
    port, other = main.shape.main_port.value, strays[0].shape.main_port.value
    return Finding(
        code=Code.PORT_MISMATCH,
        certainty=Certainty.PROVEN if in_touch else Certainty.LIKELY,
        summary=f"{main.host} listens on port {port}, but {hosts[0]} dials port {other}",
        nodes=[main.host, *hosts],
        evidence=[
            *_quotes([main, *strays], lambda shape: shape.main_port),
            "They run the same script, with the same arguments and number of nodes.",
            *([] if in_touch else ["The other side has since stopped waiting."]),
        ],
        fix=f"Use one port everywhere: set it to {port} on {words.listing(hosts)}. "
        "If these are two separate jobs, give each its own --job_id.",
    )


def other_job(conflict: Finding, main: NodeInfo, visitor: NodeInfo) -> Finding:
    """A conflict with a node that runs another command, and so may have dialled the wrong job."""
    differs = "runs another script" if visitor.script != main.script else "gives the script other arguments"
    return Finding(
        code=conflict.code,
        certainty=Certainty.LIKELY,
        summary=conflict.summary,
        nodes=[visitor.host],
        evidence=[*conflict.evidence, f"{visitor.host} {differs} than {main.host}, so only it was turned away."],
        fix=f"{conflict.fix} If these are two separate jobs, give each its own port.",
    )


def meeting_point(shape: Shape) -> str:
    return words.endpoint(shape.main_address.value, shape.main_port.value)


def quote_meeting_point(info: NodeInfo) -> str:
    return f"{info.host}: address {info.shape.main_address}, port {info.shape.main_port}."


def _claim(shape: Shape) -> object:
    return "0 (under c10d, as the host at the main address)" if shape.node_rank.value is None else shape.node_rank


def _expected(roll: RollCall) -> int:
    return roll.nodes[0].shape.nodes.value


def _disagreement(
    roll: RollCall, what: str, pick: Callable[[Shape], Setting[int] | None], fix: str
) -> Iterator[Finding]:
    sides: dict[int, list[NodeInfo]] = {}
    for info in roll.nodes:
        if setting := pick(info.shape):
            sides.setdefault(setting.value, []).append(info)
    if len(sides) < 2:
        return
    largest, *others = sorted(sides.values(), key=len, reverse=True)
    infos = [info for side in sides.values() for info in side]
    # Without a majority nothing says which side is wrong.
    at_fault = [info for side in others for info in side] if len(largest) > len(others[0]) else infos
    yield Finding(
        code=Code.CONFIG_MISMATCH,
        summary=f"the nodes disagree about {what}: {words.listing([str(value) for value in sides])}",
        nodes=[info.host for info in at_fault],
        evidence=_quotes(infos, pick),
        fix=fix,
    )


def _quotes(infos: Sequence[NodeInfo], pick: Callable[[Shape], object]) -> list[str]:
    """Each value with its origin. Nodes that share both share a line."""
    hosts: dict[str, list[str]] = {}
    for info in infos:
        hosts.setdefault(str(pick(info.shape)), []).append(info.host)
    return [f"{words.listing(names)}: {quote}" for quote, names in hosts.items()]
