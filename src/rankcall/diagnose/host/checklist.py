"""Merges the nodes' results into the findings and the table of the whole job."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from msgspec import structs

from rankcall.diagnose.network.in_use import is_broken_path
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Check, Finding, Severity
from rankcall.model.hosts import Result

ROW_FOR_EACH_UP_TO = 8
MAX_KINDS = 4  # Of rows for one check and result in a large job.
MAX_FINDINGS = 40

Table = Mapping[str, Mapping[int, Result]]  # By check and node.


def fails_check(finding: Finding) -> bool:
    """Whether the job cannot run as it is set up. A launch still goes ahead, since the script may change that."""
    certain = finding.certainty is Certainty.PROVEN and finding.severity is not Severity.NOTE
    return is_broken_path(finding) or (certain and finding.code in (Code.GPU_UNAVAILABLE, Code.GPU_DUPLICATE))


def findings(table: Table, hosts: Sequence[str]) -> list[Finding]:
    """One for each thing that is wrong, however many nodes have it."""
    whole: dict[int, Finding] = {}
    shared: dict[tuple[object, ...], list[tuple[str, Finding]]] = {}
    for results in table.values():
        for node, result in results.items():
            for finding in result.findings:
                if finding.nodes:  # The main node made it, and put it in several nodes' results.
                    whole[id(finding)] = finding
                else:
                    shared.setdefault(finding.key, []).append((hosts[node], finding))
    return [*map(_fold, shared.values()), *whole.values()][:MAX_FINDINGS]


def _fold(same: Sequence[tuple[str, Finding]]) -> Finding:
    first, names = same[0][1], list(dict.fromkeys(host for host, _ in same))
    evidence, fix = first.evidence, first.fix
    if any(finding.evidence != evidence for _, finding in same):
        evidence = [f"{host}: {line}" for host, finding in same[:3] for line in finding.evidence]
    if any(finding.fix != fix for _, finding in same):
        fix = "\n".join(f"On {host}: {finding.fix}" for host, finding in same[:3])
    summary = f"{first.summary} on {words.listing(names, 3)}"
    return structs.replace(first, summary=summary, nodes=names, evidence=evidence, fix=fix, subject=first.summary)


def rows(table: Table, hosts: Sequence[str], ignored: Collection[Code]) -> list[Check]:
    """A row for each check and node. In a large job equal nodes share one, so that the table does not grow."""
    checks = []
    for name, results in table.items():
        own = [Check(name, hosts[node], *_verdict(result, ignored)) for node, result in sorted(results.items())]
        checks += own if len(hosts) <= ROW_FOR_EACH_UP_TO else _fold_rows(own)
    return checks


def _verdict(
    result: Result, ignored: Collection[Code]
) -> tuple[Literal["passed", "warning", "failed", "not checked"], str]:
    not_ignored = [finding for finding in result.findings if finding.code not in ignored]
    detail = "; ".join(finding.summary for finding in result.findings[:3]) or result.detail
    if any(map(fails_check, not_ignored)):
        return "failed", detail
    if not result.checked:
        return "not checked", result.detail
    if any(finding.severity is not Severity.NOTE for finding in result.findings):
        return "warning", detail
    return "passed", "; ".join([result.detail, *(f"see the note on {note.code}" for note in result.findings)])


def _fold_rows(own: Sequence[Check]) -> list[Check]:
    kinds: dict[str, dict[str, list[Check]]] = {}
    for row in own:
        kinds.setdefault(row.result, {}).setdefault(row.detail, []).append(row)
    folded = []
    for by_detail in kinds.values():
        groups = list(by_detail.values())
        if len(groups) > MAX_KINDS:
            first = groups[0][0]
            example = structs.replace(first, detail=f"on {first.node}: {first.detail}")
            groups = [[example, *[row for group in groups for row in group][1:]]]
        folded += [structs.replace(g[0], node=words.listing([row.node for row in g], 2)) for g in groups]
    return folded
