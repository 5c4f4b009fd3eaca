"""rankcall: distributed PyTorch training that either trains or says why it cannot.

The training API has Accelerate's names. They load on first use, because the launcher imports this package too and
must not import torch.
"""

import gc
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from rankcall.accelerator import Accelerator as Accelerator
    from rankcall.data_loader import skip_first_batches as skip_first_batches
    from rankcall.launchers import debug_launcher as debug_launcher
    from rankcall.launchers import notebook_launcher as notebook_launcher
    from rankcall.state import PartialState as PartialState
    from rankcall.utils import *  # noqa: F403

_NAMES = {
    "accelerator": "Accelerator",
    "big_modeling": (
        "cpu_offload cpu_offload_with_hook disk_offload dispatch_model init_empty_weights init_on_device "
        "load_checkpoint_and_dispatch"
    ),
    "data_loader": "skip_first_batches",
    "launchers": "debug_launcher notebook_launcher",
    "state": "PartialState",
    "utils": (
        "AutocastKwargs DataLoaderConfiguration DDPCommunicationHookType DeepSpeedPlugin DistributedDataParallelKwargs "
        "DistributedType FullyShardedDataParallelPlugin GradScalerKwargs InitProcessGroupKwargs ProfileKwargs "
        "ParallelismConfig find_executable_batch_size infer_auto_device_map is_rich_available load_checkpoint_in_model "
        "synchronize_rng_states"
    ),
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names.split()}
_MODULES = (*_NAMES, "checkpointing", "hooks", "logging", "optimizer", "parallelism_config", "scheduler", "tracking")


def _load(module: str) -> ModuleType:
    """An import makes no garbage, and a collection in the middle of one walks all of torch's objects, for 0.1 s."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return import_module(f"{__name__}.{module}")
    finally:
        if collecting:
            gc.enable()


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        home = _load(_HOMES[name])
        try:
            return getattr(home, name)
        except AttributeError as error:  # Accelerate is missing. An import statement would hide that error's text.
            raise ImportError(str(error)) from None
    if name in _MODULES:
        return _load(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
