"""`rankcall explain`: a code's page, or the cause in a run folder, in logs or in recorder dumps."""

import argparse
import difflib
import os
import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from rankcall.config.errors import invalid
from rankcall.model import measurements, words
from rankcall.model.codes import Code
from rankcall.model.finding import Report
from rankcall.model.measurements import Measurements
from rankcall.model.plan import Plan
from rankcall.model.ranks import JobSnapshot
from rankcall.model.secrets import redact_all
from rankcall.model.status import STEP_TIMES_FILE, StepTimes
from rankcall.record import folder, history
from rankcall.report import json, terminal

CODES = [code.value for code in Code]
REPORT = "report.json"


class Explained(NamedTuple):
    title: str
    report: Report
    snapshot: JobSnapshot | None = None
    plan: Plan | None = None
    measurements: Measurements | None = None
    steps: StepTimes | None = None


def main(argv: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(argv)
    names: list[str] = options.inputs
    if not names or (len(names) == 1 and names[0] in CODES and not os.path.exists(names[0])):
        if options.json or options.html or options.replay:
            raise invalid("--json, --html and --replay need a run folder or logs", "Name them; `-` is standard input.")
        _write(_page(names[0]) if names else _list_of_codes())
        return 0
    names = [name if name == "-" or os.path.exists(name) else _run_or_same(name) for name in names]
    _check(names)
    check_page(options.html)
    explained = _replayed(names) if options.replay else _run_folder(names) or _logs(names)
    show(explained, options.json, options.html)
    return 0


def show(explained: Explained, as_json: bool, page: str | None) -> None:
    report = redact_all(explained.report, os.environ)
    _write(json.encode(report).decode() if as_json else _text(report, explained.title))
    if page:
        _save_page(explained._replace(report=report), Path(page))


def add_output_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--html", metavar="FILE", help="also write the report as one self-contained page")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="rankcall explain",
        description="Prints a finding code's page, or finds the cause of a job's failure. With no argument, "
        "lists the codes.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "inputs",
        nargs="*",
        metavar="CODE | RUN | LOG | -",
        help="a finding code; a run folder, or `last`; or one job's logs, folders of logs and Flight Recorder dumps",
    )
    add_output_flags(parser)
    parser.add_argument("--replay", action="store_true", help="judge a run's recording again, with today's rules")
    return parser


def _run_or_same(name: str) -> str:
    found = history.find(name, os.environ)
    return str(found) if found.exists() else name


def _check(names: Sequence[str]) -> None:
    for name in names:
        if name != "-" and not os.path.exists(name):
            near = difflib.get_close_matches(name.lower().replace("_", "-"), CODES, n=1, cutoff=0.7)
            general = "Check the path, or run `rankcall explain` for the list of codes."
            fix = f"Did you mean `rankcall explain {near[0]}`?" if near else general
            raise invalid(f"{name} is no file, folder or finding code", fix)


def check_page(page: str | None) -> None:
    """`--html *.log` must not overwrite the first log."""
    if page and os.path.isfile(page) and os.path.getsize(page) and not page.lower().endswith((".html", ".htm")):
        raise invalid(f"--html would overwrite {page}, which is not named like a page", "Give --html a new file.")


def _page(code: str) -> str:
    return (resources.files("rankcall.diagnose") / "pages" / f"{code}.md").read_text("utf-8")


def _list_of_codes() -> str:
    hint = "rankcall explain CODE prints a code's page. rankcall explain LOG... finds the cause in logs (- for a pipe)."
    return "\n".join([*CODES, "", hint, ""])


def _run_folder(names: Sequence[str]) -> Explained | None:
    paths = [path.parent if path.name == REPORT else path for path in map(Path, names)]
    if not all((path / REPORT).is_file() for path in paths):
        return None
    # Nodes that share a folder each keep a report, and the one that ended last may know the least.
    candidates = [*paths, *(own for path in paths for own in folder.node_folders(path))]
    reports = [(path, report) for path in candidates if (report := folder.load(path, REPORT, Report))]
    path, report = next((pair for pair in reports if pair[1].outcome == "failed"), reports[0])
    sides = [path, *candidates]
    return Explained(
        f"run {words.listing(names, 3)}",
        report,
        next(filter(None, (folder.load(side, "scene.json", JobSnapshot) for side in sides)), None),
        next(filter(None, (folder.load(side, "plan.json", Plan) for side in sides)), None),
        next(filter(None, (folder.load(side, measurements.FILE, Measurements) for side in sides)), None),
        next(filter(None, (folder.load(side, STEP_TIMES_FILE, StepTimes) for side in sides)), None),
    )


def _replayed(names: Sequence[str]) -> Explained:
    from rankcall.cli.replay import replay_run
    from rankcall.logs.parse import recorder_dumps

    paths = [Path(name) for name in names]
    replayed = replay_run(paths, lambda view: recorder_dumps.reread(view, paths))
    return Explained(f"the replay of {words.listing(names, 3)}", replayed.report, replayed.snapshot, replayed.plan)


def _logs(names: Sequence[str]) -> Explained:
    # Compiling the patterns takes a moment, which a code's page need not wait for.
    from rankcall.logs.parse import inputs
    from rankcall.logs.rules import judge

    material = inputs.read(names)
    report, snapshot = judge(material.parsed, material.recorded)
    return Explained(words.listing(["standard input" if name == "-" else name for name in names], 3), report, snapshot)


def _text(report: Report, title: str) -> str:
    """The cause comes last, where the eye rests."""
    colour = terminal.wants_colour(sys.stdout)
    failed = report.outcome == "failed" and bool(report.findings)
    findings = [*report.findings[1:], report.findings[0]] if failed else report.findings
    parts = [
        f"attempt {attempt.number} failed: {terminal.render(attempt.cause, colour)}" for attempt in report.attempts
    ]
    parts += [terminal.render(finding, colour) for finding in findings]
    if not failed:
        unfinished = " so far: the job's end is not recorded" * (report.outcome == "running")
        parts.append(terminal.harmless(f"No failure found in {title}{unfinished}.") + "\n")
    return "\n".join(parts)


def _write(text: str) -> None:
    """A log's characters need not exist in the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, errors="replace").decode(encoding))


def _save_page(explained: Explained, path: Path) -> None:
    from rankcall.report import html  # jinja2 is loaded only for a page.

    title, report, snapshot, plan, measured, steps = explained
    page = html.render(
        report, title, snapshot=snapshot, plan=plan, measurements=measured, steps=steps, environ=os.environ
    )
    try:
        path.write_text(page, "utf-8")
    except OSError as error:
        raise invalid(f"{path} cannot be written: {error.strerror}", "Give --html a file that you may write.") from None
