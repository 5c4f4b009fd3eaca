"""What a rank's model shows about a hang: the module that is running, and parameters that DDP still waits for."""

from __future__ import annotations

import gc
import re
import sys
import time
import weakref
from types import FrameType
from typing import Any, Sequence

from . import stacks

MAX_NAMES = 20
SEARCH_EVERY = 30.0  # Seconds. A search for DDP's instances walks every object, and holds the GIL.

_MODULE = "torch/nn/modules/module.py"
_BACKWARD = ("torch/autograd/graph.py", "torch/autograd/__init__.py")
_UNMARKED = re.compile(r"Parameter indices which did not receive grad for rank \d+:((?: \d+)+)")  # reducer.cpp

_wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
_searched_at = -SEARCH_EVERY


def running_module(frames: Sequence[FrameType]) -> str:
    """The name, within its model, of the innermost module whose forward pass these frames are in."""
    calls = [f for f in frames if f.f_code.co_name == "_call_impl" and f.f_code.co_filename.endswith(_MODULE)]
    if not calls:
        return ""
    inner, outer = calls[0].f_locals["self"], calls[-1].f_locals["self"]
    return next((name for name, module in outer.named_modules() if module is inner), "")


def unused_parameters() -> list[str]:
    """The parameters that got no gradient in the last backward pass, if DDP has therefore not finished it.

    It is for a rank that waits or has failed. A backward pass holds the reducer's lock while it waits for the other
    ranks, so the reducer is not asked during one.
    """
    frames = (frame for innermost in sys._current_frames().values() for frame in stacks.chain(innermost))
    if any(frame.f_code.co_filename.endswith(_BACKWARD) for frame in frames):
        return []
    for wrapper in _ddp_wrappers():
        try:
            wrapper._check_reducer_finalized()
        except RuntimeError as error:
            if found := _UNMARKED.search(str(error)):
                trained = [
                    name
                    for name, parameter in wrapper.module.named_parameters()
                    if parameter.requires_grad and name not in wrapper.parameters_to_ignore
                ]
                return [trained[int(index)] for index in found[1].split()[:MAX_NAMES]]
    return []


def _ddp_wrappers() -> list[Any]:
    global _searched_at
    kind = getattr(sys.modules.get("torch.nn.parallel.distributed"), "DistributedDataParallel", None)
    if kind is not None and not _wrappers and time.monotonic() - _searched_at >= SEARCH_EVERY:
        _searched_at = time.monotonic()
        kinds = (kind, *kind.__subclasses__())
        _wrappers.update(found for found in gc.get_referrers(*kinds) if type(found) in kinds)
    return [wrapper for wrapper in _wrappers if "reducer" in vars(wrapper)]
