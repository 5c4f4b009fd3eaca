"""`rankcall top`: a live view of a running job. Ctrl-C leaves it, and the job goes on."""

import argparse
import contextlib
import time
from collections import deque

from rich.console import Console
from rich.live import Live

from rankcall.cli import status as asking
from rankcall.model.finding import Report
from rankcall.record.folder import load
from rankcall.report import top

INTERVAL = 3.0  # Seconds. Each look holds a rank's GIL for up to 70 ms.
HISTORY = 400


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("rankcall top", description=__doc__, allow_abbrev=False)
    parser.add_argument("run", nargs="?", help=asking.RUN_HELP)
    name = parser.parse_args(argv).run
    if not (found := asking.find(name)):
        print(asking.why_not(name))
        return 1
    run, console = found[0], Console()
    history: list[deque[float]] = [deque(maxlen=HISTORY), deque(maxlen=HISTORY)]  # Of steps, and of collectives.
    live = Live(console=console, screen=console.is_terminal, auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live:
        while found:
            status, report = found[1], load(run, "report.json", Report) or Report()
            of_calls = status.collectives_per_second is not None
            rates = history[of_calls]
            if (rate := status.collectives_per_second if of_calls else status.steps_per_second) is not None:
                rates.append(rate)
            live.update(top.screen(status, report, list(rates), console.width, console.height), refresh=True)
            if not console.is_terminal:
                return 0
            time.sleep(INTERVAL)
            found = asking.find(str(run))
    if not found:
        print(asking.why_not(str(run)))
    return 0
