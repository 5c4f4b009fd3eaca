"""Turns Flight Recorder entries into the calls that the agent reads. Pure: it needs no torch."""

from __future__ import annotations

import re
from typing import Any, Sequence

from . import stacks

HISTORY = 8  # Finished calls kept of each group.
WITH_STACKS = 3  # Of those. A collective of objects is two calls, and the other ranks may be in the next.
MAX_UNFINISHED = 8  # Unfinished ones: the oldest, and the newest. On NCCL the CPU may be hundreds of calls ahead.

_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
# ProcessGroupNCCL::endCoalescing. An uneven all_gather is a batch of broadcasts, closed by ALLGATHER_coalesced.
_CLOSING = re.compile(r"(?:[A-Z_]+_)?coalesced")


def op_of(entry: dict[str, Any]) -> str:
    return str(entry["profiling_name"]).partition(":")[2]


def is_done(entry: dict[str, Any]) -> bool:
    # On Gloo `state` stays "scheduled" for ever. On NCCL `retired` follows it by up to 100 ms.
    return bool(entry.get("retired")) or entry.get("state") == "completed"


def number_of(entry: dict[str, Any]) -> int:
    return int(entry["collective_seq_id"])


def closes_batch(entry: dict[str, Any]) -> bool:
    return entry["profiling_name"].endswith("coalesced") and _CLOSING.fullmatch(op_of(entry)) is not None


def overdue(entries: Sequence[dict[str, Any]], now_ns: int) -> int:
    """The timeout, in ms, of one group's unfinished call that has run past it. 0 if there is none."""
    unfinished = (entry for entry, done, _ in _settle(entries) if not done)
    late = (entry for entry in unfinished if (now_ns - entry["time_created_ns"]) / 1e6 >= entry["timeout_ms"])
    return max((int(entry["timeout_ms"]) for entry in late), default=0)


def calls(entries: Sequence[dict[str, Any]], members: Sequence[int]) -> list[dict[str, Any]]:
    """The calls worth sending, from one group's entries, oldest first."""
    states = _settle(entries)
    finished = [index for index, (_, done, _) in enumerate(states) if done]
    unfinished = [index for index, (_, done, _) in enumerate(states) if not done]
    shown = {*finished[-WITH_STACKS:], *unfinished[: MAX_UNFINISHED - 1], *unfinished[-1:]}
    return [_call(*states[index], members, index in shown) for index in sorted(shown.union(finished[-HISTORY:]))]


def _settle(entries: Sequence[dict[str, Any]]) -> list[tuple[dict[str, Any], bool, int]]:
    """Each call's entry, whether it is done, and its number.

    NCCL writes the parts of a batch as entries that never complete, and then a closing one that does. The parts of
    a batch of sends and recvs are kept for their peers; its closing entry has the number of the collective before it.
    """
    states: list[tuple[dict[str, Any], bool, int]] = []
    for entry in entries:
        done = is_done(entry)
        if not closes_batch(entry):
            states.append((entry, done, 0 if entry.get("is_p2p") else number_of(entry)))
            continue
        parts: list[dict[str, Any]] = []
        while states and not states[-1][1] and _is_part(states[-1][0], entry, parts):
            parts.append(states.pop()[0])
        if parts and parts[0].get("is_p2p"):
            states.extend((part, done, 0) for part in reversed(parts))
        else:
            is_collective = parts or op_of(entry) != "coalesced"
            states.append((entry, done, number_of(entry) if is_collective else 0))
    return states


def _is_part(entry: dict[str, Any], closing: dict[str, Any], later: Sequence[dict[str, Any]]) -> bool:
    same_kind = not later or bool(entry.get("is_p2p")) == bool(later[0].get("is_p2p"))
    same_batch = not entry.get("is_p2p") or not later or entry.get("p2p_seq_id") == later[0].get("p2p_seq_id")
    return same_kind and same_batch and number_of(entry) == number_of(closing) and not closes_batch(entry)


def _call(entry: dict[str, Any], done: bool, number: int, members: Sequence[int], shown: bool) -> dict[str, Any]:
    call = {
        "op": op_of(entry),
        "number": number,
        "done": done,
        "inputs": _shapes(entry.get("input_sizes") or []),
        "outputs": _shapes(entry.get("output_sizes") or []),
        "dtype": [*(entry.get("input_dtypes") or []), *(entry.get("output_dtypes") or []), ""][0],
    }
    transfer = _TRANSFER.match(op_of(entry))
    if transfer:
        peer = int(transfer.group(2))
        call.update(op=transfer.group(1), number=0, peer=members[peer] if peer < len(members) else None)
    if shown:
        frames = entry.get("frames") or []
        call["stack"] = stacks.shorten([(frame["filename"], frame["line"], frame["name"]) for frame in frames])
    return call


def _shapes(shapes: Sequence[Sequence[int]]) -> list[list[int]]:
    """Many tensors stand as one of the same total size."""
    if len(shapes) <= 4:
        return [list(shape) for shape in shapes]
    total = 0
    for shape in shapes:
        elements = 1
        for size in shape:
            elements *= size
        total += elements
    return [[total]]
