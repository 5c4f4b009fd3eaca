"""Reads a Flight Recorder dump, as `_dump_nccl_trace`, `_dump_fr_trace` and their JSON twins write it."""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

import msgspec
from msgspec import Meta, structs

from rankcall.logs.parse import safe_pickle
from rankcall.model import backends
from rankcall.model.calls import GroupView, with_source
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal
from rankcall.model.ranks import RankView
from rankcall.probe import flight_recorder, group_views

LARGEST = 64 * 1024 * 1024  # Bytes, after gzip.
MAX_ENTRIES = 100_000  # The newest are read.
MAX_GROUPS = 256

_JSON_START = re.compile(rb'\s*\{\s*"(?:comm_lib_version|entries|nccl_comm_state|nccl_version|pg_config|version)"')
_RANK_IN_NAME = re.compile(r"(\d{1,6})(?:\.(?:json|pkl|pickle|dump))?(?:\.gz)?$")


_Text = Annotated[str, Meta(max_length=4096)]
_Count = Annotated[int, Meta(ge=-1, le=2**62)]
_Sizes = list[Annotated[list[_Count], Meta(max_length=64)]]


class _Frame(TypedDict):
    filename: _Text
    line: _Count
    name: _Text


class _Required(TypedDict):
    process_group: tuple[_Text, _Text]
    profiling_name: _Text


class _Entry(_Required, total=False):
    """The fields that the parser reads. A dump is anyone's file, so each is checked first."""

    pg_id: _Count
    collective_seq_id: _Count
    seq_id: _Count  # torch 2.3 had one counter.
    p2p_seq_id: _Count
    is_p2p: bool
    input_sizes: _Sizes
    output_sizes: _Sizes
    input_dtypes: list[_Text]
    output_dtypes: list[_Text]
    state: _Text
    retired: bool
    time_created_ns: int
    time_discovered_completed_ns: int | None
    frames: list[_Frame]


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
    every: list[Any] = msgspec.convert(dump.get("entries", [])[-MAX_ENTRIES:], list[_Entry])
    by_group: dict[tuple[str, str], list[flight_recorder.Entry]] = defaultdict(list)
    for entry in every:
        entry["collective_seq_id"] = entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"]
        entries = by_group[entry["process_group"][0], backends.of(entry["profiling_name"].partition(":")[0]).name]
        # A group that was destroyed and made again has its old name and a new pg_id.
        if entries and entries[-1].get("pg_id") != entry.get("pg_id"):
            entries.clear()
        entries.append(entry)
    retiring, configs = flight_recorder.retires(every), dump.get("pg_config", {})
    views = [
        _group(name, backends.of(backend), entries, retiring, configs.get(name, {}).get("ranks", ""))
        for (name, backend), entries in list(by_group.items())[:MAX_GROUPS]
    ]
    return msgspec.json.decode(msgspec.json.encode(views), type=list[GroupView])


def _group(
    name: str, backend: backends.Backend, entries: Sequence[flight_recorder.Entry], retiring: bool, listed: str
) -> dict[str, Any]:
    # Gloo overwrites its one list of members with each new group's.
    members = [int(rank) for rank in re.findall(r"\d{1,6}", listed[:1_000_000])] if backend.on_gpus else []
    calls = flight_recorder.settle(entries, retiring or not backend.on_gpus, backend.on_gpus)
    return {
        "name": name,
        "backend": backend.name,
        "purpose": entries[-1]["process_group"][1],
        "members": flight_recorder.runs(members),
        "issued": flight_recorder.number_of(entries[-1]),
        "calls": flight_recorder.recent(calls, members),
        "history": flight_recorder.history(calls),
    }


def reread(view: RankView, run_folders: Sequence[Path]) -> RankView:
    """A recorded view, with its groups parsed afresh from the raw dump that `--keep_dumps` has kept of it, if any."""
    name = Path(view.dump).name
    paths = (own / "dumps" / name for folder in run_folders for own in folder.glob("nodes/*")) if name else ()
    if not (path := next((path for path in paths if path.is_file()), None)):
        return view
    try:
        with gzip.open(path) as file:
            fresh = msgspec.convert(group_views.views(msgspec.json.decode(file.read(LARGEST))), list[GroupView])
        # The agent has added to each group's `life`, and a line of source to each frame.
        groups = [structs.replace(new, life=old.life) for new, old in zip(fresh, view.groups, strict=True)]
    except (OSError, EOFError, zlib.error, TypeError, LookupError, ValueError, AttributeError) as error:
        fix = "Remove that file: the replay then uses what the probe made of it during the run."
        raise Refusal(Finding(code=Code.CONFIG_INVALID, summary=f"{path} cannot be read: {error}", fix=fix)) from None
    frames = (frame for group in view.groups for call in group.calls for frame in call.stack)
    sites = (frame for group in view.groups if group.history for stack in group.history.stacks for frame in stack)
    texts = {(frame.file, frame.line): frame.text for frame in [*frames, *sites]}
    return structs.replace(view, groups=with_source(groups, lambda file, line: texts.get((file, line), "")))
