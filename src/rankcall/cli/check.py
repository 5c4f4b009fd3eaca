"""`rankcall check`: the roll call and preflight, without a script."""

from rankcall.agent.launcher import Launcher
from rankcall.cli.launch import start
from rankcall.diagnose.paths import is_broken_path
from rankcall.model.finding import Finding, Severity
from rankcall.report.checks import table


async def check(launcher: Launcher) -> Finding | None:
    await launcher.preflight()
    await launcher.part()
    checks = launcher.journal.report.checks
    print(table(checks), end="", flush=True)
    if all(row.result != "failed" for row in checks):
        return None
    warnings = [finding for finding in launcher.journal.notices if finding.severity is Severity.WARNING]
    return next(filter(is_broken_path, warnings), next(iter(warnings), None))


def main(argv: list[str]) -> int:
    return start("launch", argv, check, "check")
