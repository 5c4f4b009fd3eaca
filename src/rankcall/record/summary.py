"""What `rankcall runs` says of a run folder, whichever release wrote it and however its launcher ended."""

import contextlib
import socket
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

import psutil
from msgspec import Struct

from rankcall.model.finding import Finding, Refusal, Report, Severity
from rankcall.model.plan import Plan
from rankcall.record import folder, history
from rankcall.record.folder import AGENT, EVENTS, Presence

SILENT_AFTER = 120.0  # Seconds. A running job's main node adds to its recording every second.


class RunSummary(Struct, frozen=True, kw_only=True):
    """`rankcall runs --json` prints these, so the field names are public."""

    name: str
    run_dir: str
    started: datetime
    seconds: float
    outcome: Literal["running", "ok", "failed", "killed", "unreadable"]  # Killed: the launcher left no last word.
    exit_status: int | None = None
    program: str = ""
    command: Sequence[str] = ()
    folder: str = ""
    job_id: str = ""
    cause: Finding | None = None
    warnings: Sequence[str] = ()  # Their codes.


def summaries(paths: Iterable[Path]) -> Iterator[RunSummary]:
    """One for each job: nodes that share a home folder each make a run folder there."""
    seen: set[object] = set()
    for path in paths:
        with contextlib.suppress(OSError):  # A folder that the user named may be gone.
            try:
                report, plan = folder.load(path, "report.json", Report), folder.load(path, "plan.json", Plan)
            except Refusal:
                started = history.started(path)
                yield RunSummary(name=path.name, run_dir=str(path), started=started, seconds=0, outcome="unreadable")
                continue
            if report and (job := plan.run_id if plan else path.resolve()) not in seen:
                seen.add(job)
                yield _summary(path, report)


def _summary(path: Path, report: Report) -> RunSummary:
    recorded = [file.stat().st_mtime for file in path.glob(f"nodes/*/{EVENTS}/*.gz")]
    written = max([(path / "report.json").stat().st_mtime, *recorded])
    alive = any(_is_alive(file, max(recorded, default=None)) for file in path.glob(f"nodes/*/{AGENT}"))
    started = report.started or history.started(path)
    ended = report.ended or datetime.fromtimestamp(time.time() if alive else written, timezone.utc)
    return RunSummary(
        name=path.name,
        run_dir=str(path.resolve()),
        started=started,
        seconds=round(max(0, (ended - started).total_seconds()), 1),
        outcome="killed" if report.outcome == "running" and not alive else report.outcome,
        exit_status=report.exit_status,
        program=report.program,
        command=report.command,
        folder=report.folder,
        job_id=report.job_id,
        cause=report.findings[0] if report.outcome == "failed" and report.findings else None,
        warnings=sorted({each.code.value for each in report.findings if each.severity is Severity.WARNING}),
    )


def _is_alive(file: Path, recorded: float | None) -> bool:
    """Whether the launcher that wrote this agent.json still runs. On another host only its recording can tell."""
    with contextlib.suppress(Refusal, OSError, psutil.Error):
        if (agent := folder.load(file.parent, AGENT, Presence)) and agent.host != socket.gethostname():
            return recorded is None or time.time() - recorded < SILENT_AFTER
        if agent:
            process = psutil.Process(agent.pid)  # Its id may since have gone to a younger process.
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() <= file.stat().st_mtime + 1
    return False
