"""Lays out the charts: the step time over a run, and the bandwidth curve and pair matrix of `rankcall test`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rankcall.model import words
from rankcall.model.measurements import Pair, Point
from rankcall.model.status import StepTimes

LEFT, RIGHT, TOP, BOTTOM = 84, 690, 16, 220  # The plot's edges, in the units of the SVG.
MAX_SIDE = 32  # Beyond so many ranks, a cell of the matrix stands for a block of pairs and shows its worst.

_WORST_FIRST = ["corrupted", "failed", "slow", "passed"]


class Curve(NamedTuple):
    bus: list[tuple[float, float]]
    algorithm: list[tuple[float, float]]
    sizes: list[tuple[float, str]]
    rates: list[tuple[float, str]]


class Matrix(NamedTuple):
    labels: list[str]
    rows: list[list[Pair | None]]
    block: int  # Ranks along one side of a cell.
    fastest: float
    troubled: list[Pair]


class StepChart(NamedTuple):
    points: list[tuple[float, float]]
    marks: list[tuple[float, str, str]]  # A finding's place, code and severity.
    times: list[tuple[float, str]]
    levels: list[tuple[float, str]]


def _ticks(top: float) -> tuple[float, int]:
    """A round distance between an axis's ticks, and how many reach `top`."""
    decade = 10 ** math.floor(math.log10(top / 4))
    step = next(decade * factor for factor in (1, 2, 5, 10) if 4 * decade * factor >= top)
    return step, math.ceil(top / step)


def step_chart(steps: StepTimes) -> StepChart | None:
    if len(steps.points) < 2:
        return None
    end = max([steps.points[-1][0], *(at for at, _, _ in steps.marks)])
    # One lap with an evaluation in it must not flatten the rest, so the highest 2% run off the top.
    level, ticks = _ticks(sorted(seconds for _, seconds in steps.points)[int(len(steps.points) * 0.98)])

    def x(at: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * at / end, 1)

    def y(seconds: float) -> float:
        return round(max(0, BOTTOM - (BOTTOM - TOP) * seconds / (ticks * level)), 1)

    return StepChart(
        [(x(at), y(seconds)) for at, seconds in steps.points],
        [(x(at), code.value, severity.value) for at, code, severity in steps.marks],
        [(x(end * part / 4), words.duration(end * part / 4)) for part in range(5)],
        [(y(level * tick), words.latency(level * tick) if tick else "0") for tick in range(ticks + 1)],
    )


def curve(sweep: Sequence[Point]) -> Curve | None:
    points = [point for point in sweep if point.bytes > 0]
    top = max((max(point.bus_bandwidth, point.algorithm_bandwidth) for point in points), default=0)
    if not top > 0:
        return None
    step, ticks = _ticks(top)
    low, high = math.log2(points[0].bytes), math.log2(points[-1].bytes)

    def x(point: Point) -> float:
        return round(LEFT + (RIGHT - LEFT) * (math.log2(point.bytes) - low) / (high - low or 1), 1)

    def y(value: float) -> float:
        return float(round(BOTTOM - (BOTTOM - TOP) * value / (ticks * step), 1))

    return Curve(
        [(x(point), y(point.bus_bandwidth)) for point in points],
        [(x(point), y(point.algorithm_bandwidth)) for point in points],
        [(x(point), words.size(point.bytes)) for point in points[:: math.ceil(len(points) / 8)]],
        [(y(step * tick), words.rate(step * tick)) for tick in range(ticks + 1)],
    )


def matrix(pairs: Sequence[Pair]) -> Matrix | None:
    ranks = sorted({rank for pair in pairs for rank in (pair.source, pair.target)})
    if not ranks:
        return None
    block = math.ceil(len(ranks) / MAX_SIDE)
    index = {rank: position // block for position, rank in enumerate(ranks)}
    labels = [words.spans(ranks[start : start + block]) for start in range(0, len(ranks), block)]
    rows: list[list[Pair | None]] = [[None] * len(labels) for _ in labels]
    ordered = sorted(pairs, key=lambda pair: (_WORST_FIRST.index(pair.result), pair.bandwidth))
    for pair in reversed(ordered):
        rows[index[pair.source]][index[pair.target]] = pair
    troubled = [pair for pair in ordered if pair.result != "passed"]
    return Matrix(labels, rows, block, max(pair.bandwidth for pair in pairs) or 1, troubled)
