"""The screen of `rankcall top`."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankcall.model import words
from rankcall.model.finding import Report, Severity
from rankcall.model.status import JobStatus, Pace, Row
from rankcall.report import status as plain
from rankcall.report.terminal import harmless

BARS = "▁▂▃▄▅▆▇█"
NARROW = 110  # Columns. Below this the source text is left out.
MAX_FINDINGS = 3
_TEXT = {"ranks", "node", "state", "line", "code"}  # The other columns hold numbers.
_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "yellow", Severity.NOTE: "cyan"}


def screen(status: JobStatus, report: Report, rates: Sequence[float], width: int, height: int) -> RenderableType:
    """`rates` are the job's recent rates of steps, or of collectives if it takes no steps, the oldest first."""
    if status.note:
        return _line(status.note)
    hosts = {host for row in status.rows for host in row.nodes}
    facts = [
        report.program,
        report.job_id and f"job {report.job_id}",
        f"{words.counted(status.world, 'rank')} on {words.counted(len(hosts), 'node')}",
        f"attempt {status.attempt + 1}" if status.attempt else "",
    ]
    head = [_line(", ".join(filter(None, facts)), "bold")]
    if rates:
        rate = _rate(rates[-1], "step" if status.collectives_per_second is None else "collective")
        head.append(_line(f"{rate} ") + Text(_sparkline(rates[-max(1, width - len(rate) - 1) :]), "green"))
    findings = [each for each in report.findings if each.severity is not Severity.NOTE][-MAX_FINDINGS:]
    foot = [_line(f"{each.severity.value}[{each.code}]: {each.summary}", _STYLES[each.severity]) for each in findings]
    shown, hidden = plain.rarest(status.rows, max(1, height - len(head) - len(foot) - 4))
    more = [_line(f"... and {words.counted(hidden, 'more rank')}", "dim")] if hidden else []
    return Group(*head, Text(), _table(shown, {pace.rank: pace for pace in status.ranks}, width), *more, Text(), *foot)


def _table(rows: Sequence[Row], paces: dict[int, Pace], width: int) -> Table:
    def pace(field: str, word: Callable[[float], str]) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            value = _mean(getattr(paces[rank], field) for rank in row.ranks if rank in paces)
            return "" if value is None else word(value)

        return cell

    counted_steps = pace("steps", lambda steps: f"{steps:,.0f}" if steps else "")
    columns: dict[str, Callable[[Row], str]] = {
        "ranks": lambda row: words.spans(row.ranks),
        "node": plain.hosts,
        "state": lambda row: row.state,
        "line": plain.place,
        "step": lambda row: counted_steps(row) if row.step is None else f"{row.step:,}",
        "step/s": pace("steps_per_second", _digits),
        "calls/s": pace("collectives_per_second", _digits),
        "wait": pace("waiting_share", "{:.0%}".format),
        "GPU": _gpu,
        "code": lambda row: row.code if width >= NARROW else "",
    }
    cells = {name: [_line(cell(row)) for row in rows] for name, cell in columns.items()}
    widths = {name: max(len(name), *(text.cell_len for text in each)) for name, each in cells.items() if any(each)}
    # Numbers are never cut. The widest column of text gives way first, and the source text before all.
    while sum(widths.values()) + len(widths) > width and (cut := [n for n in widths if n in _TEXT and widths[n] > 6]):
        widths["code" if "code" in cut else max(cut, key=widths.__getitem__)] -= 1
    gap = 2 if sum(widths.values()) + 2 * len(widths) <= width else 1
    table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, header_style="bold")
    for name, size in widths.items():
        table.add_column(name, width=size, no_wrap=True, justify="left" if name in _TEXT else "right")
    for index in range(len(rows)):
        table.add_row(*(cells[name][index] for name in widths))
    return table


def _gpu(row: Row) -> str:
    if not (gpu := row.gpu):
        return ""
    memory = None if gpu.memory_used is None else round(gpu.memory_used / 2**30)
    figures = [(gpu.utilization, "%"), (memory, "G"), (gpu.temperature, "°")]
    return " ".join(f"{value}{unit}" for value, unit in figures if value is not None)


def _rate(rate: float, unit: str) -> str:
    return f"{_digits(rate)} {unit}s/s" if rate >= 1 or not rate else f"{_digits(1 / rate)} s/{unit}"


def _digits(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:,.0f}"


def _sparkline(values: Sequence[float]) -> str:
    top = max(values) or 1
    return "".join(BARS[round(value / top * (len(BARS) - 1))] for value in values)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _line(text: str, style: str = "") -> Text:
    """Text, and not a string, in which rich would read a user's brackets as markup."""
    return Text(harmless(text).replace("\n", " "), style, no_wrap=True, overflow="ellipsis")
