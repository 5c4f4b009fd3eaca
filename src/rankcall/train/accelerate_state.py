"""Keeps the real Accelerate's state in step with ours, where the script has loaded it.

Transformers, PEFT and diffusers read that state. When it is empty, the losses of DETR and Mask2Former skip their
reduction over ranks in silence, and Accelerate's logger raises. The fields are written directly: its constructor
would take CPU ranks for worlds of one, or start DeepSpeed by itself.
"""

import sys
from typing import Any

_COPIED = ("backend", "debug", "device", "num_processes", "process_index", "local_process_index")
_SETTINGS = ("deepspeed_plugins", "device_mesh", "dynamo_plugin", "fsdp_plugin", "parallelism_config")
_OURS = "_filled_by_rankcall"  # A state that Accelerate has set up by itself is left alone.


def share_processes(state: Any) -> None:
    """Set Accelerate's `PartialState` up on our process group."""
    theirs = sys.modules.get("accelerate.state")
    if not hasattr(theirs, "AcceleratorState") or theirs is None:
        return
    shared = theirs.PartialState._shared_state
    if _OURS in shared or shared.get("num_processes") != state.num_processes:
        shared.update({name: getattr(state, name) for name in _COPIED}, **{_OURS: True})
        shared.update(distributed_type=theirs.DistributedType(state.distributed_type.value))
        shared.update(_cpu=state.device.type == "cpu")
        shared.setdefault("fork_launched", False)


def share_settings(state: Any) -> None:
    """Fill Accelerate's `AcceleratorState`, which refuses to be read before one of its own `Accelerator`s exists."""
    theirs = sys.modules.get("accelerate.state")
    if not hasattr(theirs, "AcceleratorState") or theirs is None:
        return
    shared = theirs.AcceleratorState._shared_state
    if _OURS in shared or "_mixed_precision" not in shared:
        shared.update(theirs.PartialState._shared_state, **{_OURS: True})
        shared.update(distributed_type=theirs.DistributedType(state.distributed_type.value))
        shared.update({name: getattr(state, name) for name in _SETTINGS})
        shared.update(_mixed_precision=state.mixed_precision, torch_tp_plugin=None)
