"""`rankcall check`: the roll call and preflight, without a script."""

from rankcall.agent.node import Launcher
from rankcall.cli.launch import start
from rankcall.config.sources.ssh_assignment import prints_results
from rankcall.diagnose.host.checklist import fails_check
from rankcall.diagnose.network.in_use import is_broken_path
from rankcall.model.finding import Finding
from rankcall.report.checks import table


async def check(launcher: Launcher) -> Finding | None:
    await launcher.preflight()
    await launcher.part()
    if prints_results(launcher.environ):
        print(table(launcher.journal.report.checks), end="", flush=True)
    failures = list(filter(fails_check, launcher.journal.notices))
    return next(filter(is_broken_path, failures), next(iter(failures), None))


def main(argv: list[str]) -> int:
    return start("launch", argv, check, "check")
