"""Follows a scenario's job to its end, and says where rankcall fell short."""

import ast
import time

from gpu.nodes import JOBS, TIMEOUT

# What a healthy job may be told: that it waits, that other jobs use its GPU, and what is not being watched.
NOTICES = {
    "rank-stuck", "rank-busy", "rank-slow", "gpu-stuck", "node-missing", "main-unreachable", "gpu-unavailable",
    "gpu-idle", "watch-degraded",
}  # fmt: skip


def arguments(scenario):
    script, *rest = scenario.job.split()
    return [str(JOBS / script), *rest]


def follow(scenario, job):
    """Waits for the job. Returns the seconds from the fault until every node had named it, if they did."""
    mark, began, marked, named = job.folder / "mark", time.time(), None, None
    wanted = set(scenario.error.split() or [scenario.warning])
    while True:
        running = None in job.statuses
        if not marked and mark.exists():
            marked = mark.stat().st_mtime
        if marked and not named and all(wanted & set(node.codes) for node in job.nodes):
            named = time.time()
        deadline = marked + scenario.cap if marked and scenario.error else began + TIMEOUT
        if not running or time.time() > deadline:
            return named - marked if named else None
        time.sleep(0.1)


def outcome(job):
    if None in job.statuses:
        return "hung"
    if any(job.statuses):
        return "stopped"
    return "trained" if len(list(job.folder.glob("done-*"))) == len(job.nodes) else "ended early with status 0"


def blamed_lines(scenario):
    script, function = scenario.job.split()[:2]
    source = (JOBS / script).read_text()
    body = next(node for node in ast.parse(source).body if getattr(node, "name", "") == function)
    lines = enumerate(source.splitlines()[body.lineno - 1 : body.end_lineno], body.lineno)
    return {number for number, line in lines if line.endswith("# blame")}


def shortfalls(scenario, job):
    if outcome(job) != ("stopped" if scenario.error else "trained"):
        return [outcome(job)]
    found = []
    for node in job.nodes:
        findings = node.report["findings"]
        if scenario.error:
            cause = next((each for each in findings[:1] if each["severity"] == "error"), None)
            found += misdiagnosis(scenario, cause, scenario.error.split())
            continue
        found += accusations(findings, allowed={scenario.warning})
        if scenario.warning:
            warning = next((each for each in findings if each["code"] == scenario.warning), None)
            found += misdiagnosis(scenario, warning, [scenario.warning])
    return list(dict.fromkeys(found))


def accusations(findings, allowed=frozenset()):
    """What a job that trains must not be told."""
    wrong = [each for each in findings if each["severity"] == "error" or each["code"] not in NOTICES | allowed]
    return [f"accused of {each['code']}: {each['summary']}" for each in wrong]


def misdiagnosis(scenario, finding, codes):
    if not finding or finding["code"] not in codes:
        return [f"names {finding['code'] if finding else 'nothing'} in place of {' or '.join(codes)}"]
    if scenario.culprits and sorted(finding["ranks"]) != list(scenario.culprits):
        return [f"blames ranks {finding['ranks']}"]
    missed = blamed_lines(scenario) - {place["line"] for place in finding["locations"]}
    return [f"misses line {line}" for line in sorted(missed)]
