"""`rankcall test`: real collectives and a short training, with the flags and configs of `launch`."""

from rankcall.agent.node import Launcher
from rankcall.cli.launch import start
from rankcall.config.sources.ssh_assignment import prints_results
from rankcall.model import measurements
from rankcall.model.finding import Finding
from rankcall.report.measurements import summary
from rankcall.selftest.stages import SelfTest


async def test(launcher: Launcher) -> Finding | None:
    selftest, passed = SelfTest(launcher), False
    try:
        cause = await selftest.run()
        passed = cause is None
        return cause
    finally:
        measured = selftest.measurements()
        launcher.journal.keep(measurements.FILE, measured)
        if prints_results(launcher.environ):
            print(summary(measured, passed), end="", flush=True)


def main(argv: list[str]) -> int:
    return start("launch", argv, test, "test")
