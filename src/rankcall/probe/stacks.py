"""Reads Python stacks: where a thread is, whether it waits there, and what the frames on the way can tell."""

from __future__ import annotations

import functools
import os
import re
import sys
import traceback
import zlib
from types import FrameType
from typing import Any, Iterable, Iterator, Sequence

DEEPEST = 48  # Frames kept of one stack.
INNERMOST = 8  # Of which this many are kept whatever they are.
LONGEST_MESSAGE = 4000
DESTROY = "destroy_process_group"

_HERE = os.path.dirname(__file__) + os.sep
_LIBRARY = re.compile(r"/(?:site|dist)-packages/([^/]+)|/lib(?:64)?/python\d[\d.]*t?/(?!(?:site|dist)-)|^<frozen")
_C10D = "torch/distributed/distributed_c10d.py"
_DDP = "torch/nn/parallel/distributed.py"
# Files whose frame is the innermost while a thread waits in C++ for other ranks, or only may be waiting there.
_WAITS = (_C10D, "torch/distributed/rendezvous.py", "torch/distributed/utils.py", _DDP)
_MAY_WAIT = {
    "torch/autograd/graph.py": "backward",
    "torch/autograd/__init__.py": "backward",
    "torch/futures/__init__.py": "wait",
    "torch/distributed/_functional_collectives.py": "wait",
}
_PHASES = {
    **dict.fromkeys(["evaluate", "evaluation_loop", "predict"], "evaluation"),
    **dict.fromkeys(["_save_checkpoint", "save_model", "push_to_hub"], "saving"),
    "train": "training",
}
# The functions that issue one collective, which is named as the recorder would name it.
_COLLECTIVES = {
    **{name: name for name in ("all_reduce", "broadcast", "reduce", "gather", "scatter", "barrier", DESTROY)},
    **dict.fromkeys(["all_gather", "all_gather_into_tensor", "all_gather_single"], "all_gather"),
    **dict.fromkeys(["reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"], "reduce_scatter"),
    **dict.fromkeys(["all_to_all", "all_to_all_single"], "all_to_all"),
    "_verify_param_shape_across_processes": "all_gather",
}
# Libraries that take a lock by polling, and the attribute that holds its path.
_LOCKS = {"/filelock/": "lock_file", "/torch/utils/file_baton.py": "lock_file_path"}
# Python imports these when it starts a process that will import the script again.
_SPAWNERS = ("multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver")

started_in = ""  # The working folder, before the script can change it.


def chain(frame: FrameType | None) -> list[FrameType]:
    """A frame and its callers."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def describe(frames: Iterable[FrameType]) -> list[dict[str, Any]]:
    return shorten([(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name) for frame in frames])


def shorten(stack: Sequence[tuple[str, int, str]], folder: str | None = None) -> list[dict[str, Any]]:
    """Keeps the innermost frames, the user's own, and those through which a library was entered.

    A relative path is taken to be in `folder`, by default the one in which this process started.
    """
    stack = [place for place in stack if not place[0].startswith(_HERE)]
    owners = [_owner(file) for file, _, _ in stack]
    kept = [
        {"file": _absolute(file, started_in if folder is None else folder), "line": line, "function": function}
        for depth, (file, line, function) in enumerate(stack)
        if depth < INNERMOST
        or owners[depth] is None
        or owners[depth] != owners[depth - 1]  # The line at which one library called another.
        or owners[depth : depth + 3] != [owners[depth]] * 3  # Three, since decorators stand in front of a function.
        or file.endswith(_DDP)
    ]
    return kept[:DEEPEST]


def outline(stack: Sequence[tuple[str, int, str]], folder: str) -> list[dict[str, Any]]:
    """Just enough of a stack to name a call and its line: up to the user's second frame, without a library's middle."""
    frames = shorten(stack, folder)
    own = [depth for depth, frame in enumerate(frames) if is_own(frame["file"])]
    if not own:
        return frames
    near = {*range(own[0] - 3, own[0]), *own[:2]}
    # Where one library calls another, the inner one may be a callback that the user installed.
    near.update(at for at in range(1, own[0]) if _owner(frames[at]["file"]) != _owner(frames[at - 1]["file"]))
    return [frame for depth, frame in enumerate(frames) if depth in near or frame["file"].endswith(_WAITS)]


def _owner(file: str) -> str | None:
    found = _LIBRARY.search(file)
    return (found.group(1) or "python") if found else None


def lines(frame: FrameType | None) -> list[tuple[str, int]]:
    """A stack cut down to the user's own lines, and the innermost line in each file of a library."""
    kept, met = [], set()
    while frame is not None:
        file = frame.f_code.co_filename
        if file not in met and not file.startswith(_HERE):
            kept.append((_absolute(file, started_in), frame.f_lineno or 0))
            if not is_own(file):
                met.add(file)
        frame = frame.f_back
    return kept[: 2 * DEEPEST]


@functools.lru_cache(maxsize=1024)
def is_own(file: str) -> bool:
    """Whether a file is the script's or one of its modules, and no library's."""
    return _owner(file) is None and not file.startswith(_HERE)


def _absolute(file: str, folder: str) -> str:
    return file if file.startswith(("/", "<")) else os.path.join(folder, file)


def is_our_wait(frame: FrameType) -> bool:
    return frame.f_code.co_name == "wait" and frame.f_code.co_filename.startswith(_HERE)


