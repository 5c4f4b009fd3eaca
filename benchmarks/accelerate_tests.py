"""Runs Accelerate's own unit tests against rankcall.

    python benchmarks/accelerate_tests.py ~/accelerate-1.16.0 [options for pytest]

It takes a checkout or an unpacked source release of Accelerate, and needs the package `parameterized`. The tests are
copied to a temporary folder, with `rankcall` in place of `accelerate` in their imports and nothing else changed.
Exits 1 if fewer than 170 pass.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

from rig import verdict

TOPICS = (
    "accelerator data_loader scheduler optimizer state_checkpointing kwargs_handlers utils tracking logging "
    "memory_utils"
)
# Accelerate's base class resets Accelerate's state after each test, so ours needs the same.
CONFTEST = """
import unittest, pytest
from rankcall.state import AcceleratorState, GradientState

@pytest.fixture(autouse=True)
def reset_state(request):
    yield
    if isinstance(request.instance, unittest.TestCase):
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
"""
OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--control", action="store_true", help="leave the imports as they are")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        for topic in TOPICS.split():
            text = (args.checkout / "tests" / f"test_{topic}.py").read_text()
            text = text if args.control else re.sub(r"(?m)^(\s*from )accelerate\b", r"\1rankcall", text)
            Path(folder, f"test_{topic}.py").write_text(text)
        Path(folder, "conftest.py").write_text(CONFTEST)
        command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "--junitxml=results.xml", *options]
        # MLflow's tests use its file store, which it now refuses by default.
        subprocess.run(command, cwd=folder, env=os.environ | OFFLINE | {"MLFLOW_ALLOW_FILE_STORE": "true"})
        cases = list(ElementTree.parse(Path(folder, "results.xml")).iter("testcase"))
    ran = [case for case in cases if case.find("skipped") is None]
    passed = sum(case.find("failure") is None and case.find("error") is None for case in ran)
    summary = f"{passed} of {len(ran)} tests pass, and {len(cases) - len(ran)} are skipped here (target: 170)"
    return int(not verdict(summary, passed >= 170))


if __name__ == "__main__":
    sys.exit(main())
