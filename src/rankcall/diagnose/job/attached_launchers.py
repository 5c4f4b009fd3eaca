"""For `rankcall attach`: why torchrun has started no ranks, from its flags and its connections."""

from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.rendezvous import roll_call
from rankcall.model import words
from rankcall.model.attach import SampledHost, WaitingLauncher
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.rendezvous import RollCall


def why_waiting(launchers: Sequence[WaitingLauncher], hosts: Sequence[SampledHost]) -> Finding:
    """`launchers` run one script. `hosts` are all that were searched."""
    found = next((each.fault for each in launchers if each.fault), None) or _cause(launchers, hosts)
    where = words.listing(sorted({each.node.host for each in launchers}))
    return structs.replace(found, certainty=Certainty.LIKELY).noting(f"torchrun has started no ranks on {where}.")


def _cause(launchers: Sequence[WaitingLauncher], hosts: Sequence[SampledHost]) -> Finding:
    point = roll_call.meeting_point(launchers[0].node.shape)
    if lost := [each for each in launchers if each.link == "unresolved"]:
        summary = f"{_hosts(lost)} cannot resolve {lost[0].node.shape.main_address.value}"
        return _finding(Code.NAME_UNRESOLVABLE, summary, lost, "Give the main node's IP address in place of its name.")
    owner = next((host for host in hosts if set(launchers[0].main_addresses) & set(host.addresses)), None)
    # Under c10d no node has a rank, and the main node is the one at the main address.
    mains = [each for each in launchers if each.node.shape.node_rank.value == 0]
    mains = mains or [each for each in launchers if owner and each.node.host == owner.host]
    main = next((each for each in mains if each.node.shape.node_rank.value in (0, None)), None)
    others = [each for each in launchers if each is not main]
    roll = RollCall(nodes=[each.node for each in filter(None, [main, *others])])
    if main and (conflict := _conflict(main, others, roll)):
        return conflict
    cut_off = [each for each in launchers if each.link != "connected"]
    if main in cut_off and not owner:
        summary = f"{_hosts(cut_off)} cannot connect to {point}, which is no address of node 0"
        fix = "Give every node an address that `ip address` shows on node 0."
        return _finding(Code.MAIN_ADDRESS_NOT_LOCAL, summary, cut_off, fix)
    if cut_off:
        dropped = any(each.link == "dropped" for each in cut_off)
        summary = f"{_hosts(cut_off)} {'gets no answer from' if dropped else 'has not connected to'} {point}"
        fix = "Check that node 0 has been started at that address, and that the firewall lets that TCP port through."
        # torchrun dials ever more rarely, so a node may be between two tries.
        return _finding(Code.MAIN_UNREACHABLE, summary, cut_off, fix).at(
            Severity.ERROR if dropped else Severity.WARNING
        )
    if main:
        return _missing(roll)
    summary = f"{_hosts(others)} has connected to {point}, but node 0's torchrun was not found"
    if not owner:
        fix = "Name all of the job's hosts with --hosts."
        return _finding(Code.NODE_MISSING, summary, others, fix).at(Severity.WARNING)
    fix = f"Another program seems to hold that port on {owner.host}; `ss -tlnp` there names it. Choose another port."
    return structs.replace(_finding(Code.PORT_IN_USE, summary, others, fix), nodes=[owner.host])


def _conflict(main: WaitingLauncher, others: Sequence[WaitingLauncher], roll: RollCall) -> Finding | None:
    port = main.node.shape.main_port.value
    strays = [each.node for each in others if each.node.shape.main_port.value != port]
    if not strays:
        return next(roll_call.conflicts(roll), None)
    if any(stray.command != main.node.command for stray in strays):  # They belong to another job.
        return _missing(RollCall(nodes=[node for node in roll.nodes if node not in strays]))
    fix = f"Use port {port} on every node, unless these are two separate jobs."
    return structs.replace(roll_call.port_mismatch(main.node, strays, in_touch=True), fix=fix)


def _missing(roll: RollCall) -> Finding:
    """Nodes may start minutes apart, so it is only a warning."""
    if len(roll.nodes) >= roll.nodes[0].shape.nodes.value:
        summary = "every node has joined, and no rank has started yet"
        return Finding(code=Code.NODE_MISSING, severity=Severity.NOTE, summary=summary, fix="Look again in a moment.")
    return roll_call.missing(roll).at(Severity.WARNING).noting("Only the hosts that attach was given are counted.")


def _hosts(launchers: Sequence[WaitingLauncher]) -> str:
    return f"torchrun on {words.listing(sorted({each.node.host for each in launchers}))}"


def _finding(code: Code, summary: str, launchers: Sequence[WaitingLauncher], fix: str) -> Finding:
    evidence = [roll_call.quote_meeting_point(each.node) for each in launchers[: words.MAX_ITEMS]]
    return Finding(code=code, summary=summary, evidence=evidence, fix=fix)
