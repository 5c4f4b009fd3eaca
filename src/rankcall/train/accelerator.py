"""The `Accelerator`: Accelerate's verbs, each handed to the object that does the work."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from rankcall.train import collectives, models, unsupported
from rankcall.train.accumulation import GradientState
from rankcall.train.annotate import announce
from rankcall.train.checkpointer import Checkpointer
from rankcall.train.data.prepare import skip_first_batches
from rankcall.train.forwarding import Forwarded
from rankcall.train.memory import release_memory
from rankcall.train.mesh import Mesh
from rankcall.train.precision import Precision
from rankcall.train.preparation import Preparer
from rankcall.train.prepared import Prepared
from rankcall.train.processes import Processes
from rankcall.train.profiling import profile
from rankcall.train.saving import Saving
from rankcall.train.settings import arguments
from rankcall.train.settings.deepspeed import DeepSpeedPlugin
from rankcall.train.settings.enums import DistributedType
from rankcall.train.settings.fsdp import FullyShardedDataParallelPlugin
from rankcall.train.settings.handlers import Handlers, adopt
from rankcall.train.settings.options import (
    DataLoaderConfiguration,
    GradientAccumulationPlugin,
    KwargsHandler,
    PathLike,
    ProfileKwargs,
    ProjectConfiguration,
    TorchDynamoPlugin,
)
from rankcall.train.settings.parallelism import ParallelismConfig
from rankcall.train.state import AcceleratorState
from rankcall.train.stepping import Stepping
from rankcall.train.strategies import choose_strategy
from rankcall.train.tracking import Trackers
from rankcall.train.unsupported import Refused


class Accelerator(Processes, Stepping, Saving, Mesh):
    """Runs one training loop on one process, DDP, FSDP2, DeepSpeed or a device mesh, as the settings say."""

    num_processes = Forwarded[int]("state")
    process_index = Forwarded[int]("state")
    local_process_index = Forwarded[int]("state")
    backend = Forwarded[str | None]("state")
    device = Forwarded[torch.device]("state")
    distributed_type = Forwarded[DistributedType]("state")
    deepspeed_plugin = Forwarded[DeepSpeedPlugin | None]("state")
    is_fsdp2 = Forwarded[bool]("state")
    is_composable_parallelism_enabled = Forwarded[bool]("state", "is_fsdp2")

    dataloader_config = Forwarded[DataLoaderConfiguration]("_prepared", "loader_options")
    split_batches = Forwarded[bool]("dataloader_config")
    dispatch_batches = Forwarded[bool | None]("dataloader_config")
    even_batches = Forwarded[bool]("dataloader_config")
    use_seedable_sampler = Forwarded[bool]("dataloader_config")
    non_blocking = Forwarded[bool]("dataloader_config")
    use_stateful_dataloader = Forwarded[bool]("dataloader_config")
    device_placement = Forwarded[bool]("_preparer")
    rng_types = Forwarded[list[str]]("_preparer")
    step_scheduler_with_optimizer = Forwarded[bool]("_preparer")
    trackers = Forwarded[list[Any]]("_trackers", "started")
    log_with = Forwarded[list[Any]]("_trackers", "chosen")
    ddp_handler = Forwarded[Any]("_handlers", "ddp")
    profile_handler = Forwarded[Any]("_handlers", "profile")
    autocast_handler = Forwarded[Any]("_precision", "autocast_options")
    ao_recipe_handler = Forwarded[Any]("_precision", "recipe")
    # Private in Accelerate too, but scripts read them.
    _models = Forwarded[list[Any]]("_prepared", "models")
    _optimizers = Forwarded[list[Any]]("_prepared", "optimizers")
    _schedulers = Forwarded[list[Any]]("_prepared", "schedulers")
    _dataloaders = Forwarded[list[Any]]("_prepared", "loaders")

    pipeline_parallel_rank = Refused("It has no pipeline parallelism, and neither has Accelerate.")
    deepspeed_ulysses_dl_adapter = Refused(unsupported.ON_DEEPSPEED)
    lomo_backward = Refused(unsupported.LOMO)
    has_lomo_optimizer = Refused(unsupported.LOMO)
    te_recipe_handler = Refused(unsupported.OTHER_FP8)
    delayed_fp8_autocast = Refused(unsupported.OTHER_FP8)
    has_fp8_handler = Refused("Read `fp8_enabled`.")
    flag_tensor = Refused("Use `set_trigger` and `check_trigger`.")
    init_handler = Refused("The process group exists already: pass InitProcessGroupKwargs in `kwargs_handlers`.")
    scaler_handler = Refused("Read `scaler`, or pass GradScalerKwargs in `kwargs_handlers`.")

    def __init__(
        self,
        device_placement: bool = True,
        split_batches: bool | None = None,
        mixed_precision: str | None = None,
        gradient_accumulation_steps: int = 1,
        cpu: bool = False,
        dataloader_config: DataLoaderConfiguration | None = None,
        deepspeed_plugin: DeepSpeedPlugin | None = None,
        fsdp_plugin: FullyShardedDataParallelPlugin | None = None,
        torch_tp_plugin: None = None,
        megatron_lm_plugin: None = None,
        rng_types: Sequence[str] | None = None,
        log_with: Any = None,
        project_dir: PathLike | None = None,
        project_config: ProjectConfiguration | None = None,
        gradient_accumulation_plugin: GradientAccumulationPlugin | None = None,
        step_scheduler_with_optimizer: bool = True,
        kwargs_handlers: Sequence[KwargsHandler] | None = None,
        dynamo_backend: str | None = None,
        dynamo_plugin: TorchDynamoPlugin | None = None,
        deepspeed_plugins: DeepSpeedPlugin | None = None,
        parallelism_config: ParallelismConfig | None = None,
    ) -> None:
        arguments.check(locals())
        self._handlers = Handlers.sort(kwargs_handlers or ())
        self.state = AcceleratorState.configure(
            cpu,
            self._handlers.process_group.to_kwargs(),
            mixed_precision,
            TorchDynamoPlugin(backend=dynamo_backend)
            if dynamo_backend
            else adopt("dynamo_plugin", dynamo_plugin, TorchDynamoPlugin),
            adopt("fsdp_plugin", fsdp_plugin, FullyShardedDataParallelPlugin),
            adopt("deepspeed_plugin", deepspeed_plugin or deepspeed_plugins, DeepSpeedPlugin),
            adopt("parallelism_config", parallelism_config, ParallelismConfig),
        )
        accumulation = arguments.accumulation(gradient_accumulation_steps, gradient_accumulation_plugin)
        self.gradient_state = GradientState(accumulation)
        project = adopt("project_config", project_config, ProjectConfiguration) or ProjectConfiguration()
        if project.project_dir is None:
            project.set_directories(project_dir)

        engine_casts = self.deepspeed_plugin is not None
        self._precision = Precision(self.state.mixed_precision, self.device, self._handlers, engine_casts)
        self._strategy = choose_strategy(self.state, self._precision, self._handlers, project)
        self._prepared = Prepared(arguments.loader_options(dataloader_config, split_batches))
        kinds = ["generator"] if rng_types is None else list(rng_types)
        self._preparer = Preparer(
            self._strategy, self._prepared, device_placement, kinds, step_scheduler_with_optimizer
        )
        self._checkpointer = Checkpointer(self._strategy, self._prepared, project)
        self._trackers = Trackers(log_with, project.logging_dir)
        self._triggered = False
        if self.state.dynamo_plugin.enabled and self.mixed_precision == "no" and self.device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = True  # As Accelerate does for a compiled fp32 model.

    @property
    def multi_device(self) -> bool:
        """Whether this job runs on several accelerators, without FSDP or DeepSpeed."""
        return self.use_distributed and self.device.type != "cpu" and self.distributed_type is self.state.spread

    @property
    def fp8_enabled(self) -> bool:
        return self.mixed_precision == "fp8"

    @property
    def fp8_backend(self) -> str:
        return "AO" if self.fp8_enabled else "NO"

    def prepare(self, *args: Any, device_placement: Sequence[bool | None] | None = None) -> Any:
        """Ready loaders, models, optimizers and schedulers, and return them in order. Anything else passes through."""
        results = self._preparer.prepare_all(args, device_placement)
        return results[0] if len(results) == 1 else tuple(results)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """With `evaluation_mode` the model gets the device, precision and compilation, but is not distributed."""
        if not evaluation_mode:
            return self.prepare(model, device_placement=[device_placement])
        return self._preparer.model(model, device_placement, train=False)

    def prepare_data_loader(
        self,
        data_loader: DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> DataLoader[Any]:
        with announce("prepare"):
            return self._preparer.loader(data_loader, device_placement, slice_fn_for_dispatch)

    def prepare_optimizer(self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None) -> Any:
        return self.prepare(optimizer, device_placement=[device_placement])

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Unlike `prepare`, this also takes a scheduler that is not one of torch's."""
        return self._preparer.scheduler(scheduler)

    def unwrap_model(self, model: nn.Module, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True) -> Any:
        """The model without DDP or DeepSpeed around it."""
        return models.extract_model_from_parallel(model, keep_fp32_wrapper, keep_torch_compile)

    def verify_device_map(self, model: nn.Module) -> bool:
        """Whether `device_map` has spread the model over several devices."""
        return models.spans_devices(model)

    def skip_first_batches(self, dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
        """A loader that starts `num_batches` later, for the epoch that a checkpoint interrupted."""
        return skip_first_batches(dataloader, num_batches)

    def free_memory(self, *objects: Any) -> list[None]:
        """Forget all that was prepared. Returns a None for each object, to assign over it."""
        self._strategy.release()
        self._prepared.clear()
        return release_memory(*objects)

    clear = free_memory

    def gather(self, tensor: Any) -> Any:
        """Every rank's tensors, joined along the first dimension."""
        return collectives.gather(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Gather one row or object for each sample, without the samples that filled up the last batch."""
        return collectives.gather_for_metrics(input_data, self.gradient_state.remainder, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """The `sum`, `mean`, `max` or `min` over ranks."""
        return collectives.reduce(tensor, reduction, scale)

    def pad_across_processes(self, tensor: Any, dim: int = 0, pad_index: Any = 0, pad_first: bool = False) -> Any:
        """Pad along `dim` to the greatest size that any rank has."""
        return collectives.pad_across_processes(tensor, dim, pad_index, pad_first)

    def set_trigger(self) -> None:
        """Make the next `check_trigger` true on every rank, for example to stop early."""
        self._triggered = True

    def check_trigger(self) -> bool:
        """Whether any rank has called `set_trigger` since the last check. Call it on every rank."""
        own, self._triggered = self._triggered, False
        with announce("check_trigger"):
            return bool(self.reduce(torch.tensor(int(own), device=self.device)))

    def init_trackers(
        self, project_name: str, config: Mapping[str, Any] | None = None, init_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Start the trackers of `log_with` on rank 0. `init_kwargs` holds each tracker's options under its name."""
        self._trackers.start(project_name, config, init_kwargs or {})

    def log(
        self, values: Mapping[str, Any], step: int | None = None, log_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        self._trackers.log(values, step, log_kwargs or {})

    def get_tracker(self, name: str, unwrap: bool = False) -> Any:
        """A started tracker or, with `unwrap`, its service's own object. Ranks other than 0 get a dummy."""
        return self._trackers.find(name, unwrap)

    def profile(self, profile_handler: ProfileKwargs | None = None) -> AbstractContextManager[Any]:
        """Run the block under torch's profiler."""
        return profile(profile_handler or self._handlers.profile, self.process_index)

    def end_training(self) -> None:
        """Finish the trackers and leave the process group."""
        self._trackers.finish()
        self.state.destroy_process_group()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        """An object that holds the Accelerator can be copied without copying all that was prepared."""
        return self