def position(frame: FrameType) -> tuple[str, bool]:
    """The function of torch.distributed that a thread stands in, if any, and whether it can only wait there."""
    if frame.f_code.co_filename.startswith(_HERE) and not is_our_wait(frame) and frame.f_back is not None:
        frame = frame.f_back
    while frame.f_code.co_filename.endswith("torch/_ops.py") and frame.f_back is not None:
        frame = frame.f_back  # Functional collectives wait in an operator.
    file = frame.f_code.co_filename
    if is_our_wait(frame) or file.endswith(_WAITS):
        names = [outer.f_code.co_name for outer in chain(frame) if outer.f_code.co_filename.endswith(_C10D)]
        # Elsewhere in these files it may be pickling, or waiting for something that the recorder does not show.
        blocked = is_our_wait(frame) or frame.f_code.co_name == "_new_process_group_helper"
        return (names[-1] if names else "wait" if is_our_wait(frame) else "DistributedDataParallel"), blocked
    return next((name for ending, name in _MAY_WAIT.items() if file.endswith(ending)), ""), False


def is_idle_worker(frame: FrameType) -> bool:
    """Whether this is a thread of a pool that has no task."""
    return frame.f_code.co_name == "_worker" and frame.f_code.co_filename.endswith("concurrent/futures/thread.py")


def group_call(innermost: FrameType) -> tuple[str, FrameType | None]:
    """The collective, or the end of a group, that a thread is inside, and the frame that holds the group."""
    frame = innermost.f_back if is_our_wait(innermost) and innermost.f_back else innermost
    if frame.f_code.co_filename.endswith(_WAITS) and frame.f_code.co_name in _COLLECTIVES:
        return _COLLECTIVES[frame.f_code.co_name], frame
    outermost = outermost_call(innermost)
    return (DESTROY, outermost) if outermost is not None and outermost.f_code.co_name == DESTROY else ("", None)


def outermost_call(innermost: FrameType) -> FrameType | None:
    """The frame of the function through which a thread has entered torch.distributed."""
    return next(_within(reversed(chain(innermost)), _C10D), None)


def _within(frames: Iterable[FrameType], ending: str) -> Iterator[FrameType]:
    return (frame for frame in frames if frame.f_code.co_filename.endswith(ending))


def trainer_state(frames: Sequence[FrameType]) -> dict[str, Any]:
    """The phase and step of the Trainer of transformers."""
    known = [frame for frame in _within(frames, "transformers/trainer.py") if frame.f_code.co_name in _PHASES]
    if not known:
        return {}
    # Reading a frame's locals keeps a copy of them alive, so we read the outermost frame, which holds no batch.
    step = getattr(getattr(known[-1].f_locals.get("self"), "state", None), "global_step", None)
    return {"phase": _PHASES[known[0].f_code.co_name], "step": step if isinstance(step, int) else None}


def wrapped_model(frames: Sequence[FrameType]) -> dict[str, int] | None:
    """The model that DistributedDataParallel is being given."""
    for frame in _within(frames, _DDP):
        module = frame.f_locals.get("module") if frame.f_code.co_name == "__init__" else None
        if module is not None:
            trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
            tensors = [*module.parameters(), *module.buffers()]
            shapes = [(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad) for tensor in tensors]
            elements = sum(parameter.numel() for parameter in trained)
            return {"tensors": len(trained), "elements": elements, "digest": zlib.crc32(repr(shapes).encode())}
    return None


def awaited_lock(frames: Sequence[FrameType]) -> str:
    """The path of the file lock that a thread is polling for."""
    for library, attribute in _LOCKS.items():
        for frame in frames[:INNERMOST]:
            path = library in frame.f_code.co_filename and getattr(frame.f_locals.get("self"), attribute, None)
            if path:
                return os.path.abspath(str(path))
    return ""


def spawns_unguarded(frames: Sequence[FrameType]) -> bool:
    """Whether a child process has been started that must import the script again, and the script has no main guard."""
    tops = [each.f_code for each in frames if each.f_code.co_name == "<module>" and _is_main(each)]
    if not tops or tops[-1].co_filename.endswith("__main__.py") or sys.modules.keys().isdisjoint(_SPAWNERS):
        return False
    return "__main__" not in tops[-1].co_consts and "__mp_main__" not in tops[-1].co_consts


def _is_main(frame: FrameType) -> bool:
    return frame.f_globals is getattr(sys.modules.get("__main__"), "__dict__", None)


def frames_of(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def describe_error(error: BaseException) -> dict[str, Any]:
    walk = traceback.walk_tb(error.__traceback__)
    stack = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk][::-1]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        stack.insert(0, (error.filename, error.lineno, ""))
    causes: list[str] = []
    cause: BaseException | None = error
    while cause is not None and len(causes) < 4:
        cause = cause.__cause__ or (None if cause.__suppress_context__ else cause.__context__)
        if cause is not None:
            causes.append(headline(cause))
    return {"type": _type_name(error), "message": _message(error), "stack": shorten(stack), "causes": causes}


def headline(error: BaseException) -> str:
    return f"{_type_name(error)}: {_message(error)}"


def _type_name(error: BaseException) -> str:
    kind = type(error)
    return kind.__qualname__ if kind.__module__ in ("builtins", "__main__") else f"{kind.__module__}.{kind.__name__}"


def _message(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        return "(its message cannot be printed)"
    half = LONGEST_MESSAGE // 2  # A loader worker's error comes at the end of its message.
    return text if len(text) <= LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"
