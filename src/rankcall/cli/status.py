"""`rankcall status`: what each rank of a running job is doing."""

import argparse
import contextlib
import os
import socket
import sys
from pathlib import Path

import msgspec

from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal, Report
from rankcall.model.status import JobStatus
from rankcall.record import history
from rankcall.record.folder import Presence, load, presences
from rankcall.report import terminal
from rankcall.report.status import table

TIMEOUT = 15.0
RUN_HELP = "a run folder, a name from `rankcall runs`, or `last`; by default the newest job that runs on this host"


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rankcall status", description=__doc__, allow_abbrev=False)
    parser.add_argument("run", nargs="?", help=RUN_HELP)
    parser.add_argument("--json", action="store_true", help="print the status as data")
    options = parser.parse_args(argv)
    if not (found := find(options.run)):
        print(why_not(options.run), file=sys.stderr if options.json else sys.stdout)
        return 1
    status = found[1]
    if options.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(status), indent=2) + b"\n")
    else:
        print(terminal.harmless(status.note or table(status.rows)).rstrip("\n"))
    return 0


def find(name: str | None) -> tuple[Path, JobStatus] | None:
    """The folder and the status of the named job, or of the newest one that answers."""
    named = _named(name)
    for run in [named] if named else history.newest_first(os.environ):
        if status := next(filter(None, map(_ask, presences(run))), None):
            return run, status
    return None


def why_not(name: str | None) -> str:
    run = _named(name)
    return terminal.harmless(_why_not(run)) if run else "No job of yours is running its ranks on this host."


def _named(name: str | None) -> Path | None:
    name = name or os.environ.get("RANKCALL_RUN_DIR")
    return history.find(name, os.environ) if name else None


def _ask(agent: Presence) -> JobStatus | None:
    with contextlib.suppress(OSError, msgspec.DecodeError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(TIMEOUT)
        connection.connect(agent.socket)
        return msgspec.json.decode(connection.makefile("rb").read(), type=JobStatus)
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
