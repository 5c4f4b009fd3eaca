"""Which threads of a rank take part in its communication, or may yet, and where each stands."""

from __future__ import annotations

import re
import sys
import threading
from types import FrameType
from typing import Any

from . import handlers, stacks

MAX_THREADS = 32  # Free threads come first among those kept, since one of them is enough to rule out a deadlock.

# Progress bars, trackers, loaders, downloads and compilers. Their threads never call torch.distributed.
_SILENT = re.compile(
    r"-packages/(?:tqdm|rich|wandb|sentry_sdk|tensorboardX?|mlflow|comet_ml|clearml|neptune|aim|swanlab|trackio|posthog"
    r"|opentelemetry|huggingface_hub|datasets|fsspec|pyarrow|multiprocess|joblib|grpc|apscheduler|codecarbon|loguru"
    r"|debugpy|torchdata|torch/(?:utils/(?:data|tensorboard)|_inductor))/"
    r"|/lib(?:64)?/python\d[\d.]*t?/(?:multiprocessing/|logging/|concurrent/futures/process\.py)"
)


def is_waiting(talkers: set[int], unfinished: bool) -> bool:
    """Whether one of these threads stands inside torch.distributed. It runs at every sample."""
    for ident, frame in sys._current_frames().items():
        if ident in talkers:
            inside, _ = stacks.position(frame)
            if inside and inside != stacks.DESTROY and (unfinished or inside != "backward"):
                return True
    return False


def entered_a_call(talkers: set[int]) -> bool:
    """Whether one of these threads is in a call of torch.distributed in which the last sample did not find it.

    This shows progress where neither a recorder nor a counter does. A frame is marked through a flag that only matters
    while it is traced, because keeping the frame would keep its tensors alive.
    """
    entered = False
    for ident, innermost in sys._current_frames().items():
        frame = stacks.outermost_call(innermost) if ident in talkers else None
        if frame is not None and frame.f_trace is None and frame.f_trace_lines:
            frame.f_trace_lines, entered = False, True
    return entered


def thread_views(
    frames: dict[int, FrameType], main: int, talkers: set[int], transfers: dict[int, list[int]], on_cpus: bool
) -> list[dict[str, Any]]:
    """The main thread, and then each thread that has communicated or may yet."""
    known = {thread.ident: thread for thread in threading.enumerate()}
    others = []
    for ident, frame in frames.items():
        if ident != main and not stacks.is_idle_worker(frame) and (ident in talkers or not _is_silent(frame)):
            name = known[ident].name if ident in known else "a native thread"
            others.append(_thread_view(name, frame, transfers, on_cpus))
    others.sort(key=lambda thread: bool(thread["inside"]))
    first = _thread_view("main", frames[main], transfers, on_cpus) if main in frames else {"name": "main"}
    return [first, *others[:MAX_THREADS]]


def _is_silent(frame: FrameType) -> bool:
    files = [outer.f_code.co_filename for outer in stacks.chain(frame)]
    if stacks.position(frame)[0] or any(map(stacks.is_own, files)):
        return False
    # An event loop of a library, such as fsspec's, shows only the standard library's frames.
    is_loop = any(file.endswith("asyncio/base_events.py") for file in files)
    return is_loop or any(map(_SILENT.search, files))


def _thread_view(name: str, frame: FrameType, transfers: dict[int, list[int]], on_cpus: bool) -> dict[str, Any]:
    inside, blocked = stacks.position(frame)
    given = frame.f_locals if stacks.is_our_wait(frame) else {}
    transfer = transfers.get(id(given.get("self")))
    timed = bool(given.get("arguments") or given.get("keywords"))
    if timed:  # A wait with a timeout ends by itself.
        inside, blocked = "timed wait", False
    elif given and on_cpus and given["self"].is_completed():  # On NCCL that question would go to CUDA.
        inside, blocked = "", False  # The thread only needs its turn to run.
    frames = stacks.chain(frame)
    catches = handlers.would_catch(outer for outer in frames if stacks.is_own(outer.f_code.co_filename))
    view = {"name": name, "stack": stacks.describe(frames), "inside": inside, "blocked": blocked}
    return {**view, "transfer": transfer, "timed": timed, "catches": catches}


def handled_error(main: int) -> BaseException | None:
    """The exception that the main thread is handling, as in a `finally` block that calls a collective."""
    handled: dict[int, object] = getattr(sys, "_current_exceptions", dict)()  # From 3.10; triples until 3.12.
    found = handled.get(main)
    error = found[1] if isinstance(found, tuple) else found
    return error if isinstance(error, Exception) else None
