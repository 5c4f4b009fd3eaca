"""What a rank's model shows about a hang: its sharded modules, and parameters that DDP still waits for."""

from __future__ import annotations

import re
import sys
import weakref
from types import FrameType
from typing import Any, Sequence

from . import stacks

MAX_NAMES = 20

_MODULE = "torch/nn/modules/module.py"
_BACKWARD = ("torch/autograd/graph.py", "torch/autograd/__init__.py")
_UNMARKED = re.compile(r"Parameter indices which did not receive grad for rank \d+:((?: \d+)+)")  # reducer.cpp

wrappers: weakref.WeakSet[Any] = weakref.WeakSet()  # Each DistributedDataParallel that has its reducer.


def sharded_modules(frames: Sequence[FrameType]) -> list[tuple[str, int]]:
    """The FSDP2 modules of the model whose forward pass these frames are in, each with the elements that it gathers.

    A rank may be past the call that differed, so only that call's size tells which module made it.
    """
    calls = [f for f in frames if f.f_code.co_name == "_call_impl" and f.f_code.co_filename.endswith(_MODULE)]
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if not calls or kind is None:
        return []
    names: dict[int, list[str]] = {}
    taken: set[int] = set()
    # Inner modules come first: a module gathers the parameters that no module within it does.
    for name, module in reversed(list(calls[-1].f_locals["self"].named_modules())):
        if isinstance(module, kind):
            own = [parameter for parameter in module.parameters() if id(parameter) not in taken]
            taken.update(map(id, own))
            names.setdefault(sum(parameter.numel() for parameter in own), []).insert(0, name)
    return [(name, size) for size, alike in names.items() for name in alike[:2]][:MAX_NAMES]


def unused_parameters() -> list[str]:
    """The parameters that got no gradient in the last backward pass, if DDP has therefore not finished it.

    It is for a rank that waits or has failed. A backward pass holds the reducer's lock while it waits for the other
    ranks, so the reducer is not asked during one.
    """
    frames = (frame for innermost in sys._current_frames().values() for frame in stacks.chain(innermost))
    if any(frame.f_code.co_filename.endswith(_BACKWARD) for frame in frames):
        return []
    for wrapper in list(wrappers):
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
