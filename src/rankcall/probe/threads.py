"""Which threads of a rank take part in its communication, and where each stands."""

from __future__ import annotations

import sys
import threading
from types import FrameType
from typing import Any

from . import stacks

MAX_THREADS = 32  # Free threads come first among those kept, since one of them is enough to rule out a deadlock.


def is_waiting(talkers: set[int], unfinished: bool) -> bool:
    """Whether one of these threads stands inside torch.distributed. It runs at every pulse."""
    for ident, frame in sys._current_frames().items():
        if ident in talkers:
            inside, _ = stacks.position(frame)
            if inside and (unfinished or inside != "backward"):
                return True
    return False


def thread_views(
    frames: dict[int, FrameType], main: int, talkers: set[int], transfers: dict[int, list[int]], on_gloo: bool
) -> list[dict[str, Any]]:
    """The main thread, and then each thread that has communicated or may be about to."""
    known = {thread.ident: thread for thread in threading.enumerate()}
    others = []
    for ident, frame in frames.items():
        if ident == main or stacks.is_idle_worker(frame):
            continue
        thread = known.get(ident)
        joined = thread is not None and not thread.daemon
        talks = ident in talkers or stacks.position(frame)[0] or stacks.mentions_communication(stacks.chain(frame))
        if talks or joined:
            others.append(_thread_view(thread.name if thread else "a native thread", frame, transfers, on_gloo))
    others.sort(key=lambda thread: bool(thread["inside"]))
    first = _thread_view("main", frames[main], transfers, on_gloo) if main in frames else {"name": "main"}
    return [first, *others[:MAX_THREADS]]


def _thread_view(name: str, frame: FrameType, transfers: dict[int, list[int]], on_gloo: bool) -> dict[str, Any]:
    inside, blocked = stacks.position(frame)
    given = frame.f_locals if stacks.is_our_wait(frame) else {}
    transfer = transfers.get(id(given.get("self")))
    if given.get("arguments") or given.get("keywords"):  # A wait with a timeout ends by itself.
        inside, blocked = "timed wait", False
    elif given and on_gloo and given["self"].is_completed():  # On NCCL that question would go to CUDA.
        inside, blocked = "", False  # The thread only needs its turn to run.
    stack = stacks.describe(stacks.chain(frame))
    return {"name": name, "stack": stack, "inside": inside, "blocked": blocked, "transfer": transfer}


def handled_error(main: int) -> BaseException | None:
    """The exception that the main thread is handling, as in a `finally` block that calls a collective."""
    handled: dict[int, object] = getattr(sys, "_current_exceptions", dict)()  # From 3.10; triples until 3.12.
    found = handled.get(main)
    error = found[1] if isinstance(found, tuple) else found
    return error if isinstance(error, Exception) else None
