"""What has crossed between the ranks, by the Flight Recorder. It tells a forgotten reduction from a scheme by hand."""

from __future__ import annotations

import enum
import math
from typing import Any, Callable, Dict, List, Optional

# The entries of each backend's recorder; None if some of the rank's traffic leaves no entry.
Recorded = Callable[[], Optional[List[List[Dict[str, Any]]]]]


class Traffic(enum.IntEnum):
    """Each level includes those before it."""

    METRICS = 0  # Barriers, and collectives on a few numbers.
    REPLICATION = 1  # What DDP itself does: all_reduce and broadcast.
    SHARDING = 2  # What FSDP and ZeRO do: gathers and reduce_scatter.
    ANYTHING = 3  # Sends, all_to_all, or something that was not recorded.


def traffic_since(recorded: Recorded, since_ns: int, few: int) -> Traffic:
    """`few` is the largest number of elements that counts as metrics."""
    recorders = recorded()
    if recorders is None:
        return Traffic.ANYTHING
    level = Traffic.METRICS
    for entries in recorders:
        recent = [entry for entry in entries if entry["time_created_ns"] >= since_ns]
        if recent and len(recent) == len(entries) and recent[0]["record_id"] > 0:
            level = max(level, Traffic.REPLICATION)  # The ring has lost entries. Those that it kept show the routine.
        level = max([level, *(_level(entry, few) for entry in recent)])
    return level


def _level(entry: dict[str, Any], few: int) -> Traffic:
    name = entry["profiling_name"].partition(":")[2].replace("_", "")
    if "barrier" in name:
        return Traffic.METRICS
    if not any(word in name for word in ("reduce", "broadcast", "gather")):
        return Traffic.ANYTHING
    if sum(map(math.prod, entry["input_sizes"])) <= few:
        return Traffic.METRICS
    return Traffic.REPLICATION if "allreduce" in name or "broadcast" in name else Traffic.SHARDING
