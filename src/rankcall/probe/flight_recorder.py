"""Turns one group's Flight Recorder entries into calls. The probe, a replay and `explain` on dumps all use it.

It is pure, and needs no torch. The calls have the fields of `model.calls.Call`.
"""

from __future__ import annotations

import re
from typing import Any, Dict, NamedTuple, Sequence

from . import stacks

Entry = Dict[str, Any]

MAX_FINISHED = 8  # Calls kept of each group.
WITH_STACKS = 3  # Of those. A collective of objects is two calls, and the other ranks may be in the next.
MAX_UNFINISHED = 8  # The oldest, and the newest. On a GPU the CPU may be hundreds of calls ahead. As in the model.
MAX_HISTORY = 2000  # Collectives, of so many distinct forms, issued from so many distinct stacks.
MAX_FORMS = 200
MAX_SITES = 24
FIRST_FORM = 0x100  # As in the model: form N is written as this character plus N.

_TRANSFER = re.compile(r"(send|recv) \d{1,7}(?:->|<-)(\d{1,7})?")
# ProcessGroupNCCL::endCoalescing. An uneven all_gather is a batch of broadcasts, closed by ALLGATHER_coalesced.
_CLOSING = re.compile(r"(?:[A-Z_]+_)?coalesced")


class Settled(NamedTuple):
    entry: Entry
    done: bool
    number: int  # 0 for a send or recv.


def op_of(entry: Entry) -> str:
    return str(entry["profiling_name"]).partition(":")[2]


def number_of(entry: Entry) -> int:
    return int(entry["collective_seq_id"])


def place_of(entry: Entry) -> list[tuple[str, int, str]]:
    return [(frame["filename"], frame["line"], frame["name"]) for frame in entry.get("frames") or ()]


def retires(entries: Sequence[Entry]) -> bool:
    """Whether a recorder's entries are being retired. Under TORCH_NCCL_BLOCKING_WAIT no thread does that."""
    return any(entry.get("retired") for entry in entries)


def settle(entries: Sequence[Entry], retiring: bool, in_order: bool, issuing: bool | None = None) -> list[Settled]:
    """Each call of one group, oldest first, and whether it has finished.

    `in_order` says that the backend finishes collectives in the order in which they were issued. `issuing` says
    whether a thread is still inside the call that wrote the last entry; a dump does not tell.

    An entry is written before its call is enqueued, and reads "completed" until then, or for good if it is dumped in
    that time. So where entries are retired, only that counts.
    """
    if retiring:
        done = [bool(entry.get("retired")) for entry in entries]
    else:
        done = [_completed_before(entry, after) for entry, after in zip(entries, entries[1:])]
        done += [entry.get("state") == "completed" and not issuing for entry in entries[-1:]]
    calls = _fold_batches(entries, done)
    if in_order:
        firm = calls if retiring or issuing is not None else calls[:-1]
        latest = max((call.number for call in firm if call.done), default=0)
        calls = [call._replace(done=True) if not call.done and 0 < call.number < latest else call for call in calls]
    return calls


def _completed_before(entry: Entry, after: Entry) -> bool:
    """Whether the entry was found complete once the next one existed, by when its own call had been enqueued."""
    found_at = entry.get("time_discovered_completed_ns")
    return entry.get("state") == "completed" and (not found_at or found_at > after.get("time_created_ns", 0))


def _fold_batches(entries: Sequence[Entry], finished: Sequence[bool]) -> list[Settled]:
    """NCCL writes the parts of a batch as entries that never complete, and then a closing one that does.

    The parts of a batch of sends and recvs are kept, for their peers. Its closing entry has the number of the
    collective before it.
    """
    calls: list[Settled] = []
    for entry, done in zip(entries, finished):
        if not _closes_batch(entry):
            calls.append(Settled(entry, done, 0 if entry.get("is_p2p") else number_of(entry)))
            continue
        parts: list[Entry] = []
        while calls and not calls[-1].done and _is_part(calls[-1].entry, entry, parts):
            parts.append(calls.pop().entry)
        if parts and parts[0].get("is_p2p"):
            calls.extend(Settled(part, done, 0) for part in reversed(parts))
        else:
            calls.append(Settled(entry, done, number_of(entry) if parts or op_of(entry) != "coalesced" else 0))
    return calls


def _closes_batch(entry: Entry) -> bool:
    return entry["profiling_name"].endswith("coalesced") and _CLOSING.fullmatch(op_of(entry)) is not None


def _is_part(entry: Entry, closing: Entry, later: Sequence[Entry]) -> bool:
    same_kind = not later or bool(entry.get("is_p2p")) == bool(later[0].get("is_p2p"))
    same_batch = not entry.get("is_p2p") or not later or entry.get("p2p_seq_id") == later[0].get("p2p_seq_id")
    return same_kind and same_batch and number_of(entry) == number_of(closing) and not _closes_batch(entry)


