"""What the benchmarks share: the test hosts and the fault lab from tests/, and this environment's commands on PATH."""

import os
import signal
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job would hand its SIG_IGN to the launchers.

from support.lab import cluster, judge, scenarios, trial  # noqa: E402

__all__ = ["cluster", "judge", "scenarios", "trial", "verdict"]


def verdict(figure: str, met: bool) -> bool:
    print(f"{'met   ' if met else 'MISSED'}  {figure}", flush=True)
    return met
