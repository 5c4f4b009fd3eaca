"""What tests and benchmarks share: test hosts, real ranks, servers and fakes."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests" / "data"
