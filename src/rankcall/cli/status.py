"""`rankcall status`: what each rank of a running job is doing."""

import argparse
import contextlib
import os
import socket
from pathlib import Path

from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal, Report
from rankcall.record import history
from rankcall.record.folder import Presence, load, presences
from rankcall.report import terminal

TIMEOUT = 15.0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rankcall status", description=__doc__, allow_abbrev=False)
    parser.add_argument("run", nargs="?", type=Path, help="a run folder; by default the newest job on this host")
    named = parser.parse_args(argv).run or os.environ.get("RANKCALL_RUN_DIR")
    for run in [Path(named)] if named else history.newest_first(os.environ):
        if table := next(filter(None, map(_ask, presences(run))), None):
            print(terminal.harmless(table).rstrip("\n"))
            return 0
    print(terminal.harmless(_why_not(Path(named)) if named else "No job of yours is running its ranks on this host."))
    return 1


def _ask(agent: Presence) -> str | None:
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as desk:
        desk.settimeout(TIMEOUT)
        desk.connect(agent.socket)
        return desk.makefile(errors="replace").read()
    return None


def _why_not(run: Path) -> str:
    if not (report := load(run, "report.json", Report)):
        fix = "Name the job's --run_dir, or leave it out for the newest job on this host."
        raise Refusal(Finding(code=Code.CONFIG_INVALID, summary=f"{run} is not a run folder", fix=fix))
    if report.outcome != "running":
        return f"That job has ended: {report.outcome}. `rankcall explain {run}` says more."
    if hosts := sorted({agent.host for agent in presences(run)} - {socket.gethostname()}):
        return f"That job runs on {words.listing(hosts)}. Ask there."
    latest = "".join(f"\n\n{terminal.render(finding)}" for finding in report.findings[-1:])
    return f"No ranks of that job answer: it is still in its roll call, or its launcher was killed.{latest}"
