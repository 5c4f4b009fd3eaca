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

CAP = 25
SHORT_TIMEOUT = 10
# The name in the table, the command, and its settings. rankcall keeps its defaults.
LAUNCHERS = {
    "rankcall": ("rankcall", {}),
    "torchrun": ("torchrun", {}),
    "torchrun, debug": ("torchrun", {"TORCH_DISTRIBUTED_DEBUG": "DETAIL", "LAB_TIMEOUT": str(SHORT_TIMEOUT)}),
    "Accelerate": ("accelerate", {}),
}
# What a peer prints, at best, that points to each cause. A bare timeout or a lost connection does not.
FAULTS = {
    "ports-differ": r"29610.*34756|34756.*29610",
    "both-rank-zero": r"(?i)duplicate|same (?:node.)?rank",
    "own-name-is-loopback": r"127\.0\.1\.1",
    "rank-raises": r"KeyError",
    "rank-segfaults": r"SIGSEGV",
    "gather-on-main-only": r"(?i)mismatch between collectives",
    "shapes-differ": r"(?i)mismatch between collectives|data size doesn't match",
    "models-differ": r"(?i)mismatch between collectives|appears not to match sizes|same model",
    "rank-returns-early": r"Ranks? 1 failed to pass",
    "rank-stuck": r"Ranks? 2 failed to pass",
}
# The rank that each names as the cause: rankcall in a finding's first line, the others as torchelastic's root cause
# or in the debug wrapper's message.
BLAMES = re.compile(r"^(?:error|warning)\[.*?\]: (.*)|Root Cause[^=]*?rank\s+: (\d+)|Ranks? (\d+) failed to pass", re.M)


class Result(NamedTuple):
    seconds: float | None  # None: no cause within CAP.
    rank: bool | None = None  # None: the fault has none.
    node: bool | None = None
    line: bool | None = None
    trained: bool = False

    def __str__(self) -> str:
        if self.trained or self.seconds is None:
            return "repaired, trains" if self.trained else "no cause"
        right = [name for name in ("node", "rank", "line") if getattr(self, name)]
        return ", ".join([f"{self.seconds:.1f} s", *right])


def measure(name: str, launcher: str, folder: Path) -> Result:
    command, settings = LAUNCHERS[launcher]
    scenario = dataclasses.replace(next(row for row in scenarios.SCENARIOS if row.name == name), env=settings)
    cause = re.compile(rf"\[{scenario.error or 'nothing'}\]" if command == "rankcall" else FAULTS[name])
    with cluster.cluster(folder, scenario.nodes) as network:
        run = trial.prepare(scenario, folder, network)
        trial.launch(run, command)
        logs, sign, seconds = [host.home / "launcher.log" for host in network.hosts], folder / "fault", None
        strikes_later = scenario.job.startswith("faulty")
        while True:
            run.exits = {node: process.poll() for node, process in run.launchers.items()}
            text = "\n".join(log.read_text(errors="replace") for log in logs)
            struck = sign.stat().st_mtime if sign.exists() else run.fault_at
            if seconds is None and cause.search(text):
                seconds = time.time() - struck
            patience = 4 * CAP if strikes_later and not sign.exists() else CAP
            if None not in run.exits.values() or time.time() - struck > patience:
                break
            time.sleep(0.05)
    if judge.trained(run) or not scenario.culprits:
        return Result(seconds, trained=judge.trained(run))
    (culprit,), lines = scenario.culprits, judge.blamed_lines(scenario)
    blamed = [re.search(r"\d+", "".join(groups)) for groups in BLAMES.findall(text)]
    rank = any(found and int(found[0]) == culprit for found in blamed)
    line = all(re.search(rf'{file}(?:", line |:){number}\b', text) for file, number in lines) if lines else None
    return Result(seconds, rank, rank and bool(re.search(rf"\bnode{culprit // scenario.per_node}\b", text)), line)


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
            silent = result.seconds is None and not result.trained
            width, faint = 16 * (CAP if silent else result.seconds or 0), ' opacity="0.25"' * silent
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
