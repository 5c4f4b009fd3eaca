"""`rankcall runs`: this user's recorded runs, the newest first."""

import argparse
import os
import sys
from itertools import islice

import msgspec

from rankcall.model import words
from rankcall.record import history
from rankcall.record.summary import RunSummary, summaries
from rankcall.report.checks import aligned

HEADINGS = ("run", "started", "lasted", "outcome", "what", "cause")
SHOWN = 20
LONGEST_CAUSE = 70


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rankcall runs", description=__doc__, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="print every run as data")
    parser.add_argument("--all", action="store_true", help=f"list every run, and not only the newest {SHOWN}")
    options = parser.parse_args(argv)
    runs = summaries(history.newest_first(os.environ))
    if options.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(list(runs)), indent=2) + b"\n")
    elif rows := [_row(run) for run in islice(runs, None if options.all else SHOWN)]:
        print(aligned([HEADINGS, *rows]), end="")
    else:
        print(f"No run is recorded in {history.home(os.environ)}.")
    return 0


def _row(run: RunSummary) -> tuple[str, ...]:
    cause = f"{run.cause.code}: {run.cause.summary}" if run.cause else ""
    warnings = f"warned of {words.listing(run.warnings, 3)}" if run.warnings else ""
    return (
        run.name,
        f"{run.started.astimezone():%a %d %b %H:%M}",
        words.duration(run.seconds),
        run.outcome,
        " ".join(filter(None, [run.program, run.job_id and f"(job {run.job_id})"])),
        (cause[: LONGEST_CAUSE - 3] + "..." if len(cause) > LONGEST_CAUSE else cause) or warnings,
    )
