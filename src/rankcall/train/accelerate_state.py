"""Keeps the real Accelerate's state in step with ours, where the script has loaded it.

Transformers, PEFT and diffusers read that state. When it is empty, the losses of DETR and Mask2Former skip their
reduction over ranks in silence, and Accelerate's logger raises. The fields are written directly: its constructor
would take CPU ranks for worlds of one, or start DeepSpeed by itself.
"""

import sys
from typing import Any

_COPIED = ("backend", "debug", "device", "num_processes", "process_index", "local_process_index")


def share_processes(state: Any, spread: str) -> None:
    """Set Accelerate's `PartialState` up on our process group. `spread` names a `DistributedType` with no plugin."""
    theirs = sys.modules.get("accelerate.state")
    if not hasattr(theirs, "AcceleratorState") or theirs is None:
        return
    shared = theirs.PartialState._shared_state
    if shared.get("num_processes") != state.num_processes:
        shared.update({name: getattr(state, name) for name in _COPIED})
        shared.update(distributed_type=theirs.DistributedType(spread), _cpu=state.device.type == "cpu")
        shared.setdefault("fork_launched", False)


def share_settings(mixed_precision: str) -> None:
    """Fill Accelerate's `AcceleratorState`, which refuses to be read before one of its own `Accelerator`s exists."""
    theirs = sys.modules.get("accelerate.state")
    if theirs is None or not theirs.PartialState._shared_state:
        return
    shared = theirs.AcceleratorState._shared_state
    if "_mixed_precision" not in shared:
        shared.update(theirs.PartialState._shared_state)
        shared.update(dict.fromkeys(("deepspeed_plugins", "torch_tp_plugin", "parallelism_config", "device_mesh")))
        shared.update(_mixed_precision=mixed_precision)
        shared.update(dynamo_plugin=sys.modules["accelerate.utils"].TorchDynamoPlugin(backend="no"))
