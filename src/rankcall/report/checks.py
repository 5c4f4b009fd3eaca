"""Preflight's rows as a table for a terminal."""

from collections import Counter
from collections.abc import Sequence

from rankcall.model.finding import Check
from rankcall.report.terminal import harmless

HEADINGS = ("check", "node", "result", "detail")


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Rows of cells as lines of text, in columns."""
    cells = [[harmless(cell).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)


def table(checks: Sequence[Check]) -> str:
    """The rows and a line of totals, ending in a newline."""
    totals = Counter(check.result for check in checks)
    rows = [HEADINGS, *((check.name, check.node, check.result, check.detail) for check in checks)]
    tally = ", ".join(f"{count} {result}" for result, count in sorted(totals.items())) or "nothing was checked"
    return f"{aligned(rows)}\n{tally}\n"
