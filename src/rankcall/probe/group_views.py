"""Turns a reading of a rank's recorders into its view of each process group.

A reading is plain data, as `Recorder.read` makes it. `--keep_dumps` stores it, and a replay brings it here again.
"""

from __future__ import annotations

from typing import Any, Dict

from . import backends, flight_recorder
from .flight_recorder import Entry

Data = Dict[str, Any]

MAX_RANKS_WITH_HISTORY = 512  # In a larger job the histories would be most of a snapshot.


def views(reading: Data) -> list[Data]:
    """One view, with the fields of `model.calls.GroupView`, for each of the reading's `groups` and in their order."""
    owned: dict[int, tuple[Data, list[Entry]]] = {}
    for recorder in reading["recorders"]:
        _share_out(reading, recorder, owned)
    return [_view(reading, index, owned) for index in range(len(reading["groups"]))]


def _share_out(reading: Data, recorder: Data, owned: dict[int, tuple[Data, list[Entry]]]) -> None:
    """Gives each entry to its group. A name recurs after `destroy_process_group`, and `pg_id` only grows."""
    entries = recorder["dump"].get("entries", ())
    by_id: dict[int, list[Entry]] = {}
    for entry in entries:
        by_id.setdefault(entry["pg_id"], []).append(entry)
    status = recorder["dump"].get("pg_status", {}).items()
    busy = {int(key) for key, of in status if of["last_enqueued_collective"] != of["last_completed_collective"]}
    # The ring may have lost an unfinished call, and at debug level DETAIL no entry has its group's name.
    recorder["lost"] = bool(busy - set(by_id))
    recorder["whole"] = not entries or entries[0]["record_id"] == 0
    recorder["retiring"] = flight_recorder.retires(entries)
    for pg_id, its in by_id.items():
        lives = [
            index
            for index, group in enumerate(reading["groups"])
            if (group["name"], group["backend"]) == (its[0]["process_group"][0], recorder["backend"])
            and not group["forming"]
            and group["floors"].get(recorder["key"], -1) < pg_id
        ]
        if lives:
            owned[lives[-1]] = (recorder, its)
        else:
            recorder["lost"] = True


def _view(reading: Data, index: int, owned: dict[int, tuple[Data, list[Entry]]]) -> Data:
    group = reading["groups"][index]
    view = {key: group[key] for key in ("name", "backend", "life", "purpose", "members", "forming", "closed")}
    view.update(closing=group["closing"], timeout=group["timeout"], issued=None, calls=[], traffic=group["traffic"])
    if group["forming"] or group["transfers"] is None or _is_numbered_by_chance(reading, index, owned):
        return view
    view.update(_recorded(reading, group, *owned[index]) if index in owned else _unrecorded(reading, group))
    return {**view, "calls": [*view["calls"], *group["transfers"]]}


def _is_numbered_by_chance(reading: Data, index: int, owned: dict[int, tuple[Data, list[Entry]]]) -> bool:
    """torch's common hook has one counter for all backends of a group, which two threads then take turns at."""
    key = (reading["groups"][index]["name"], reading["groups"][index]["life"])
    halves = [its for at, its in owned.items() if (reading["groups"][at]["name"], reading["groups"][at]["life"]) == key]
    hooked = [entries for recorder, entries in halves if recorder["hooked"]]
    return len(hooked) > 1 and any(flight_recorder.is_background(one, reading["main"]) for of in hooked for one in of)


def _recorded(reading: Data, group: Data, recorder: Data, entries: list[Entry]) -> Data:
    backend, members, folder = backends.of(group["backend"]), group["ranks"], reading["folder"]
    issued = max(map(flight_recorder.number_of, entries))
    if backend.wraps_transfers:
        entries = [entry for entry in entries if not entry.get("is_p2p")]
    elif backend.on_gpus and not recorder["hooked"]:
        issued = max(issued, group["counted"] or 0)
        # What a graph has captured never completes, and torch.cuda.graph first waits for all that came before.
        entries = [entry for entry in entries if entry["time_created_ns"] > reading["captured_at"]]
    last = [list(place) for entry in entries[-1:] for place in flight_recorder.place_of(entry)[:1]]
    issuing = any(place in reading["inside"] for place in last)
    retiring = recorder["retiring"] or recorder["hooked"] or not backend.on_gpus
    calls = flight_recorder.settle(entries, retiring, backend.on_gpus, issuing)
    found = {"issued": issued, "calls": flight_recorder.recent(calls, members, reading["main"], folder)}
    found["overdue"] = flight_recorder.overdue(calls, reading["at"])
    if not backend.wraps_transfers and recorder["whole"] and not reading["captured_at"]:
        found.update(traffic=flight_recorder.traffic(calls, members), traffic_known=True)
    if reading["world"] <= MAX_RANKS_WITH_HISTORY:
        found["history"] = flight_recorder.history(calls, folder)
    return found


def _unrecorded(reading: Data, group: Data) -> Data:
    """A group without entries. That it has made no collective is believed only of a recorder that is known to work."""
    backend = backends.of(group["backend"])
    recorders = [recorder for recorder in reading["recorders"] if recorder["backend"] == backend.name]
    working = [recorder for recorder in recorders if recorder["dump"].get("entries")]
    counted, posted = group["counted"], group["posted"]
    if not recorders or any(recorder["lost"] for recorder in recorders):
        return {}
    if backend.on_gpus and not any(recorder["hooked"] for recorder in working):
        # NCCL connects the ranks before it writes a group's first entry, so only the stack shows that call.
        is_first = (counted or 0) <= 1 and not reading["captured_at"] and all(one["whole"] for one in recorders)
        if group["entering"] and is_first:
            return {"issued": 1, "calls": [{**group["entering"], "number": 1}]}
        return {"issued": counted} if working or counted == 0 else {}
    return {"issued": 0} if working or counted == posted else {}
