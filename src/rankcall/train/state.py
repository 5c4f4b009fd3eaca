"""The state of this process. All instances of each class share it, so any code can ask without being handed one."""

import os
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from rankcall.train import accelerate_state, devices, environment, group, unsupported
from rankcall.train.availability import require
from rankcall.train.environment import Seat, parse_flag_from_env
from rankcall.train.errors import warn
from rankcall.train.processes import Processes
from rankcall.train.settings.deepspeed import DeepSpeedPlugin
from rankcall.train.settings.enums import DistributedType, PrecisionType
from rankcall.train.settings.fsdp import FullyShardedDataParallelPlugin
from rankcall.train.settings.options import TorchDynamoPlugin
from rankcall.train.settings.parallelism import ParallelismConfig
from rankcall.train.unsupported import Refused


class PartialState(Processes):
    """The ranks and the device. The first instance joins the process group; `kwargs` go to `init_process_group`."""

    _shared_state: ClassVar[dict[str, Any]] = {}

    num_processes: int
    process_index: int
    local_process_index: int
    local_num_processes: int
    backend: str | None
    device: torch.device
    distributed_type: DistributedType
    debug: bool
    fork_launched = False
    ranks_per_batch = 1
    """How many neighbouring ranks work on one batch: the tensor- and context-parallel ones."""

    def __init__(self, cpu: bool = False, **kwargs: Any) -> None:
        self.__dict__ = self._shared_state
        if not self._shared_state:
            self._start(cpu or parse_flag_from_env("ACCELERATE_USE_CPU"), kwargs)
        elif cpu and self.device.type != "cpu":
            raise ValueError(
                f"cpu=True comes too late: this process already uses {self.device}. Pass it the first time."
            )
        elif kwargs and self.backend:
            _warn_already_joined(kwargs)

    def _start(self, cpu: bool, options: dict[str, Any]) -> None:
        joined = group.is_joined()
        seat = group.existing_seat() if joined else environment.find_seat()
        device = devices.choose_device(cpu, seat.local_rank if seat else None)
        if seat is None:
            environment.warn_if_one_of_many()
        elif not joined:
            group.join(seat, device, **options)
        elif options:
            _warn_already_joined(options)
        if parse_flag_from_env("ACCELERATE_CPU_AFFINITY"):
            devices.bind_to_nearby_cores(device)
        self.debug = parse_flag_from_env("ACCELERATE_DEBUG_MODE")
        self.device = device
        self._take(seat)

    def _take(self, seat: Seat | None) -> None:
        self.backend = str(dist.get_backend()) if seat else None
        seat = seat or Seat(0, 1, 0, 1)
        self.process_index, self.num_processes = seat.rank, seat.world_size
        self.local_process_index, self.local_num_processes = seat.local_rank, seat.local_size
        self.distributed_type = self.spread
        self.share_with_accelerate()

    def share_with_accelerate(self) -> None:
        accelerate_state.share_processes(self)

    @property
    def spread(self) -> DistributedType:
        """The `distributed_type` that this job has without FSDP or DeepSpeed."""
        if self.backend is None:
            return DistributedType.NO
        return DistributedType.__members__.get(f"MULTI_{self.device.type.upper()}", DistributedType.MULTI_GPU)

    @property
    def data_parallel_size(self) -> int:
        """How many different batches the job takes in a step."""
        return self.num_processes // self.ranks_per_batch

    @property
    def data_parallel_index(self) -> int:
        """Which of those batches is this rank's."""
        return self.process_index // self.ranks_per_batch

    def ensure_group(self) -> None:
        """FSDP and DeepSpeed need a process group even in a lone process. This one opens no port for a store."""
        if not group.is_joined() and self.num_processes == 1:
            seat = Seat(0, 1, 0, 1)
            group.join(seat, self.device, store=dist.HashStore())  # type: ignore[attr-defined]
            self._take(seat)

    def check_group(self) -> None:
        """Raise if the process group is not the one that this state knows: each rank would go on by itself."""
        if self.use_distributed and not group.is_joined():
            raise RuntimeError("The ranks have left the process group. Call end_training last, after the final save.")
        if group.is_joined() and dist.get_world_size() != self.num_processes:
            raise RuntimeError(
                f"The process group has {dist.get_world_size()} ranks, but the Accelerator was made before it and "
                f"counts {self.num_processes}. Call init_process_group first, or leave that to the Accelerator."
            )

    @property
    def initialized(self) -> bool:
        return bool(self._shared_state)

    @property
    def default_device(self) -> torch.device:
        """The best kind of device on this machine."""
        return torch.device(devices.accelerator_type() or "cpu")

    def set_device(self) -> None:
        """Make this rank's device the current one, as a new thread needs."""
        if self.device.type != "cpu" and self.device.index is not None:
            torch.accelerator.set_device_index(self.device.index)

    @staticmethod
    def _reset_state() -> None:
        PartialState._shared_state.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def __repr__(self) -> str:
        return (
            f"Distributed environment: {self.distributed_type.value}, backend {self.backend}\n"
            f"Process {self.process_index} of {self.num_processes}, local process {self.local_process_index}\n"
            f"Device: {self.device}\n"
        )


