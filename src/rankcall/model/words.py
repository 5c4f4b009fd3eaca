"""Small phrases that findings share."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

MAX_ITEMS = 8  # Items in a list before the rest is counted: a finding on thousands of ranks must fit a screen.


def listing(items: Sequence[str], most: int = MAX_ITEMS) -> str:
    """`a`, `a and b`, `a, b and c`, or `a, b and 5 more`."""
    shown = [*items[:most], f"{len(items) - most:,} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def spans(numbers: Iterable[int]) -> str:
    """`0, 2-5, 9`."""
    ordered = sorted(set(numbers))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:MAX_ITEMS])
    return f"{text} and {sum(map(len, runs[MAX_ITEMS:])):,} more" if len(runs) > MAX_ITEMS else text


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2`."""
    distinct = set(numbers)
    return f"{noun}{'' if len(distinct) == 1 else 's'} {spans(distinct)}"


def ranks(numbers: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2`. A negative number stands for a rank that a log does not name."""
    given = set(numbers)
    known = {number for number in given if number >= 0}
    if given and not known:
        return "a rank"
    return numbered("rank", known) + (" and another" if known != given else "")


def counted(count: int, noun: str) -> str:
    """`1 node` or `2 nodes`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def endpoint(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def size(count: float) -> str:
    """`64 MiB` or `1.5 GiB`."""
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{round(count / 1024**power, 1):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def rate(bytes_a_second: float) -> str:
    return _scaled(bytes_a_second, {"GB/s": 1e9, "MB/s": 1e6, "kB/s": 1e3}) if bytes_a_second else "0"


def latency(seconds: float) -> str:
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def _scaled(value: float, units: Mapping[str, float]) -> str:
    """Three digits, in the largest unit that the value reaches. `units` has the largest first."""
    unit = next((unit for unit, scale in units.items() if value >= scale), [*units][-1])
    number = value / units[unit]
    return f"{number:.3g} {unit}" if number < 100 else f"{number:,.0f} {unit}"
