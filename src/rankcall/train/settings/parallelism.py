"""How the ranks are arranged in a mesh: replicas of shards of context- and tensor-parallel groups."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from rankcall.train import environment, unsupported
from rankcall.train.errors import warn

# From the outermost to the innermost, so that tensor-parallel ranks, which talk the most, share a node.
_DIMENSIONS = ("dp_replicate", "dp_shard", "cp", "tp")


@dataclass
class TorchTensorParallelConfig:
    """The options of tensor parallelism."""

    enable_async_tp: bool = False

    def __post_init__(self) -> None:
        if self.enable_async_tp:
            warn("enable_async_tp has no effect, as in Accelerate.")


@dataclass
class TorchContextParallelConfig:
    """How context-parallel ranks exchange keys and values: `allgather` or `alltoall`."""

    cp_comm_strategy: str | None = None

    def __post_init__(self) -> None:
        chosen = self.cp_comm_strategy or environment.text("PARALLELISM_CONFIG_CP_COMM_STRATEGY") or "allgather"
        if chosen not in ("allgather", "alltoall"):
            raise ValueError(f"cp_comm_strategy is {chosen!r}. Choose allgather or alltoall.")
        self.cp_comm_strategy = chosen


def _is_enabled(dimension: str) -> Any:
    return property(lambda config: config.size_of(dimension) > 1)


def _enabled_among(*dimensions: str) -> Any:
    return property(lambda config: [name for name in dimensions if config.size_of(name) > 1])


def _product_of(*dimensions: str) -> Any:
    return property(lambda config: math.prod(map(config.size_of, dimensions)))


@dataclass
class ParallelismConfig:
    """A size that is left out comes from the launcher's `PARALLELISM_CONFIG_*` variables, or else is 1."""

    dp_replicate_size: int | None = None
    dp_shard_size: int | None = None
    tp_size: int | None = None
    cp_size: int | None = None
    cp_backend: str | None = None
    sp_size: int | None = None
    sp_backend: str | None = None
    tp_handler: Any = None
    cp_handler: Any = None
    sp_handler: Any = None

    dp_replicate_enabled = _is_enabled("dp_replicate")
    dp_shard_enabled = _is_enabled("dp_shard")
    tp_enabled = _is_enabled("tp")
    cp_enabled = _is_enabled("cp")
    sp_enabled = _is_enabled("sp")
    dp_dim_names = _enabled_among("dp_replicate", "dp_shard")
    non_dp_dim_names = _enabled_among("tp", "cp")
    dp_shard_cp_dim_names = _enabled_among("dp_shard", "cp")
    dp_cp_dim_names = _enabled_among("dp_replicate", "dp_shard", "cp")
    active_mesh_dims = _enabled_among("dp_replicate", "dp_shard", "tp", "cp")
    total_size = _product_of(*_DIMENSIONS)
    data_parallel_size = _product_of("dp_replicate", "dp_shard")
    non_data_parallel_size = _product_of("tp", "cp")

    def __post_init__(self) -> None:
        for name in (*_DIMENSIONS, "sp"):
            size = getattr(self, f"{name}_size")
            size = environment.integer(f"PARALLELISM_CONFIG_{name.upper()}_SIZE", 1) if size is None else size
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name}_size is {size!r}. Give a whole number, 1 or more.")
            setattr(self, f"{name}_size", size)
        self.cp_backend = self.cp_backend or environment.text("PARALLELISM_CONFIG_CP_BACKEND") or "torch"
        self.sp_backend = self.sp_backend or "deepspeed"
        if self.cp_backend != "torch":
            raise ValueError(f"cp_backend is {self.cp_backend!r}. The only one is 'torch'.")
        if self.sp_enabled:
            unsupported.refuse("sequence parallelism (sp_size)", unsupported.ON_DEEPSPEED)
        if self.tp_enabled:
            self.tp_handler = self.tp_handler or TorchTensorParallelConfig()
        if self.cp_enabled:
            self.cp_handler = self.cp_handler or TorchContextParallelConfig()
        self.device_mesh: Any = None

    def size_of(self, dimension: str) -> int:
        return int(getattr(self, f"{dimension}_size"))

    @property
    def needs_fsdp(self) -> bool:
        """DDP cannot wrap tensor-parallel weights. FSDP with shards of one rank replicates them instead."""
        return bool(self.dp_shard_cp_dim_names or (self.dp_replicate_enabled and self.tp_enabled))

    @property
    def fsdp_dim_names(self) -> list[str]:
        return ["dp_replicate", "dp_shard_cp"] if self.dp_replicate_enabled else ["dp_shard_cp"]

    @property
    def _shard_dim_names(self) -> list[str]:
        return list(self.dp_shard_cp_dim_names) or (["dp_shard"] if self.needs_fsdp else [])

    @property
    def fsdp_mesh(self) -> Any:
        """torch warns of slicing by a joint dimension, so that is used only where it joins two."""
        shards = self._shard_dim_names if len(self._shard_dim_names) == 1 else ["dp_shard_cp"]
        return self.device_mesh[(*self.fsdp_dim_names[:-1], *shards)]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def build_device_mesh(self, device_type: str) -> Any:
        """Every rank must call this. The mesh also has the joint dimensions `dp`, `dp_shard_cp` and `dp_cp`."""
        from torch.distributed.device_mesh import init_device_mesh

        shards = self._shard_dim_names
        names = tuple(name for name in _DIMENSIONS if name in self.active_mesh_dims + shards)
        if not names:
            return None
        mesh = init_device_mesh(device_type, tuple(map(self.size_of, names)), mesh_dim_names=names)
        for joint, parts in {"dp": self.dp_dim_names, "dp_shard_cp": shards, "dp_cp": self.dp_cp_dim_names}.items():
            if parts:
                mesh[tuple(parts)]._flatten(joint)
        return mesh

    def get_device_mesh(self, device_type: str | None = None) -> Any:
        """The mesh, which is built at the first call."""
        if self.device_mesh is None:
            if device_type is None:
                raise ValueError("There is no mesh yet. Pass the type of the ranks' device, such as 'cuda'.")
            self.device_mesh = self.build_device_mesh(device_type)
        return self.device_mesh

    def _validate_accelerator(self, accelerator: Any) -> None:
        """Accelerate's own `Accelerator` calls this on the config that it finds in its state."""
        self.fit_to(accelerator.num_processes, accelerator.is_fsdp2)

    def fit_to(self, ranks: int, has_fsdp: bool) -> None:
        """With no size given, all ranks are data-parallel."""
        if self.total_size == 1:
            setattr(self, "dp_shard_size" if has_fsdp else "dp_replicate_size", ranks)
        if self.total_size != ranks:
            sizes = " x ".join(f"{name}_size {self.size_of(name)}" for name in self.active_mesh_dims)
            raise ValueError(
                f"ParallelismConfig needs {self.total_size} ranks ({sizes}), and this job has {ranks}. "
                "Change the sizes, or the launcher's num_processes."
            )
        if has_fsdp and self.tp_enabled and not self.needs_fsdp:
            raise ValueError(
                f"FSDP is on, but tp_size {self.tp_size} leaves it no ranks to shard over. "
                "Turn FSDP off, or lower tp_size and raise dp_shard_size."
            )