def overdue(calls: Sequence[Settled], now_ns: int) -> float:
    """The timeout, in seconds, of an unfinished call that has run past it. 0 if there is none."""
    unfinished = (call.entry for call in calls if not call.done)
    late = (entry for entry in unfinished if (now_ns - entry["time_created_ns"]) / 1e6 >= entry["timeout_ms"])
    return max((float(entry["timeout_ms"]) / 1000 for entry in late), default=0.0)


def recent(calls: Sequence[Settled], members: Sequence[int], main: int = 0, folder: str = "") -> list[dict[str, Any]]:
    """The calls worth sending, oldest first. `main` is the main thread's id, and `folder` where the rank started."""
    finished = [index for index, call in enumerate(calls) if call.done]
    unfinished = [index for index, call in enumerate(calls) if not call.done]
    with_stack = {*finished[-WITH_STACKS:], *unfinished[: MAX_UNFINISHED - 1], *unfinished[-1:]}
    described = []
    for index in sorted(with_stack.union(finished[-MAX_FINISHED:])):
        entry, done, number = calls[index]
        op, inputs, outputs, dtype = _form(entry)
        call = {"op": op, "number": number, "done": done, "inputs": inputs, "outputs": outputs, "dtype": dtype}
        call.update(_transfer(entry, members), started=not done and entry.get("state") == "started")
        if index in with_stack:
            call["stack"] = stacks.shorten(place_of(entry), folder)
        described.append({**call, "background": bool(main) and is_background(entry, main)})
    return described


def is_background(entry: Entry, main: int) -> bool:
    """Whether a thread of the script's issued it. torch's own threads, such as autograd's, work for the main one."""
    thread = int(entry.get("thread_id") or main)
    return thread != main and any(frame["name"] == "_bootstrap_inner" for frame in (entry.get("frames") or ())[-2:])


def traffic(calls: Sequence[Settled], members: Sequence[int]) -> list[list[Any]]:
    """The finished sends to each peer, and recvs from it."""
    counts: dict[int | None, list[int]] = {}
    for call in calls:
        transfer = _transfer(call.entry, members) if call.done and not call.number else {}
        if transfer:
            counts.setdefault(transfer["peer"], [0, 0])[transfer["op"] == "recv"] += 1
    return [[peer, 0, *both] for peer, both in counts.items()]


def history(calls: Sequence[Settled], folder: str = "") -> dict[str, Any] | None:
    """The group's collectives as one character each, with the distinct forms and stacks that these stand for."""
    collectives = [call for call in calls if call.number]
    if not collectives:
        return None
    last = collectives[-1].number
    first = max(min(call.number for call in collectives), last - MAX_HISTORY + 1)
    order = [" "] * (last - first + 1)
    sites: dict[object, int] = {}
    forms: dict[object, int] = {}
    site_stacks = []
    seen = set()
    for entry, _, number in reversed(collectives):
        if not first <= number <= last:
            continue
        if number in seen or _closes_batch(entry):  # A batch, whose parts differ between the ranks by design.
            order[number - first] = " "
            continue
        seen.add(number)
        site = tuple([frame["line"] for frame in entry.get("frames") or ()])
        if site not in sites and len(sites) < MAX_SITES:
            sites[site] = len(sites)
            site_stacks.append(stacks.outline(place_of(entry), folder))
        form = (*_form(entry), sites.get(site))
        if form in forms or len(forms) < MAX_FORMS:
            order[number - first] = chr(FIRST_FORM + forms.setdefault(form, len(forms)))
    return {"first": first, "order": "".join(order), "forms": list(forms), "stacks": site_stacks}


def _form(entry: Entry) -> tuple[str, Any, Any, str]:
    dtypes = entry.get("input_dtypes") or entry.get("output_dtypes") or [""]
    return op_of(entry), _shapes(entry.get("input_sizes") or ()), _shapes(entry.get("output_sizes") or ()), dtypes[0]


def _transfer(entry: Entry, members: Sequence[int]) -> dict[str, Any]:
    found = _TRANSFER.match(op_of(entry))
    if not found:
        return {}
    peer = int(found[2]) if found[2] else len(members)
    return {"op": found[1], "number": 0, "peer": members[peer] if peer < len(members) else None}


def _shapes(shapes: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    """Many tensors stand as one of the same total size."""
    if len(shapes) <= 4:
        return tuple(map(tuple, shapes))
    total = 0
    for shape in shapes:
        elements = 1
        for size in shape:
            elements *= size
        total += elements
    return ((total,),)


def runs(members: Sequence[int]) -> list[list[int]]:
    """A group's members as arguments of `range`."""
    found: list[list[int]] = []
    for rank in sorted(members):
        if found and found[-1][1] - found[-1][0] == 1 and rank >= found[-1][1]:
            found[-1][1:] = [rank + 1, rank - found[-1][0]]
        elif found and rank == found[-1][1] - 1 + found[-1][2]:
            found[-1][1] = rank + 1
        else:
            found.append([rank, rank + 1, 1])
    return found
