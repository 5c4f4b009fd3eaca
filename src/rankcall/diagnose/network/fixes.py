"""The commands that fix a broken path, with the job's own names and addresses filled in."""

import ipaddress
import shlex
from collections.abc import Sequence

from rankcall.diagnose.network.in_use import setting
from rankcall.diagnose.network.matrix import ALL_PAIRS_UP_TO, SMALLER_MTUS, Failure, PathMap, is_loopback
from rankcall.diagnose.network.nodes import Nodes
from rankcall.model import backends

MAX_LINES = 6


def interface_fix(nodes: Nodes, targets: Sequence[tuple[str, int]]) -> str:
    """`targets` are the backends and nodes that need another interface."""
    takers: dict[str, list[int]] = {}
    for backend, node in targets:
        takers.setdefault(_interface_command(nodes, backend, node), []).append(node)
    return "\n".join([f"On {nodes.names(these)}: {command}" for command, these in takers.items()][:MAX_LINES])


def _interface_command(nodes: Nodes, backend: str, node: int) -> str:
    variable = backends.of(backend).interface_variable
    if better := next(iter(nodes.paths.verified_others(backend, node)), None) or nodes.control(node):
        return f"export {variable}={shlex.quote(setting(backend, better))}"
    if nodes.paths.adverts[backend][node].by_user:
        return f"unset {variable}"
    return f"export {variable}=NAME, for an interface that the other nodes can reach"


def firewall_fix(nodes: Nodes, failures: Sequence[Failure]) -> str:
    rules = []
    for target in list(dict.fromkeys(failure.target for failure in failures))[:3]:
        own = [failure for failure in failures if failure.target == target]
        endpoint, (low, high) = own[0].endpoint, nodes.paths.offers[target].port_range
        sources = ",".join(dict.fromkeys(_source_address(nodes, failure) for failure in own))
        if len(nodes.members) > ALL_PAIRS_UP_TO and endpoint.prefix:
            sources = str(endpoint.subnet)
        tool = "iptables" if endpoint.family == 4 else "ip6tables"
        rule = f"{tool} -I INPUT -p tcp -s {sources} -d {endpoint.address} --dport {low}:{high} -j ACCEPT"
        rules.append(f"On {nodes.host(target)}: {rule}")
    return "\n".join(["Allow TCP between the nodes on these ports, in each firewall and security group.", *rules])


def _source_address(nodes: Nodes, failure: Failure) -> str:
    """The dialler's address on the target's subnet; else that of its control link; else any."""
    own = [e.address for e in nodes.paths.offers[failure.source].addresses if not is_loopback(e.address)]
    if near := [address for address in own if ipaddress.ip_address(address) in failure.endpoint.subnet]:
        return near[0]
    if control := nodes.control(failure.source):
        return control.address
    return own[0] if own else failure.endpoint.address


def mtu_fix(paths: PathMap, failure: Failure) -> str:
    outcomes = {mtu: paths.outcome(failure.source, failure.target, failure.endpoint, mtu) for mtu in SMALLER_MTUS}
    passed = [mtu for mtu, outcome in outcomes.items() if outcome == "passed"]
    cure = f"let every switch and tunnel between them carry {failure.endpoint.mtu} bytes"
    if not passed:
        return f"No size that was tried gets through. Find what drops the packets, and {cure}."
    command = f"ip link set {shlex.quote(failure.endpoint.interface)} mtu {passed[0]}"
    return f"Packets of {passed[0]} bytes get through. On the nodes run `{command}`, or {cure}."
