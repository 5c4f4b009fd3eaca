"""Turns the paths that failed into findings, each with a command that fixes it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankcall.diagnose import fixes
from rankcall.diagnose.network.fixes import MAX_LINES, firewall_fix, interface_fix, mtu_fix
from rankcall.diagnose.network.in_use import setting
from rankcall.diagnose.network.matrix import ALL_PAIRS_UP_TO, Failure, PathMap, is_loopback
from rankcall.diagnose.network.nodes import Nodes
from rankcall.model import backends, words
from rankcall.model.codes import Code
from rankcall.model.finding import BrokenPath, Finding, PathEnd, Severity
from rankcall.model.hosts import Result, not_checked
from rankcall.model.plan import Member

MAX_PATHS = 16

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
_DIALS_ONE_WAY = "Gloo connects this pair in the other direction, so the job may still work."
_PROBES_MTU = "With tcp_mtu_probing on, TCP switches to smaller packets after a pause, so the job may still work."


@dataclass(frozen=True)
class _Fault:
    backend: str
    failure: Failure
    needed: bool


class PathVerdict:
    """The findings about the paths, the repairs to make, and each node's result once they are made."""

    def __init__(self, paths: PathMap, members: Sequence[Member]) -> None:
        self._paths, self._members = paths, members
        self._nodes = Nodes(paths, members)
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
        where, diallers = ", ".join(map(str, used)), paths.diallers(backend, node)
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
            summary = f"{backends.of(backend).title} would find no network interface on {self._nodes.names(lacking)}"
            evidence = [
                f"On {self._nodes.host(node)} {adverts[node].reason}, and it has "
                f"{words.listing([str(endpoint) for endpoint in adverts[node].others]) or 'only loopback'}."
                for node in lacking[:MAX_LINES]
            ]
            paths = [self._path(backend, node) for node in lacking]
            fix = interface_fix(self._nodes, [(backend, node) for node in lacking])
            self._add(Code.WRONG_INTERFACE, summary, evidence, fix, [(backend, node) for node in lacking], paths)
        if self._paths.mixes_families(backend):
            first = {advert.chosen[0].family: node for node, advert in reversed(adverts.items()) if advert.chosen}
            odd = [(backend, n) for n, advert in adverts.items() if advert.chosen and advert.chosen[0].family == 6]
            summary = f"{backends.of(backend).title} would mix IPv4 and IPv6 addresses"
            evidence = [self._advertises(backend, node) for node in first.values()]
            paths = [self._path(backend, *first.values())]
            self._add(Code.WRONG_INTERFACE, summary, evidence, interface_fix(self._nodes, odd), odd, paths)

    def _faults(self, backend: str) -> Iterator[tuple[Code, _Fault]]:
        paths = self._paths
        for failure in paths.failures(backend):
            code = self._classify(backend, failure)
            yield code, _Fault(backend, failure, paths.is_needed(backend, failure))
            # The right interface may be broken as well, and then both need a fix.
            control = self._nodes.control(failure.target)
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
        if failure.endpoint == self._nodes.control(failure.target) and failure.outcome not in ("local", "stranger"):
            return Code.DATA_PATH_BLOCKED  # The roll call came over this very interface.
        by_user = self._paths.adverts[backend][failure.target].by_user
        if self._paths.verified_others(backend, failure.target) or (by_user and is_loopback(failure.endpoint.address)):
            return Code.WRONG_INTERFACE
        if self._nodes.is_translated(failure):
            return Code.ADDRESS_TRANSLATED
        wrong = failure.outcome in ("local", "stranger", "unreachable")
        return Code.WRONG_INTERFACE if wrong else Code.DATA_PATH_BLOCKED

    def _broken(self, code: Code, faults: Sequence[_Fault]) -> None:
        failures = list(dict.fromkeys(fault.failure for fault in faults))
        affected = list(dict.fromkeys(fault.backend for fault in faults))
        blamed = self._to_blame(failures)
        culprits = [(backend, node) for backend in affected for node in blamed if node in self._paths.adverts[backend]]
        targets = list(dict.fromkeys((fault.backend, fault.failure.target) for fault in faults))
        first = next((fault.failure for fault in faults if fault.needed), failures[0])
        who, pair = words.listing([backends.of(backend).title for backend in affected]), self._pairs(first, failures)
        evidence = [self._line(failure) for failure in failures[:MAX_LINES]]
        if code is Code.WRONG_INTERFACE:
            summary = f"{who} would advertise an address that other nodes cannot reach: {pair}"
            evidence += [self._advertises(*target) for target in targets[:3]]
            fix = interface_fix(self._nodes, targets)
        elif code is Code.ADDRESS_TRANSLATED:
            summary, fix = f"{who} cannot connect through address translation: {pair}", fixes.ONE_NETWORK
            evidence += [self._translation(failure) for failure in failures[:2]]
        elif code is Code.DATA_CORRUPTED:
            summary, fix = f"data is altered on the path of {who}: {pair}", fixes.CORRUPTION
        elif code is Code.MTU_MISMATCH:
            summary, fix = f"large packets vanish on the path of {who}: {pair}", mtu_fix(self._paths, first)
        else:
            summary, fix = f"the data path of {who} is blocked: {pair}", firewall_fix(self._nodes, failures)
            evidence.append(f"Besides the main port, {who} must reach ports that the kernel picks.")
        if code is not Code.WRONG_INTERFACE and all(self._paths.verified_others(*target) for target in targets):
            fix += f"\nOr use another interface. {interface_fix(self._nodes, targets)}"
        needed = [fault for fault in faults if fault.needed]
        advertised = all(f.failure.endpoint in self._paths.adverts[f.backend][f.failure.target].chosen for f in faults)
        if advertised and not needed:
            evidence.append(_PROBES_MTU if code is Code.MTU_MISMATCH else _DIALS_ONE_WAY)
        if len(self._paths.offers) > ALL_PAIRS_UP_TO:
            evidence.append(f"Each node was tried from {len(self._paths.peers[first.target])} others, not from all.")
        paths = [
            self._path(backend, fault.failure.source, fault.failure.target)
            for backend in affected
            for fault in [fault for fault in needed if fault.backend == backend][:MAX_PATHS]
        ]
        self._add(code, summary, evidence, fix, culprits, paths)

    def _repaired(self, backend: str) -> None:
        repairs = self.repairs[backend]
        values = words.listing(list(dict.fromkeys(setting(backend, endpoint) for endpoint in repairs.values())))
        failure = next(iter(self._paths.failures(backend)), None)
        node = failure.target if failure else next(iter(repairs))
        old = self._paths.adverts[backend][node].chosen
        why = _OUTCOMES[failure.outcome] if failure else "it does not match the other nodes'"
        row = backends.of(backend)
        summary = (
            f"set {row.interface_variable}={values} on {self._nodes.names(repairs)}, since {row.title}'s own choice"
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
        nodes = list(dict.fromkeys(self._nodes.host(node) for _, node in culprits))
        paths = paths[: 2 * MAX_PATHS]
        finding = Finding(
            code=code, severity=severity, summary=summary, nodes=nodes, evidence=evidence, fix=fix, paths=paths
        )
        self.findings.append(finding)
        for culprit in culprits:
            self._blamed.setdefault(culprit, []).append(finding)

    def _to_blame(self, failures: Sequence[Failure]) -> list[int]:
        """The nodes that no peer reaches, those that reach no peer, and the targets of the remaining failures."""
        pairs, peers = {(failure.source, failure.target) for failure in failures}, self._paths.peers
        unreached = {
            node for node, count in Counter(target for _, target in pairs).items() if count == len(peers[node])
        }
        rest = {(source, target) for source, target in pairs if target not in unreached}
        cut_off = {source for source, _ in rest if all((source, peer) in pairs for peer in peers[source])}
        return sorted(unreached | cut_off | {target for source, target in rest if source not in cut_off})

    def _pairs(self, first: Failure, failures: Sequence[Failure]) -> str:
        pairs = {(failure.source, failure.target) for failure in failures}
        source, target = self._nodes.host(first.source), self._nodes.host(first.target)
        if pairs == {(first.source, first.target), (first.target, first.source)}:
            return f"from {source} to {target} and back"
        return f"from {source} to {target}" + (f", and {len(pairs) - 1:,} more" if len(pairs) > 1 else "")

    def _line(self, failure: Failure) -> str:
        mtu = f", MTU {failure.endpoint.mtu}" if failure.outcome == "large-lost" else ""
        route = f"{self._nodes.host(failure.source)} -> {self._nodes.host(failure.target)} at {failure.endpoint}{mtu}"
        return f"{route}: {_OUTCOMES[failure.outcome]}."

    def _advertises(self, backend: str, node: int) -> str:
        advert, title = self._paths.adverts[backend][node], backends.of(backend).title
        return f"On {self._nodes.host(node)}, {title} takes {advert.chosen[0]} because {advert.reason}."

    def _translation(self, failure: Failure) -> str:
        seen = self._nodes.known_as(failure.target, failure.source)
        return f"The others know {self._nodes.host(failure.target)} as {seen}, which is on none of its interfaces."

    def _path(self, backend: str, *nodes: int) -> BrokenPath:
        adverts = {node: self._paths.adverts[backend][node].variable for node in nodes}
        spans = {node: self._members[node].ranks for node in nodes}
        return BrokenPath(backend, [PathEnd(spans[n].start, spans[n].stop - 1, adverts[n]) for n in nodes])
