"""Turns the paths that failed into findings, each with something to paste."""

import ipaddress
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rankcall.diagnose import remedies
from rankcall.diagnose.path_map import ALL_PAIRS_UP_TO, SMALLER_MTUS, Failure, PathMap, family, is_loopback
from rankcall.diagnose.paths import VARIABLES
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import BrokenPath, Finding, PathEnd, Severity
from rankcall.model.hosts import Result, not_checked
from rankcall.model.network import Endpoint
from rankcall.model.plan import Member

NAMES = {"gloo": "Gloo", "nccl": "NCCL"}
MOST_LINES = 6
MOST_PATHS = 16

_OUTCOMES = {
    "local": "that address leads back to the caller",
    "refused": "refused",
    "dropped": "no answer",
    "unreachable": "no route",
    "cut": "connected, and then no data passed",
    "stranger": "something else answered",
    "large-lost": "small packets pass and large ones vanish",
    "altered": "a large message arrived with other bytes",
}


def setting(backend: str, endpoint: Endpoint) -> str:
    """The value that chooses exactly this interface. NCCL takes a bare name for a prefix."""
    return f"={endpoint.interface}" if backend == "nccl" else endpoint.interface


@dataclass(frozen=True)
class _Fault:
    backend: str
    failure: Failure
    needed: bool


