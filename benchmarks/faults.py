"""The same faults under rankcall and its peers: how soon a cause is given, and whether it is the right one.

    python benchmarks/faults.py [FAULT ...] [--chart docs/faults.svg] [--keep DIR]

It needs root, for its test hosts. Every launcher is judged by what it prints, in the same way. A launcher gets credit
for what the output of any one node shows, so a peer's user is taken to read every node's log.
"""

import argparse
import dataclasses
import re
import sys
import tempfile
import time
from html import escape
from pathlib import Path
from typing import NamedTuple

from rig import cluster, judge, scenarios, trial

CAP = 30  # Seconds after the fault at which a job counts as hung. The peers' default timeouts are many minutes.
DEBUG_CAP = 120  # Long enough for the short timeout to end every job: Gloo waits for it several times over.
SHORT_TIMEOUT = 10
DEBUG = {
    "TORCH_DISTRIBUTED_DEBUG": "DETAIL",
    "PYTHONFAULTHANDLER": "1",
    "PET_RDZV_CONF": f"timeout={SHORT_TIMEOUT}",  # torchrun's --rdzv_conf.
    "LAB_TIMEOUT": str(SHORT_TIMEOUT),  # The jobs pass it to init_process_group.
}
# The name in the table, the command, and its settings. rankcall keeps its defaults.
LAUNCHERS = {
    "rankcall": ("rankcall", {}),
    "torchrun": ("torchrun", {}),
    "torchrun, debug": ("torchrun", DEBUG),
    "Accelerate": ("accelerate", {}),
}
# What a peer prints, at best, that points to each cause. A bare timeout or a lost connection does not.
FAULTS = {
    "ports-differ": r"29610.*34756|34756.*29610",
    "both-rank-zero": r"(?i)duplicate|same (?:node.)?rank",
    "own-name-is-loopback": r"127\.0\.1\.1",
    "only-main-port-open": r"(?i)timed out connecting|connect timeout",
    "small-shm-overflows": r"(?i)shared memory|No space left",
    "rank-raises": r"KeyError",
    "rank-segfaults": r"SIGSEGV",
    "gather-on-main-only": r"(?i)mismatch between collectives",
    "shapes-differ": r"(?i)mismatch between collectives|data size doesn't match",
    "models-differ": r"(?i)mismatch between collectives|appears not to match sizes|same model",
    "rank-returns-early": r"Ranks? 1 failed to pass",
    "rank-stuck": r"Ranks? 2 failed to pass",
}
# Where each names a rank: rankcall first in a finding's summary or rows, the others as torchelastic's root cause or in
# a message of the debug wrapper. One right rank among wrong ones earns the credit.
BLAMES = [
    r"(?m)^(?:error|warning)\[.*?\]: \D*(\d+)",
    r"(?m)^(?:error|warning)\[.*\n+  rank (\d+)",
    r"Root Cause[^=]*?rank\s+: (\d+)",
    r"Ranks? (\d+) failed to pass",
    r"Rank (\d+) is running collective",
]


class Result(NamedTuple):
    outcome: str  # As the lab's judge words it.
    seconds: float | None  # None: no cause was given.
    everywhere: bool  # Every node's output has the cause.
    right: list[str]  # Of node, rank and line.

    def __str__(self) -> str:
        if self.outcome == "trained":
            return "repaired, trains"
        if self.seconds is None:
            return "hangs" if self.outcome == "hung" else "fails without a cause"
        return ", ".join([f"{self.seconds:.1f} s", *self.right]) + ("" if self.everywhere else "; on one node")


def measure(name: str, launcher: str, folder: Path) -> Result:
    command, settings = LAUNCHERS[launcher]
    scenario = dataclasses.replace(next(row for row in scenarios.SCENARIOS if row.name == name), env=settings)
    cause = re.compile(rf"\[{scenario.error or 'nothing'}\]" if command == "rankcall" else FAULTS[name])
    with cluster.cluster(folder, scenario.nodes) as network:
        run = trial.prepare(scenario, folder, network)
        trial.launch(run, command)
        seconds, logs = await_cause(run, cause, DEBUG_CAP if settings else CAP)
    return Result(judge.outcome(run), seconds, all(map(cause.search, logs)), named_rightly(scenario, "\n".join(logs)))


