"""Says where a trial falls short of its scenario."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from rankcall.cli.replay import replay_run

from support.lab.trial import Scenario, Trial

# Wrong about a healthy job at any severity.
ACCUSATIONS = {"collective-mismatch", "model-mismatch", "rank-left-early", "rank-crashed", "port-mismatch"}
# A failed job, a bad config, and the end after SIGINT or SIGTERM.
FAILURE_STATUSES = {1, 2, 130, 143}


def trained(trial: Trial) -> bool:
    """Every rank finished, with the same weights though each saw its own data."""
    results = [path.read_text() for path in trial.folder.glob("done-*")]
    complete = len(results) == trial.scenario.nodes * trial.scenario.per_node and len(set(results)) == 1
    return complete and set(trial.exits.values()) == {0}


def outcome(trial: Trial) -> str:
    if None in trial.exits.values():
        return "hung"
    if trained(trial):
        return "trained"
    return "false success" if set(trial.exits.values()) == {0} else "stopped"


def told(trial: Trial) -> list[int]:
    scenario = trial.scenario
    return [node for node in (scenario.told or trial.exits) if node not in scenario.dead]


def seconds_to_name(trial: Trial) -> float | None:
    if not trial.scenario.error or not told(trial) or any(node not in trial.named_at for node in told(trial)):
        return None
    return max(0, max(trial.named_at[node] for node in told(trial)) - trial.fault_at)


def blamed_lines(scenario: Scenario) -> set[tuple[str, int]]:
    script, function = scenario.job.split()
    source = (scenario.jobs / script).read_text()
    body = next(node for node in ast.parse(source).body if getattr(node, "name", "") == function)
    lines = enumerate(source.splitlines()[body.lineno - 1 : body.end_lineno], body.lineno)
    return {(script, number) for number, line in lines if line.endswith("# blame")}


def shortfalls(trial: Trial) -> Iterator[str]:
    wanted = "stopped" if trial.scenario.error else "trained"
    if outcome(trial) != wanted:
        yield outcome(trial)
        return
    yield from (misdiagnoses if trial.scenario.error else false_alarms)(trial)
    yield from wrong_replays(trial)
    if trial.orphans:
        yield f"{trial.orphans} processes left behind"


def wrong_replays(trial: Trial) -> Iterator[str]:
    """The main node's recording of a job that got as far as starting ranks must replay to that node's verdict."""
    run = trial.cluster.hosts[0].home / "run"
    if not (run / "plan.json").exists():
        return
    live, replayed = trial.report(0), replay_run([run]).report
    if replayed.outcome != live["outcome"]:
        yield f"the replay ends as '{replayed.outcome}'"
    elif replayed.outcome == "failed":
        cause, again = live["findings"][0], replayed.findings[0]
        if (cause["code"], cause["ranks"], cause["nodes"]) != (again.code, list(again.ranks), list(again.nodes)):
            yield f"the replay names {again.code}: {again.summary}"


def false_alarms(trial: Trial) -> Iterator[str]:
    codes = set()
    for node in trial.exits:
        report = trial.report(node)
        codes |= {finding["code"] for finding in report["findings"]}
        if report["outcome"] != "ok":
            yield f"node{node} reports '{report['outcome']}'"
        yield from (f"node{node} raised {f['code']}" for f in report["findings"] if f["severity"] == "error")
    yield from (f"accused of {code}" for code in sorted(codes & ACCUSATIONS))
    if trial.scenario.warning and trial.scenario.warning not in codes:
        yield f"no {trial.scenario.warning} warning"


def misdiagnoses(trial: Trial) -> Iterator[str]:
    scenario = trial.scenario
    hosts = set(scenario.hosts) or {f"node{rank // scenario.per_node}" for rank in scenario.culprits}
    for node, status in trial.exits.items():
        if node not in scenario.dead and status not in FAILURE_STATUSES:
            yield f"node{node} exited {status}"
    for node in told(trial):
        cause = next(iter(trial.report(node)["findings"]), None)
        if not cause or cause["severity"] != "error" or cause["code"] not in scenario.error.split():
            yield f"node{node} names {cause['code'] if cause else 'nothing'}"
            continue
        if scenario.culprits and sorted(cause["ranks"]) != list(scenario.culprits):
            yield f"node{node} blames ranks {cause['ranks']}"
        if hosts and set(cause["nodes"]) != hosts:
            yield f"node{node} blames nodes {cause['nodes']}"
        if trial.report(node)["outcome"] != "failed" or cause["certainty"] not in ("proven", "likely"):
            yield f"node{node} breaks the report's format"
        if len(cause["locations"]) > 2 * scenario.nodes * scenario.per_node:
            yield f"node{node} lists too many lines"
        places = {(place["file"].rsplit("/", 1)[-1], place["line"]) for place in cause["locations"]}
        if not blamed_lines(scenario) <= places:
            yield f"node{node} misses the line"
        if not cause["summary"] or not cause["fix"]:
            yield f"node{node} gives no summary or no fix"
        if cause["code"] not in (trial.cluster.hosts[node].home / "launcher.log").read_text(errors="replace")[-4000:]:
            yield f"node{node} does not end its output with the cause"
    if (seconds := seconds_to_name(trial)) and seconds > scenario.within:
        yield f"named after more than {scenario.within:g} s"
