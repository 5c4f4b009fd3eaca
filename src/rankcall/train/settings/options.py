"""Small groups of settings, with the names and defaults that Accelerate gives them."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from datetime import timedelta
from typing import Any

from rankcall.train import environment
from rankcall.train.errors import warn
from rankcall.train.settings.enums import DDPCommunicationHookType

PathLike = str | os.PathLike[str]


@dataclass
class KwargsHandler:
    """Keyword arguments for an object that the `Accelerator` builds."""

    def to_dict(self) -> dict[str, Any]:
        return {spec.name: getattr(self, spec.name) for spec in fields(self)}

    def to_kwargs(self) -> dict[str, Any]:
        """Only the values that differ from the defaults."""
        defaults = type(self)().to_dict()
        return {name: value for name, value in self.to_dict().items() if value != defaults[name]}


@dataclass
class AutocastKwargs(KwargsHandler):
    """For `torch.autocast`."""

    enabled: bool = True
    cache_enabled: bool | None = None


@dataclass
class DistributedDataParallelKwargs(KwargsHandler):
    """For `DistributedDataParallel`. The `comm_*` fields choose how gradients are compressed."""

    dim: int = 0
    broadcast_buffers: bool = True
    bucket_cap_mb: int = 25
    find_unused_parameters: bool = False
    check_reduction: bool = False
    gradient_as_bucket_view: bool = False
    static_graph: bool = False
    comm_hook: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_wrapper: DDPCommunicationHookType = DDPCommunicationHookType.NO
    comm_state_option: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_dict().items() if not name.startswith("comm_")}


@dataclass
class GradScalerKwargs(KwargsHandler):
    """For the loss scaler of fp16."""

    init_scale: float = 65536.0
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    enabled: bool = True


@dataclass
class InitProcessGroupKwargs(KwargsHandler):
    """For `init_process_group`. The backend defaults to the device's own."""

    backend: str | None = None
    init_method: str | None = None
    timeout: timedelta | None = None


@dataclass
class AORecipeKwargs(KwargsHandler):
    """For torchao's fp8. `config` is a `Float8LinearConfig`; without one, the last two fields make it."""

    config: Any = None
    module_filter_func: Callable[..., bool] | None = None
    pad_inner_dim: bool | None = None
    enable_fsdp_float8_all_gather: bool | None = None


@dataclass
class ProfileKwargs(KwargsHandler):
    """For `torch.profiler.profile`."""

    activities: list[str] | None = None
    schedule_option: dict[str, int] | None = None
    on_trace_ready: Callable[..., Any] | None = None
    record_shapes: bool = False
    profile_memory: bool = False
    with_stack: bool = False
    with_flops: bool = False
    with_modules: bool = False
    output_trace_dir: str | None = None


@dataclass
class GradientAccumulationPlugin(KwargsHandler):
    """How many batches make a step, and when gradients are exchanged."""

    num_steps: int = 1
    adjust_scheduler: bool = False
    sync_with_dataloader: bool = True
    sync_each_batch: bool = False

    def __post_init__(self) -> None:
        if self.num_steps < 1:
            raise ValueError(f"gradient_accumulation_steps is {self.num_steps}; it must be 1 or more.")
        if self.adjust_scheduler:
            warn("adjust_scheduler has no effect, as in Accelerate: a scheduler advances only with its optimizer.")


@dataclass
class TorchDynamoPlugin(KwargsHandler):
    """For `torch.compile`. What is left out comes from the launcher's `ACCELERATE_DYNAMO_*` variables."""

    backend: str | None = None
    mode: str | None = None
    fullgraph: bool | None = None
    dynamic: bool | None = None
    options: Any = None
    disable: bool = False
    use_regional_compilation: bool | None = None

    def __post_init__(self) -> None:
        self.backend = (self.backend or environment.text("ACCELERATE_DYNAMO_BACKEND") or "no").upper()
        self.mode = self.mode or environment.text("ACCELERATE_DYNAMO_MODE") or "default"
        for name in ("fullgraph", "dynamic", "use_regional_compilation"):
            variable = f"ACCELERATE_DYNAMO_USE_{name.removeprefix('use_').upper()}"
            if getattr(self, name) is None and environment.text(variable):
                setattr(self, name, environment.parse_flag_from_env(variable))

    @property
    def enabled(self) -> bool:
        return self.backend != "NO" and not self.disable

    def to_kwargs(self) -> dict[str, Any]:
        """The arguments of `torch.compile`, which refuses a mode, even the default one, beside options."""
        arguments = {
            "backend": str(self.backend).lower(),
            "mode": None if self.mode == "default" else self.mode,
            "fullgraph": self.fullgraph,
            "dynamic": self.dynamic,
            "options": self.options,
        }
        return {name: value for name, value in arguments.items() if value is not None}


@dataclass
class DataLoaderConfiguration:
    """How prepared loaders share out the data."""

    split_batches: bool = False
    dispatch_batches: bool | None = None
    even_batches: bool = True
    use_seedable_sampler: bool = False
    data_seed: int | None = None
    non_blocking: bool = False
    use_stateful_dataloader: bool = False


@dataclass
class ProjectConfiguration:
    """Where checkpoints and logs go."""

    project_dir: PathLike | None = None
    logging_dir: PathLike | None = None
    automatic_checkpoint_naming: bool = False
    total_limit: int | None = None
    iteration: int = 0
    save_on_each_node: bool = False

    def __post_init__(self) -> None:
        self.set_directories(self.project_dir)

    def set_directories(self, project_dir: PathLike | None = None) -> None:
        self.project_dir = project_dir
        self.logging_dir = project_dir if self.logging_dir is None else self.logging_dir
