"""What `rankcall test` measured, as text."""

from rankcall.model import words
from rankcall.model.measurements import Measurements, Pair
from rankcall.report.checks import aligned

LARGEST_MATRIX = 16
BAR = 24


def progress(stage: str, done: int, total: int) -> str:
    """A line that overwrites the last one. It leaves the cursor at its start, for whatever is printed next."""
    filled = BAR * done // total
    return f"\x1b[K[{'#' * filled:<{BAR}}] {done}/{total} {stage}\r"


def summary(measured: Measurements, passed: bool) -> str:
    stages = [(s.name, s.result, f"{s.seconds:.2f} s" if s.seconds else "", s.reason) for s in measured.stages]
    blocks = [aligned([("stage", "result", "time", "detail"), *stages])]
    if sweep := measured.sweep:
        rows = [
            (words.size(p.bytes), f"{p.seconds * 1e6:,.0f}", _giga(p.algorithm_bandwidth), _giga(p.bus_bandwidth))
            for p in sweep
        ]
        blocks.append(aligned([(measured.collective, "time (us)", "algbw (GB/s)", "busbw (GB/s)"), *rows]))
        peak = max(point.bus_bandwidth for point in sweep)
        blocks.append(f"latency {sweep[0].seconds * 1e6:,.0f} us, peak bus bandwidth {_giga(peak)} GB/s\n")
    ranks = sorted({rank for pair in measured.pairs for rank in (pair.source, pair.target)})
    if 0 < len(ranks) <= LARGEST_MATRIX:
        cells = {(pair.source, pair.target): _cell(pair) for pair in measured.pairs}
        matrix = [(f"from rank {source}", *(cells.get((source, target), "-") for target in ranks)) for source in ranks]
        blocks.append(aligned([("GB/s", *(f"to {rank}" for rank in ranks)), *matrix]))
    blocks += [f"with {way.setting}: {'passed' if way.worked else 'failed'}\n" for way in measured.workarounds]
    devices = words.counted(measured.devices, "GPU") if measured.devices else "no GPU"
    size = f"{words.counted(measured.ranks, 'rank')}, {words.counted(measured.nodes, 'node')}, {devices}"
    backend = f" ({measured.backend})" if measured.backend else ""
    return "\n".join([*blocks, f"test {'passed' if passed else 'FAILED'}: {size}{backend}\n"])


def _giga(bytes_a_second: float) -> str:
    return f"{bytes_a_second / 1e9:.3f}"


def _cell(pair: Pair) -> str:
    return {"passed": _giga(pair.bandwidth), "slow": f"{_giga(pair.bandwidth)} slow"}.get(pair.result, pair.result)