def _warn_already_joined(options: dict[str, Any]) -> None:
    warn(
        f"The process group already exists, so these settings have no effect: {', '.join(options)}. Pass them earlier."
    )


class AcceleratorState(Processes):
    """The precision and the plugins that the latest `Accelerator` chose, and everything in `PartialState`."""

    _shared_state: ClassVar[dict[str, Any]] = {}

    mixed_precision: str
    dynamo_plugin: TorchDynamoPlugin
    fsdp_plugin: FullyShardedDataParallelPlugin | None
    deepspeed_plugin: DeepSpeedPlugin | None
    parallelism_config: ParallelismConfig | None
    processes: PartialState

    get_deepspeed_plugin = Refused(unsupported.ONE_ENGINE)
    select_deepspeed_plugin = Refused(unsupported.ONE_ENGINE)

    def __init__(self) -> None:
        self.__dict__ = self._shared_state
        if not self._shared_state:
            raise ValueError(
                "There is no AcceleratorState before the first Accelerator(). Use PartialState() until then."
            )

    @classmethod
    def configure(
        cls,
        cpu: bool,
        group_options: dict[str, Any],
        mixed_precision: str | None,
        dynamo: TorchDynamoPlugin | None,
        fsdp: FullyShardedDataParallelPlugin | None,
        deepspeed: DeepSpeedPlugin | None,
        mesh: ParallelismConfig | None,
    ) -> "AcceleratorState":
        """Each setting is the argument, else the previous `Accelerator`'s, else the launcher's."""
        earlier = cls._shared_state
        if fsdp is None and deepspeed is None:
            fsdp, deepspeed = (earlier["fsdp_plugin"], earlier["deepspeed_plugin"]) if earlier else _launched_plugins()
        if fsdp and deepspeed:
            raise ValueError("Both FSDP and DeepSpeed are turned on. Choose one.")
        mesh = mesh or earlier.get("parallelism_config") or _launched_mesh()
        if mesh and deepspeed and mesh.total_size > 1:
            unsupported.refuse("a `ParallelismConfig` under DeepSpeed", unsupported.ON_DEEPSPEED)
        if mesh and mesh.needs_fsdp:
            fsdp = fsdp or FullyShardedDataParallelPlugin(fsdp_version=2)
        asked = mixed_precision or earlier.get("mixed_precision") or environment.text("ACCELERATE_MIXED_PRECISION")
        precision = PrecisionType(asked or "no").value
        if mesh and mesh.tp_enabled and precision == "fp16":
            unsupported.refuse("fp16 with tensor parallelism", "torch's loss scaler cannot mix meshes. Use bf16.")
        if fsdp and fsdp.offloads and not cpu and not group.is_joined():
            group_options = _with_host_backend(group_options)
        processes = PartialState(cpu, **group_options)
        processes.distributed_type = processes.spread
        if mesh:
            mesh.fit_to(processes.num_processes, has_fsdp=fsdp is not None)
            mesh.get_device_mesh(processes.device.type)
        processes.ranks_per_batch = mesh.non_data_parallel_size if mesh else 1
        if fsdp:
            processes.ensure_group()
            processes.distributed_type = DistributedType.FSDP
            fsdp.tell_transformers()
        if deepspeed:
            precision = deepspeed.set_mixed_precision(precision)
            _start_deepspeed(processes, deepspeed)
        dynamo = dynamo or earlier.get("dynamo_plugin") or TorchDynamoPlugin()
        earlier.update(processes=processes, mixed_precision=precision, parallelism_config=mesh)
        earlier.update(dynamo_plugin=dynamo, fsdp_plugin=fsdp, deepspeed_plugin=deepspeed)
        state = cls()
        state.share_with_accelerate()
        return state

    def share_with_accelerate(self) -> None:
        """Safe to repeat, since a script may load Accelerate at any time."""
        self.processes.share_with_accelerate()
        accelerate_state.share_settings(self)

    @property
    def device_mesh(self) -> Any:
        return self.parallelism_config and self.parallelism_config.device_mesh

    @property
    def deepspeed_plugins(self) -> DeepSpeedPlugin | None:
        return self.deepspeed_plugin

    @property
    def initialized(self) -> bool:
        return bool(self._shared_state)

    @property
    def is_fsdp2(self) -> bool:
        return self.fsdp_plugin is not None

    @staticmethod
    def _reset_state(reset_partial_state: bool = False) -> None:
        AcceleratorState._shared_state.clear()
        if reset_partial_state:
            PartialState._reset_state()

    def __getattr__(self, name: str) -> Any:
        if isinstance(member := vars(type(self)).get(name), Refused):
            return member.__get__(self)
        if not self._shared_state:
            # Accelerate's conformance script looks for these two phrases.
            raise AttributeError(
                f"`AcceleratorState` object has no attribute `{name}`. "
                "This happens if `AcceleratorState._reset_state()` ran after the Accelerator was made: make a new one."
            )
        if not hasattr(self.processes, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.processes, name)

    def __setattr__(self, name: str, value: Any) -> None:
        owner = PartialState() if name in PartialState._shared_state else self
        object.__setattr__(owner, name, value)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def __repr__(self) -> str:
        return f"{self.processes!r}Mixed precision: {self.mixed_precision}\n"


