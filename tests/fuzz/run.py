"""Fuzzes one parser with atheris, which is installed apart: `pip install atheris`.

    python tests/fuzz/run.py TARGET [libFuzzer's flags, such as -max_total_time=600]

An input that fails is saved in the current folder. Mend the parser, and add the input to test_parsers.py.
"""

import re
import sys
import tempfile
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parent.parent))

with atheris.instrument_imports(include=["rankcall"]):
    import targets

    import rankcall.config.sources.yaml_file
    import rankcall.logs.parse.inputs  # Commands import these late, when they would not be instrumented.
    import rankcall.logs.rules  # noqa: F401

FLAGS = ["-max_total_time=40", "-timeout=10", "-rss_limit_mb=1024", "-max_len=8192", "-print_final_stats=1"]
# Coverage cannot see into a regular expression or into msgspec, so chance alone would seldom write these.
HARD_WORDS = [
    b"9" * 30, b"9" * 4400, b"-1", b"0", b"1e999", b"nan", b"null", b"\\ud800", "²".encode(), b"\x1b[2J", b"[" * 2000,
    b"", b"99999999",
]  # fmt: skip


def mutate(data, most, seed):
    """One time in four, a hard word takes the place of a number."""
    numbers = list(re.finditer(rb"\d+", data)) if seed % 4 == 0 else []
    if not numbers:
        return atheris.Mutate(data, most)
    start, end = numbers[(seed >> 12) % len(numbers)].span()
    return (data[:start] + HARD_WORDS[(seed >> 2) % len(HARD_WORDS)] + data[end:])[:most]


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in targets.TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(targets.TARGETS)}")
    target = targets.TARGETS[sys.argv[1]]
    corpus = Path(tempfile.mkdtemp(prefix="corpus-"))
    for number, seed in enumerate(target.seeds()):
        (corpus / str(number)).write_bytes(seed)
    atheris.Setup([sys.argv[0], *FLAGS, *sys.argv[2:], str(corpus)], target.feed, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
