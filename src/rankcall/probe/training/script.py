"""What the user's own code shows: the line that goes round DDP, names of modules, and signs of averaging by hand."""

from __future__ import annotations

import os
import sys
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Callable, Iterable, Iterator

from .. import stacks

MAX_EVENTS = 200_000  # Calls and returns that the search for a forward pass may slow down.

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PROBE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXCHANGES = frozenset(
    ["all_reduce", "all_gather", "all_gather_object", "broadcast", "broadcast_object_list", "reduce", "gather"]
) | {"send", "isend", "batch_isend_irecv", "average_parameters", "LocalSGD"}


def _is_own(file: str) -> bool:
    return not ("-packages/" in file or file.startswith((_STANDARD_LIBRARY, _PROBE, "<frozen")))


def _own_frames() -> list[FrameType]:
    return [frame for frame in stacks.chain(sys._getframe()) if _is_own(frame.f_code.co_filename)]


def _globals(frames: Iterable[FrameType]) -> list[tuple[str, Any]]:
    """Locals are left alone: reading them keeps a copy of each alive, and they hold batches."""
    scopes = {id(frame.f_globals): frame.f_globals for frame in frames}
    return [item for scope in scopes.values() for item in list(scope.items())]


def may_exchange_weights() -> bool:
    """Whether the user's code names a call that could average the replicas some day, or there is no such code."""
    frames = _own_frames()
    codes = [frame.f_code for frame in frames] + list(_code_in((value for _, value in _globals(frames)), depth=2))
    return not frames or any(_names_exchange(code) for code in codes if _is_own(code.co_filename))


def _code_in(values: Iterable[Any], depth: int) -> Iterator[CodeType]:
    for value in values:
        kind = type(value)  # isinstance would run a lazy proxy's code.
        if kind is FunctionType:
            yield value.__code__
            yield from _code_in([vars(value).get("__wrapped__")] if depth else (), depth - 1)
        elif depth and (issubclass(kind, type) or (kind is ModuleType and _is_own(vars(value).get("__file__") or ""))):
            yield from _code_in(list(vars(value).values()), depth - 1)


def _names_exchange(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return not _EXCHANGES.isdisjoint(code.co_names) or any(map(_names_exchange, inner))


def global_names(torch: Any) -> dict[int, str]:
    """The names, by id, of the parameters of the modules that the script keeps in global variables."""
    modules = [(name, value) for name, value in _globals(_own_frames()) if issubclass(type(value), torch.nn.Module)]
    named = torch.nn.Module.named_parameters
    return {id(parameter): path for name, module in modules for path, parameter in named(module, name)}


def find_forward(torch: Any, model: Any, hide: Callable[[Any], None], then: Callable[[FrameType], None]) -> None:
    """Calls `then` with the frame that next calls into this model.

    A hook on the module would be pickled with it, so this borrows Python's profiler for part of one step.
    """
    compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("stats")
    if compiled or sys.getprofile() is not None:
        return
    modules, call = {id(module) for module in model.modules()}, torch.nn.Module._call_impl.__code__
    left = MAX_EVENTS

    def is_models(frame: FrameType) -> bool:
        return frame.f_code.co_varnames[:1] == ("self",) and id(frame.f_locals.get("self")) in modules

    def profile(frame: FrameType, event: str, argument: object) -> None:
        nonlocal left
        left -= 1
        try:
            if left <= 0 or frame.f_code.co_filename.endswith("torch/_dynamo/convert_frame.py"):
                sys.setprofile(None)
            elif event == "call" and frame.f_code is call and torch.is_grad_enabled() and is_models(frame):
                sys.setprofile(None)
                then(list(filter(is_models, stacks.chain(frame)))[-1].f_back or frame)
        except Exception:  # It would be raised in the script.
            sys.setprofile(None)

    hide(profile.__code__)
    sys.setprofile(profile)
