"""Reads a Flight Recorder dump, as `_dump_nccl_trace`, `_dump_fr_trace` and their JSON twins write it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from rankcall.logs.parse import safe_pickle
from rankcall.model.calls import Call, Frame, GroupView, Members, Shapes

LARGEST = 64 * 1024 * 1024  # Bytes, after gzip.
MAX_ENTRIES = 100_000  # The newest are read.
MAX_GROUPS = 256
CALLS_KEPT = 24  # For each group: so many done calls, and so many that are not.
DEEPEST_STACK = 64
MAX_TENSORS = 64

_JSON_START = re.compile(rb'\s*\{\s*"(?:comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|version)"')
_RANK_IN_NAME = re.compile(r"(\d{1,6})(?:\.(?:json|pkl|pickle|dump))?(?:\.gz)?$")
_TRANSFER = re.compile(r"(?:send|recv) \d{1,6}(?:->|<-)(\d{1,6})")


class BadDump(ValueError):
    pass


def is_pickle(start: bytes) -> bool:
    return start[:1] == b"\x80" and start[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05")


def is_json_dump(start: bytes) -> bool:
    return bool(_JSON_START.match(start)) and (b'"pg_config"' in start or b'"collective_seq_id"' in start)


def rank_in_name(name: str) -> int | None:
    """A dump does not say whose it is. torch ends its file name with the rank."""
    found = _RANK_IN_NAME.search(name)
    return int(found[1]) if found else None


def groups(data: bytes) -> list[GroupView]:
    if len(data) > LARGEST:
        raise BadDump(f"it is larger than {LARGEST >> 20} MB")
    try:
        dump = safe_pickle.loads(data) if is_pickle(data) else msgspec.json.decode(data)
    except (ValueError, RecursionError) as error:
        raise BadDump(str(error)) from None
    if not isinstance(dump, dict) or not ("entries" in dump or "pg_config" in dump):
        raise BadDump("it has no entries")
    try:
        return _groups(dump)
    except (TypeError, LookupError, ValueError, AttributeError):
        raise BadDump("its entries are not those that torch writes") from None


def _groups(dump: dict[str, Any]) -> list[GroupView]:
    by_group: dict[tuple[str, str], list[dict[str, Any]]] = defaultdict(list)
    for entry in dump.get("entries", [])[-MAX_ENTRIES:]:
        entries = by_group[_text(entry["process_group"][0]), _text(entry["profiling_name"]).partition(":")[0]]
        # A group that was destroyed and made again has its old name and a new pg_id.
        if entries and _number(entries[-1].get("pg_id", 0)) != _number(entry.get("pg_id", 0)):
            entries.clear()
        entries.append(entry)
    configs = dump.get("pg_config", {})
    return [
        _group(name, backend, entries, configs.get(name, {}) if backend != "gloo" else {})  # Gloo's is overwritten.
        for (name, backend), entries in list(by_group.items())[:MAX_GROUPS]
    ]


def _group(name: str, backend: str, entries: Sequence[dict[str, Any]], config: dict[str, Any]) -> GroupView:
    listed = config.get("ranks", "")
    ranks = [int(rank) for rank in re.findall(r"\d{1,6}", listed[:1_000_000])] if isinstance(listed, str) else []
    # NCCL completes only the closing entry of a coalesced batch, so what precedes a finished entry is finished too.
    finished = [index for index, entry in enumerate(entries) if _is_done(entry)]
    settled = finished[-1] + 1 if finished else 0
    start = max(0, settled - CALLS_KEPT)
    calls = [
        _call(entry, _is_done(entry) or (backend != "gloo" and index < settled), ranks)
        for index, entry in enumerate(entries[start : settled + CALLS_KEPT], start)
    ]
    return GroupView(
        name=name,
        backend=backend,
        purpose=_text(entries[-1]["process_group"][1]),
        members=_runs(ranks),
        issued=_sequence(entries[-1]),
        calls=calls,
    )


def _is_done(entry: dict[str, Any]) -> bool:
    return entry.get("retired") is True or entry.get("state") == "completed"


def _sequence(entry: dict[str, Any]) -> int:
    return _number(entry.get("collective_seq_id", entry.get("seq_id")))  # torch 2.3 had one counter.


def _call(entry: dict[str, Any], done: bool, ranks: Sequence[int]) -> Call:
    op = _text(entry["profiling_name"]).partition(":")[2]
    transfer = _TRANSFER.match(op)
    peer = int(transfer[1]) if transfer else None
    return Call(
        op=op.partition(" ")[0],
        number=0 if transfer or entry.get("is_p2p") else _sequence(entry),
        done=done,
        inputs=_shapes(entry.get("input_sizes", [])),
        outputs=_shapes(entry.get("output_sizes", [])),
        dtype=_text(next(iter(entry.get("input_dtypes") or entry.get("output_dtypes") or []), "")),
        peer=ranks[peer] if peer is not None and peer < len(ranks) else None,
        stack=tuple(
            Frame(_text(frame["filename"]), _number(frame["line"]), _text(frame["name"]))
            for frame in entry.get("frames", [])[:DEEPEST_STACK]
        ),
    )


def _shapes(sizes: Sequence[Sequence[object]]) -> Shapes:
    return tuple(tuple(map(_number, shape[:16])) for shape in sizes[:MAX_TENSORS])


def _runs(ranks: Sequence[int]) -> Members:
    runs: list[tuple[int, int, int]] = []
    for rank in ranks:
        runs.append((runs.pop()[0] if runs and runs[-1][1] == rank else rank, rank + 1, 1))
    return tuple(runs)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value[:500].encode(errors="replace").decode()


def _number(value: object) -> int:
    if not isinstance(value, int) or abs(value) >= 2**63:
        raise TypeError
    return value
