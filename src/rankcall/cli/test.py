"""`rankcall test`: real collectives and a short training, with the flags and configs of `launch`."""

from rankcall.agent.launcher import Launcher
from rankcall.agent.selftest import SelfTest
from rankcall.cli.launch import start
from rankcall.config.assignment import find_assignment
from rankcall.model import measurements
from rankcall.model.finding import Finding
from rankcall.report.measurements import summary


async def test(launcher: Launcher) -> Finding | None:
    trial, passed = SelfTest(launcher), False
    try:
        cause = await trial.run()
        passed = cause is None
        return cause
    finally:
        measured = trial.measurements()
        launcher.journal.keep(measurements.FILE, measured)
        # Hosts that were started over ssh share one screen, and all have the same summary.
        assignment = find_assignment(launcher.environ)
        if not assignment or assignment.node_rank == 0:
            print(summary(measured, passed), end="", flush=True)


def main(argv: list[str]) -> int:
    return start("launch", argv, test, "test")
