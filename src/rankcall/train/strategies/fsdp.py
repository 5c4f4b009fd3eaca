"""Each rank holds a shard of the weights, gradients and optimizer states."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rankcall.train import models
from rankcall.train.errors import warn
from rankcall.train.group import from_all_ranks
from rankcall.train.mesh import use_causal_attention
from rankcall.train.precision import Precision
from rankcall.train.settings.fsdp import FullyShardedDataParallelPlugin
from rankcall.train.state import AcceleratorState
from rankcall.train.strategies.fsdp_units import choose_units, unsharded_parameters
from rankcall.train.strategies.sharded import ShardedStrategy

_DTYPE_NAMES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp32": torch.float32}


class FSDPStrategy(ShardedStrategy):
    """torch's `fully_shard`, which changes the model in place."""

    def __init__(self, state: AcceleratorState, precision: Precision) -> None:
        super().__init__(state, precision)
        self._mesh: DeviceMesh | None = None

    @property
    def plugin(self) -> FullyShardedDataParallelPlugin:
        assert self.state.fsdp_plugin is not None
        return self.state.fsdp_plugin

    @property
    def saves_shards(self) -> bool:
        return self.plugin.saves_shards

    @property
    def mesh(self) -> DeviceMesh:
        """Its last dimension is the one that weights are sharded over; a first one holds replicas."""
        config = self.state.parallelism_config
        if self._mesh is None and config and config.needs_fsdp:
            self._mesh = config.fsdp_mesh
        if self._mesh is None:
            world, span = self.state.num_processes, self.plugin.sharding()[1]
            span = "rank" if config and config.dp_replicate_enabled else span
            width = {"world": world, "rank": 1, "node": self.state.local_num_processes}[span]
            if span == "node" and len(set(from_all_ranks(width))) > 1:
                raise ValueError("Hybrid sharding needs the same number of ranks on every node. Use FULL_SHARD.")
            shape, names = ((world,), ("shard",)) if width == world else ((world // width, width), ("copy", "shard"))
            self._mesh = init_device_mesh(self.state.device.type, shape, mesh_dim_names=names)
        return self._mesh

    def prepare_model(self, model: nn.Module, place: bool, train: bool) -> nn.Module:
        inner = models.bare(model)
        if isinstance(inner, fsdp.FSDPModule):
            self.gather_in_save_pretrained(inner)
            return model
        if not train:
            return super().prepare_model(model, place, train)
        models.check_same_on_all_ranks(inner)
        self.check_tensor_parallel(inner)
        if self.state.parallelism_config and self.state.parallelism_config.cp_enabled:
            use_causal_attention(inner)
        self._set_precision(inner)
        self._shard(inner)
        self.gather_in_save_pretrained(inner)
        models.compile_in_place(model, self.state.dynamo_plugin)
        return model

    def _set_precision(self, model: nn.Module) -> None:
        if self.precision.dtype is None:
            return
        for parameter in model.parameters():
            if not parameter.requires_grad or not parameter.is_floating_point() or parameter.dtype is torch.float32:
                continue
            # The shards are the master weights. Assigning to a DTensor's `data` would leave its local part as it was.
            if models.is_sharded(parameter):
                torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().float()))  # type: ignore[no-untyped-call]
            else:
                parameter.data = parameter.data.float()
        self.precision.convert_to_fp8(model, sharded=True)
        if self.plugin.fsdp_version == 1:  # Accelerate adds autocast to FSDP1's own casts, but not to FSDP2's.
            self.precision.wrap_forward(model)

    def _precision_policy(self) -> fsdp.MixedPrecisionPolicy:
        given = self.plugin.mixed_precision_policy
        if isinstance(given, fsdp.MixedPrecisionPolicy):
            return given
        if isinstance(given, str) and given not in _DTYPE_NAMES:
            raise ValueError(f"mixed_precision_policy is {given!r}. Choose one of: {', '.join(_DTYPE_NAMES)}.")
        if given is None or isinstance(given, str):
            dtype = self.precision.dtype if given is None else _DTYPE_NAMES[given]
            return fsdp.MixedPrecisionPolicy(dtype, dtype)
        values = given if isinstance(given, dict) else vars(given)  # FSDP1's MixedPrecision
        if values.get("buffer_dtype") not in (None, torch.float32):
            warn("buffer_dtype has no effect: rankcall runs FSDP2, which leaves buffers as they are.")
        return fsdp.MixedPrecisionPolicy(
            values.get("param_dtype"), values.get("reduce_dtype"), values.get("output_dtype")
        )

    def _offload_policy(self) -> fsdp.OffloadPolicy:
        if isinstance(self.plugin.cpu_offload, fsdp.OffloadPolicy):
            return self.plugin.cpu_offload
        pinned = self.state.device.type != "cpu"
        return fsdp.CPUOffloadPolicy(pin_memory=pinned) if self.plugin.offloads else fsdp.OffloadPolicy()

    def _shard(self, model: nn.Module) -> None:
        plugin = self.plugin
        ignored = unsharded_parameters(model, plugin)
        units = self._checkpoint_activations(model, choose_units(model, plugin))
        # A model that is on the meta device even on rank 0 gets its weights from the script, after `prepare`.
        real = not from_all_ranks(any(parameter.is_meta for parameter in model.parameters()))[0]
        copies = real and bool(plugin.sync_module_states or plugin.cpu_ram_efficient_loading)
        options: dict[str, Any] = {"mesh": self.mesh, "ignored_params": ignored}
        options |= {"mp_policy": self._precision_policy(), "offload_policy": self._offload_policy()}
        if real:
            self._bring_in([*model.buffers(), *(p for p in model.parameters() if p in ignored)], copies)
        if copies:
            self._copy_tensor_parallel_parts(model)
        for unit in [*units, model]:
            # One unit at a time, so that the device never holds the whole model.
            whole = [p for p in unit.parameters() if not models.is_sharded(p) and p not in ignored]
            if real:
                self._bring_in(whole, copies)
            # The root's weights are needed again as soon as the backward pass starts.
            fsdp.fully_shard(unit, reshard_after_forward=unit is not model and plugin.sharding()[0], **options)
            # Asked for an average, the Gloo of torch 2.8 returns the sum. FSDP's source warns of NCCL's on one rank.
            if self.state.device.type == "cpu" or self.mesh.shape[-1] == 1:
                unit.set_force_sum_reduction_for_comms(True)  # type: ignore[operator]
            for parameter in whole:
                parameter.data = parameter.data.new_empty(0)  # The optimizer holds it until it is told of the shard.
        if plugin.forward_prefetch:
            for unit, following in pairwise(m for m in model.modules() if isinstance(m, fsdp.FSDPModule)):
                unit.set_modules_to_forward_prefetch([following])

    def _copy_tensor_parallel_parts(self, model: nn.Module) -> None:
        """Every tensor-parallel group starts from the weights of the first."""
        for parameter in model.parameters():
            if getattr(models.mesh_of(parameter), "mesh_dim_names", None) == ("tp",):
                part = parameter.detach().to_local()  # type: ignore[attr-defined]
                for group in self.mesh.get_all_groups():
                    dist.broadcast(part, dist.get_global_rank(group, 0), group)

    def _bring_in(self, whole: Iterable[torch.Tensor], from_rank_0: bool) -> None:
        """Move tensors to the device without changing their identity, which ties and optimizers rest on."""
        for tensor in whole:
            if tensor.is_meta:
                blank = torch.empty_like(tensor, device=self.state.device)
                blank = nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank
                torch.utils.swap_tensors(tensor, blank)  # type: ignore[no-untyped-call]
            tensor.data = tensor.data.to(self.state.device).contiguous()
            if from_rank_0:
                dist.broadcast(tensor.data, src=0)

    def _checkpoint_activations(self, model: nn.Module, units: dict[str, nn.Module]) -> list[nn.Module]:
        """Wrap the outermost units so that their activations are computed again, and return all units."""
        if self.plugin.activation_checkpointing:
            if not units:
                warn("activation_checkpointing has no effect: the wrap policy picks no module. Set auto_wrap_policy.")
            for name in [name for name in units if not any(name.startswith(f"{outer}.") for outer in units)]:
                wrapped = checkpoint_wrapper(units[name])
                units[name] = offload_wrapper(wrapped) if self.plugin.activation_checkpointing_offload else wrapped
                model.set_submodule(name, units[name])
        return list(units.values())

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        inner = models.bare(model)
        if not isinstance(inner, fsdp.FSDPModule):
            yield
            return
        inner.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            inner.set_requires_gradient_sync(True)
