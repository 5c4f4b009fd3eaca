"""The table of `rankcall status`: what each rank is doing, with equal ranks folded."""

from collections.abc import Sequence

from rankcall.model import words
from rankcall.model.status import Row
from rankcall.report.checks import aligned

HEADINGS = ("ranks", "node", "state", "since last call", "phase", "line", "code")
MAX_ROWS = 20
LONGEST_CODE = 60


def table(rows: Sequence[Row]) -> str:
    """The rows, ending in a newline."""
    shown, hidden = rarest(rows, MAX_ROWS)
    cells = [
        (words.spans(row.ranks), hosts(row), row.state, _since(row), _phase(row), place(row), row.code[:LONGEST_CODE])
        for row in shown
    ]
    if not cells:
        return "No rank has started yet.\n"
    used = [any(column) for column in zip(*cells, strict=True)]
    text = aligned([[cell for cell, keep in zip(row, used, strict=True) if keep] for row in [HEADINGS, *cells]])
    return text + (f"... and {words.counted(hidden, 'more rank')}\n" if hidden else "")


def rarest(rows: Sequence[Row], most: int) -> tuple[list[Row], int]:
    """The rows that fit, and how many ranks the others have. The largest row is kept, and then the smallest ones."""
    by_size = sorted(rows, key=lambda row: len(row.ranks))
    ordered = [*by_size[-1:], *by_size[:-1]]
    return sorted(ordered[:most], key=lambda row: row.ranks[0]), sum(len(row.ranks) for row in ordered[most:])


def hosts(row: Row) -> str:
    return row.nodes[0] if len(row.nodes) == 1 else words.counted(len(row.nodes), "node")


def place(row: Row) -> str:
    return f"{row.file.rpartition('/')[2]}:{row.line}" if row.file else ""


def _phase(row: Row) -> str:
    return f"{row.phase}, step {row.step:,}" if row.phase and row.step is not None else row.phase


def _since(row: Row) -> str:
    return words.duration(row.seconds_since_call) if row.seconds_since_call and row.seconds_since_call >= 1 else ""