class PathVerdict:
    """Results by backend and node, and the repairs that they count on."""

    def __init__(self, paths: PathMap, members: Sequence[Member]) -> None:
        self._paths, self._members = paths, members
        self.repairs = {backend: paths.repairs(backend) for backend in paths.adverts}
        self._blamed: dict[tuple[str, int], list[Finding]] = {}
        self.findings: list[Finding] = []
        broken = [backend for backend, repairs in self.repairs.items() if not repairs]
        for backend in broken:
            self._wrong_settings(backend)
        faults: dict[Code, list[_Fault]] = {}
        for backend in broken:
            for code, fault in self._faults(backend):
                faults.setdefault(code, []).append(fault)
        for code in sorted(faults, key=lambda code: code is not Code.WRONG_INTERFACE):
            self._broken(code, faults[code])
        for backend in self.repairs.keys() - broken:
            self._repaired(backend)

    def result(self, backend: str, node: int) -> Result:
        paths = self._paths
        repair = self.repairs[backend].get(node)
        used = [repair] if repair else paths.adverts[backend][node].chosen
        where, diallers = ", ".join(map(_place, used)), paths.diallers(backend, node)
        if findings := self._blamed.get((backend, node)):
            return Result(where, findings)
        if len(self._members) == 1:
            return Result(where)
        reached = [s for s in diallers if all(paths.outcome(s, node, endpoint) == "passed" for endpoint in used)]
        if not reached:
            return not_checked(f"{where}; no other node could try it")
        return Result(f"{where}; reached from {len(reached)} of {words.counted(len(self._members) - 1, 'other node')}")

    def _wrong_settings(self, backend: str) -> None:
        """What is wrong before anything is dialled."""
        adverts = self._paths.adverts[backend]
        if lacking := [node for node, advert in adverts.items() if not advert.chosen]:
            summary = f"{NAMES[backend]} would find no network interface on {self._names(lacking)}"
            evidence = [
                f"On {self._host(node)} {adverts[node].reason}, and it has "
                f"{words.listing([_place(endpoint) for endpoint in adverts[node].others]) or 'only loopback'}."
                for node in lacking[:MOST_LINES]
            ]
            paths = [self._path(backend, node) for node in lacking]
            fix = self._interface_fix([(backend, node) for node in lacking])
            self._add(Code.WRONG_INTERFACE, summary, evidence, fix, [(backend, node) for node in lacking], paths)
        if self._paths.mixes_families(backend):
            first = {family(advert.chosen[0]): node for node, advert in reversed(adverts.items()) if advert.chosen}
            odd = [(backend, n) for n, advert in adverts.items() if advert.chosen and family(advert.chosen[0]) == 6]
            summary = f"{NAMES[backend]} would mix IPv4 and IPv6 addresses"
            evidence = [self._advertises(backend, node) for node in first.values()]
            paths = [self._path(backend, *first.values())]
            self._add(Code.WRONG_INTERFACE, summary, evidence, self._interface_fix(odd), odd, paths)

    def _faults(self, backend: str) -> Iterator[tuple[Code, _Fault]]:
        paths = self._paths
        for failure in paths.failures(backend):
            code = self._classify(backend, failure)
            yield code, _Fault(backend, failure, paths.is_needed(backend, failure))
            # The right interface may be broken as well, and then both need mending.
            control = self._control(failure.target)
            if code is Code.WRONG_INTERFACE and control and control != failure.endpoint:
                outcome = paths.outcome(failure.source, failure.target, control)
                if outcome not in ("passed", "unknown") and not paths.verified_others(backend, failure.target):
                    second = Failure(failure.source, failure.target, control, outcome)
                    yield self._classify(backend, second), _Fault(backend, second, False)

    def _classify(self, backend: str, failure: Failure) -> Code:
        if failure.outcome == "large-lost":
            return Code.MTU_MISMATCH
        if failure.outcome == "altered":
            return Code.DATA_CORRUPTED
        if failure.endpoint == self._control(failure.target) and failure.outcome not in ("local", "stranger"):
            return Code.DATA_PATH_BLOCKED  # The roll call came over this very interface.
        by_user = self._paths.adverts[backend][failure.target].by_user
        if self._paths.verified_others(backend, failure.target) or (by_user and is_loopback(failure.endpoint.address)):
            return Code.WRONG_INTERFACE
        if self._is_translated(failure):
            return Code.ADDRESS_TRANSLATED
        wrong = failure.outcome in ("local", "stranger", "unreachable")
        return Code.WRONG_INTERFACE if wrong else Code.DATA_PATH_BLOCKED

    def _broken(self, code: Code, faults: Sequence[_Fault]) -> None:
        failures = list(dict.fromkeys(fault.failure for fault in faults))
        backends = list(dict.fromkeys(fault.backend for fault in faults))
        blamed = self._to_blame(failures)
        culprits = [(backend, node) for backend in backends for node in blamed if node in self._paths.adverts[backend]]
        targets = list(dict.fromkeys((fault.backend, fault.failure.target) for fault in faults))
        first = next((fault.failure for fault in faults if fault.needed), failures[0])
        who, pair = words.listing([NAMES[backend] for backend in backends]), self._pairs(first, failures)
        evidence = [self._line(failure) for failure in failures[:MOST_LINES]]
        if code is Code.WRONG_INTERFACE:
            summary = f"{who} would advertise an address that other nodes cannot reach: {pair}"
            evidence += [self._advertises(*target) for target in targets[:3]]
            fix = self._interface_fix(targets)
        elif code is Code.ADDRESS_TRANSLATED:
            summary, fix = f"{who} cannot connect through address translation: {pair}", remedies.ONE_NETWORK
            evidence += [self._translation(failure) for failure in failures[:2]]
        elif code is Code.DATA_CORRUPTED:
            summary, fix = f"data is altered on the path of {who}: {pair}", remedies.CORRUPTION
        elif code is Code.MTU_MISMATCH:
            summary, fix = f"large packets vanish on the path of {who}: {pair}", self._mtu_fix(first)
        else:
            summary, fix = f"the data path of {who} is blocked: {pair}", self._firewall_fix(failures)
            evidence.append(f"Besides the main port, {who} must reach ports that the kernel picks.")
        if code is not Code.WRONG_INTERFACE and all(self._paths.verified_others(*target) for target in targets):
            fix += f"\nOr use another interface. {self._interface_fix(targets)}"
        needed = [fault for fault in faults if fault.needed]
        if not needed and all(
            f.failure.endpoint in self._paths.adverts[f.backend][f.failure.target].chosen for f in faults
        ):
            evidence.append("Gloo dials such a pair the other way, so this job may get by.")
        if len(self._paths.offers) > ALL_PAIRS_UP_TO:
            evidence.append(f"Each node was tried from {len(self._paths.peers[first.target])} others, not from all.")
        paths = [
            self._path(backend, fault.failure.source, fault.failure.target)
            for backend in backends
            for fault in [fault for fault in needed if fault.backend == backend][:MOST_PATHS]
        ]
        self._add(code, summary, evidence, fix, culprits, paths)

    def _repaired(self, backend: str) -> None:
        repairs = self.repairs[backend]
        values = words.listing(list(dict.fromkeys(setting(backend, endpoint) for endpoint in repairs.values())))
        failure = next(iter(self._paths.failures(backend)), None)
        node = failure.target if failure else next(iter(repairs))
        old = self._paths.adverts[backend][node].chosen
        why = _OUTCOMES[failure.outcome] if failure else "it does not match the other nodes'"
        summary = (
            f"set {VARIABLES[backend]}={values} on {self._names(list(repairs))}, since {NAMES[backend]}'s own choice"
            f"{''.join(f', {endpoint.address},' for endpoint in old)} does not work ({why})"
        )
        self._add(Code.WRONG_INTERFACE, summary, [], "", [(backend, node) for node in repairs], [], Severity.NOTE)

    def _add(
        self,
        code: Code,
        summary: str,
        evidence: Sequence[str],
        fix: str,
        culprits: Sequence[tuple[str, int]],
        paths: Sequence[BrokenPath],
        severity: Severity = Severity.WARNING,
    ) -> None:
        nodes = list(dict.fromkeys(self._host(node) for _, node in culprits))
        paths = paths[: 2 * MOST_PATHS]
        finding = Finding(
            code=code, severity=severity, summary=summary, nodes=nodes, evidence=evidence, fix=fix, paths=paths
        )
        self.findings.append(finding)
        for culprit in culprits:
            self._blamed.setdefault(culprit, []).append(finding)

    def _to_blame(self, failures: Sequence[Failure]) -> list[int]:
        """Nodes that nobody reaches; then those that reach nobody; then the far end of what is left."""
        pairs, peers = {(failure.source, failure.target) for failure in failures}, self._paths.peers
        deaf = {node for node, count in Counter(target for _, target in pairs).items() if count == len(peers[node])}
        rest = {(source, target) for source, target in pairs if target not in deaf}
        mute = {source for source, _ in rest if all((source, peer) in pairs for peer in peers[source])}
        return sorted(deaf | mute | {target for source, target in rest if source not in mute})

    def _known_as(self, node: int, source: int) -> str:
        """The address by which the roll call knows a node, as far as `source` is concerned."""
        address = self._members[node].address if node else self._paths.offers[source].main_address
        return address.removeprefix("::ffff:").partition("%")[0]

    def _control(self, node: int) -> Endpoint | None:
        """The node's own end of its control link, unless that is translated."""
        known = {self._known_as(node, source) for source in self._paths.peers[node]}
        own = self._paths.offers[node].addresses
        return next((end for end in own if end.address in known and not is_loopback(end.address)), None)

    def _is_translated(self, failure: Failure) -> bool:
        try:
            ipaddress.ip_address(self._known_as(failure.target, failure.source))
        except ValueError:
            return False
        if self._control(failure.target):
            return False
        # In a cloud the main node is often dialled at a public address by nodes of its own subnet.
        near = self._control(failure.source) if failure.source else None
        own = [ipaddress.ip_address(endpoint.address) for endpoint in self._paths.offers[failure.target].addresses]
        return not (near and failure.target == 0 and any(address in _subnet(near) for address in own))

    def _interface_fix(self, targets: Sequence[tuple[str, int]]) -> str:
        commands: dict[str, list[int]] = {}
        for backend, node in targets:
            better = next(iter(self._paths.verified_others(backend, node)), None) or self._control(node)
            variable = VARIABLES[backend]
            command = f"export {variable}={shlex.quote(setting(backend, better))}" if better else f"unset {variable}"
            if not better and not self._paths.adverts[backend][node].by_user:
                command = f"export {variable}=NAME, for an interface that the other nodes can reach"
            commands.setdefault(command, []).append(node)
        return "\n".join(
            f"On {self._names(nodes)}: {command}" for command, nodes in list(commands.items())[:MOST_LINES]
        )

    def _firewall_fix(self, failures: Sequence[Failure]) -> str:
        rules = []
        for target in list(dict.fromkeys(failure.target for failure in failures))[:3]:
            own = [failure for failure in failures if failure.target == target]
            endpoint, (low, high) = own[0].endpoint, self._paths.offers[target].port_range
            sources = ",".join(dict.fromkeys(self._source_address(failure) for failure in own))
            if len(self._members) > ALL_PAIRS_UP_TO and endpoint.prefix:
                sources = str(_subnet(endpoint))
            tool = "iptables" if family(endpoint) == 4 else "ip6tables"
            rule = f"{tool} -I INPUT -p tcp -s {sources} -d {endpoint.address} --dport {low}:{high} -j ACCEPT"
            rules.append(f"On {self._host(target)}: {rule}")
        return "\n".join(["Allow TCP between the nodes on these ports, in each firewall and security group.", *rules])

    def _source_address(self, failure: Failure) -> str:
        own = [e.address for e in self._paths.offers[failure.source].addresses if not is_loopback(e.address)]
        near = [address for address in own if ipaddress.ip_address(address) in _subnet(failure.endpoint)]
        control = self._control(failure.source)
        return next(iter([*near, *([control.address] if control else []), *own]), failure.endpoint.address)

    def _mtu_fix(self, failure: Failure) -> str:
        outcomes = {m: self._paths.outcome(failure.source, failure.target, failure.endpoint, m) for m in SMALLER_MTUS}
        passed = [mtu for mtu, outcome in outcomes.items() if outcome == "passed"]
        cure = f"let every switch and tunnel between them carry {failure.endpoint.mtu} bytes"
        if not passed:
            return f"No size that was tried gets through. Find what drops the packets, and {cure}."
        command = f"ip link set {shlex.quote(failure.endpoint.interface)} mtu {passed[0]}"
        return f"Packets of {passed[0]} bytes get through. On the nodes run `{command}`, or {cure}."

    def _pairs(self, first: Failure, failures: Sequence[Failure]) -> str:
        pairs = {(failure.source, failure.target) for failure in failures}
        source, target = self._host(first.source), self._host(first.target)
        if pairs == {(first.source, first.target), (first.target, first.source)}:
            return f"from {source} to {target} and back"
        return f"from {source} to {target}" + (f", and {len(pairs) - 1:,} more" if len(pairs) > 1 else "")

    def _line(self, failure: Failure) -> str:
        mtu = f", MTU {failure.endpoint.mtu}" if failure.outcome == "large-lost" else ""
        route = f"{self._host(failure.source)} -> {self._host(failure.target)} at {_place(failure.endpoint)}{mtu}"
        return f"{route}: {_OUTCOMES[failure.outcome]}."

    def _advertises(self, backend: str, node: int) -> str:
        advert = self._paths.adverts[backend][node]
        return f"On {self._host(node)}, {NAMES[backend]} takes {_place(advert.chosen[0])} because {advert.reason}."

    def _translation(self, failure: Failure) -> str:
        seen = self._known_as(failure.target, failure.source)
        return f"The others know {self._host(failure.target)} as {seen}, which is on none of its interfaces."

    def _path(self, backend: str, *nodes: int) -> BrokenPath:
        adverts: Mapping[int, str] = {node: self._paths.adverts[backend][node].variable for node in nodes}
        spans = {node: self._members[node].ranks for node in nodes}
        return BrokenPath(backend, [PathEnd(spans[n].start, spans[n].stop - 1, adverts[n]) for n in nodes])

    def _host(self, node: int) -> str:
        return self._members[node].host

    def _names(self, nodes: Sequence[int]) -> str:
        return words.listing(list(dict.fromkeys(map(self._host, nodes))), 3)


def _place(endpoint: Endpoint) -> str:
    return f"{endpoint.address} ({endpoint.interface})"


def _subnet(endpoint: Endpoint) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    return ipaddress.ip_network((endpoint.address, endpoint.prefix), strict=False)