def await_cause(run: trial.Trial, cause: re.Pattern[str], cap: float) -> tuple[float | None, list[str]]:
    """Seconds from the fault to the cause's first mention, and each node's output once the job has ended or hung."""
    sign, seconds = run.folder / "fault", None
    while True:
        run.exits = {node: process.poll() for node, process in run.launchers.items()}
        logs = [(host.home / "launcher.log").read_text(errors="replace") for host in run.cluster.hosts]
        elapsed = time.time() - (sign.stat().st_mtime if sign.exists() else run.fault_at)
        if seconds is None and any(map(cause.search, logs)):
            seconds = elapsed
        yet_to_strike = run.scenario.job.startswith("faulty") and not sign.exists()
        if None not in run.exits.values() or elapsed > (4 * cap if yet_to_strike else cap):
            if yet_to_strike:
                sys.exit(f"{run.scenario.name} did not get as far as its fault:\n{''.join(logs)}")
            return seconds, logs
        time.sleep(0.05)


def named_rightly(scenario: trial.Scenario, text: str) -> list[str]:
    if not scenario.culprits:
        return []
    (culprit,), lines = scenario.culprits, judge.blamed_lines(scenario)
    rank = any(str(culprit) in re.findall(pattern, text) for pattern in BLAMES)
    named = {
        "node": rank and re.search(rf"\bnode{culprit // scenario.per_node}\b", text),
        "rank": rank,
        "line": lines and all(re.search(rf'{file}(?:", line |:){number}\b', text) for file, number in lines),
    }
    return [what for what, right in named.items() if right]


def chart(results: dict[str, dict[str, Result]]) -> str:
    """Seconds to a cause, as bars."""
    colours = dict(zip(LAUNCHERS, ["#0b7a53", "#8a8f98", "#d08a1d", "#5b7fc7"], strict=True))
    parts, y = [], 44
    for at, (launcher, colour) in enumerate(colours.items()):
        parts.append(f'<rect x="{170 + 125 * at}" y="14" width="10" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{185 + 125 * at}" y="23">{launcher}</text>')
    for fault, row in results.items():
        parts.append(f'<text x="160" y="{y + 28}" text-anchor="end" font-size="13">{escape(fault)}</text>')
        for launcher, result in row.items():
            silent = result.seconds is None and result.outcome != "trained"
            width, faint = 13 * (CAP if silent else min(result.seconds or 0, CAP)), ' opacity="0.25"' * silent
            parts.append(f'<rect x="170" y="{y}" width="{width:.0f}" height="10" fill="{colours[launcher]}"{faint}/>')
            parts.append(f'<text x="{175 + width:.0f}" y="{y + 9}">{result}</text>')
            y += 13
        y += 12
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{y}" font-family="sans-serif" font-size="11">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faults", nargs="*", default=list(FAULTS))
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    parser.add_argument("--keep", type=Path, help="a new folder that keeps each node's output")
    options, results = parser.parse_args(), {}
    print("| Fault |", " | ".join(LAUNCHERS), "|\n|---|" + "---|" * len(LAUNCHERS))
    with tempfile.TemporaryDirectory() as scratch:
        for fault in options.faults:
            folder = (options.keep or Path(scratch)).resolve() / fault
            results[fault] = {name: measure(fault, name, folder / name.replace(", ", "-")) for name in LAUNCHERS}
            print(f"| {fault} |", " | ".join(map(str, results[fault].values())), "|", flush=True)
    if options.chart:
        options.chart.write_text(chart(results))
    return 0


if __name__ == "__main__":
    sys.exit(main())
