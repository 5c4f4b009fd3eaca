"""A finding as terminal text, laid out like a compiler's error."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from rankcall.model import words
from rankcall.model.finding import Certainty, Finding, Location, Severity
from rankcall.model.stacks import short_path

MAX_ROWS = 12
MAX_EVIDENCE = 24

_COLOURS = {Severity.ERROR: "1;31", Severity.WARNING: "1;33", Severity.NOTE: "1;36"}
_BOLD = "1"
# Control characters, and those that change the direction of text.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spells out what a terminal would obey, so that a host name or a log line stays text."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def render(finding: Finding, colour: bool = False) -> str:
    """The finding's text, ending in a newline. Only an error is spaced out."""

    def paint(text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if colour else text

    label = paint(f"{finding.severity.value}[{finding.code}]", _COLOURS[finding.severity])
    doubt = " (likely, not proven)" if finding.certainty is Certainty.LIKELY else ""
    advice = [f"fix: {finding.fix}"] if finding.fix else []
    if finding.severity is not Severity.NOTE:
        advice.append(f"more: rankcall explain {finding.code}")
    blocks = [_cut(list(_rows(finding.locations)), MAX_ROWS), _cut(finding.evidence, MAX_EVIDENCE), advice]
    body = ["\n".join("  " + harmless(line).replace("\n", "\n    ") for line in block) for block in blocks if block]
    heading = f"{label}: {paint(harmless(finding.summary), _BOLD)}{doubt}"
    return ("\n\n" if finding.is_error else "\n").join([heading, *body]) + "\n"


def _rows(locations: Sequence[Location]) -> Iterator[str]:
    rows = [(_who(place), place.node, f"{_near(place.file)}:{place.line}", place.text.strip()) for place in locations]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width).rstrip()


def _who(place: Location) -> str:
    known = [rank for rank in place.ranks or [place.rank] if rank >= 0]
    return ", ".join(filter(None, [words.ranks(known) if known else "", place.role]))


def _near(path: str) -> str:
    """The path as the user would type it."""
    try:
        return short_path(path).removeprefix(os.path.join(os.getcwd(), ""))
    except OSError:  # The working directory has been deleted.
        return path


def _cut(lines: Sequence[str], most: int) -> Sequence[str]:
    return lines if len(lines) <= most else [*lines[:most], f"... and {len(lines) - most:,} more in the report"]
