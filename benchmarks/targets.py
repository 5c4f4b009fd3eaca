"""Runs every benchmark that has a target, one after another, and exits 1 if any target is missed.

    python benchmarks/targets.py

It needs root and an otherwise idle machine, and takes about 25 minutes on two cores.
"""

import subprocess
import sys
from pathlib import Path

BENCHMARKS = ["launch", "preflight", "watchdog", "scale", "selftest", "explain", "attach", "accelerator", "limits"]


def meets_targets(name: str) -> bool:
    print(f"\n== {name}", flush=True)
    return subprocess.call([sys.executable, Path(__file__).with_name(f"{name}.py")]) == 0


if __name__ == "__main__":
    if missed := [name for name in BENCHMARKS if not meets_targets(name)]:
        sys.exit(f"\nMissed a target: {', '.join(missed)}")
    print("\nEvery target is met.")