def is_initialized() -> bool:
    """Whether an `Accelerator` has been made."""
    return bool(AcceleratorState._shared_state)


def _launched_plugins() -> tuple[FullyShardedDataParallelPlugin | None, DeepSpeedPlugin | None]:
    if parse_flag_from_env("ACCELERATE_USE_MEGATRON_LM"):
        unsupported.refuse("--use_megatron_lm", unsupported.MEGATRON)
    return (
        FullyShardedDataParallelPlugin() if parse_flag_from_env("ACCELERATE_USE_FSDP") else None,
        DeepSpeedPlugin() if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") else None,
    )


def _launched_mesh() -> ParallelismConfig | None:
    return ParallelismConfig() if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG") else None


def _with_host_backend(options: dict[str, Any]) -> dict[str, Any]:
    """Offloaded gradients live on the CPU, where NCCL cannot reduce them."""
    kind = None if parse_flag_from_env("ACCELERATE_USE_CPU") else devices.accelerator_type()
    if kind is None:
        return options
    return {"backend": f"{kind}:{dist.get_default_backend_for_device(kind)},cpu:gloo", **options}


def _start_deepspeed(processes: PartialState, plugin: DeepSpeedPlugin) -> None:
    processes.ensure_group()
    processes.distributed_type = DistributedType.DEEPSPEED
    os.environ.setdefault("LOCAL_RANK", str(processes.local_process_index))
    if processes.device.type == "cpu":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Or DeepSpeed would take a GPU that it sees.
    require("deepspeed", "ZeRO").init_distributed(dist_backend=processes.backend, auto_mpi_discovery=False)
    plugin.tell_transformers(plugin.is_zero3_init_enabled())
