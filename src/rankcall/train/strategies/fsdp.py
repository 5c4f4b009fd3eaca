"""Each rank holds a shard of the weights, gradients and optimizer states."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper, offload_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from rankcall.train import models
from rankcall.train.checkpoint import shards, tensors
from rankcall.train.checkpoint.contents import Draft
from rankcall.train.errors import UnsupportedError, warn
from rankcall.train.group import from_all_ranks
from rankcall.train.nested import map_tensors
from rankcall.train.precision import Precision
from rankcall.train.prepared import Prepared
from rankcall.train.settings.fsdp import FullyShardedDataParallelPlugin
from rankcall.train.state import AcceleratorState
from rankcall.train.strategies.base import Strategy, reject_options
from rankcall.train.strategies.fsdp_units import choose_units, unsharded_parameters

_DTYPE_NAMES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16, "fp32": torch.float32}


class FSDPStrategy(Strategy):
    """torch's `fully_shard`, which changes the model in place."""

    holds_whole_weights = False

    def __init__(self, state: AcceleratorState, precision: Precision) -> None:
        super().__init__(state, precision)
        self._mesh: DeviceMesh | None = None

    @property
    def plugin(self) -> FullyShardedDataParallelPlugin:
        assert self.state.fsdp_plugin is not None
        return self.state.fsdp_plugin

    @property
    def mesh(self) -> DeviceMesh:
        """Its last dimension is the one that weights are sharded over; a first one holds replicas."""
        if self._mesh is None:
            world, span = self.state.num_processes, self.plugin.sharding()[1]
            width = {"world": world, "rank": 1, "node": self.state.local_num_processes}[span]
            if span == "node" and len(set(from_all_ranks(width))) > 1:
                raise ValueError("Hybrid sharding needs the same number of ranks on every node. Use FULL_SHARD.")
            shape, names = ((world,), ("shard",)) if width == world else ((world // width, width), ("copy", "shard"))
            self._mesh = init_device_mesh(self.state.device.type, shape, mesh_dim_names=names)
        return self._mesh

    def prepare_model(self, model: nn.Module, place: bool, train: bool) -> nn.Module:
        inner = models.bare(model)
        if isinstance(inner, fsdp.FSDPModule):
            return model
        if not train:
            return super().prepare_model(model, place, train)
        models.check_same_on_all_ranks(inner)
        self._set_precision(inner)
        self._shard(inner)
        models.compile_in_place(model, self.state.dynamo_plugin)
        return model

    def _set_precision(self, model: nn.Module) -> None:
        if self.precision.dtype is None:
            return
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.is_floating_point():
                parameter.data = parameter.data.float()  # The shards are the master weights.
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
        for unit in [*units, model]:
            # One unit at a time, so that the device never holds the whole model.
            whole = [p for p in unit.parameters() if not models.is_sharded(p) and p not in ignored]
            if real:
                self._bring_in(whole, copies)
            # The root's weights are needed again as soon as the backward pass starts.
            fsdp.fully_shard(unit, reshard_after_forward=unit is not model and plugin.sharding()[0], **options)
            for parameter in whole:
                parameter.data = parameter.data.new_empty(0)  # The optimizer holds it until it is told of the shard.
        if plugin.forward_prefetch:
            for unit, following in pairwise(m for m in model.modules() if isinstance(m, fsdp.FSDPModule)):
                unit.set_modules_to_forward_prefetch([following])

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

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        raise UnsupportedError("Under FSDP every rank must take every step. Use even_batches=True or drop_last=True.")

    def clip_grad_norm(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float) -> Any:
        """torch's function cannot mix sharded and whole gradients, and would reduce offloaded ones on the CPU."""
        gradients: list[Any] = [parameter.grad for parameter in parameters if parameter.grad is not None]
        parts = [gradient.to_local() for gradient in gradients if models.is_sharded(gradient)]
        whole = [gradient for gradient in gradients if not models.is_sharded(gradient)]
        own, of_whole = (
            nn.utils.get_total_norm([g for g in group if g.numel()], norm_type).to(self.state.device, torch.float32)
            for group in (parts, whole)
        )
        norms = own.new_empty(self.mesh["shard"].size(), 1)
        dist.all_gather(list(norms.unbind()), own.reshape(1), self.mesh.get_group("shard"))
        total = torch.linalg.vector_norm(torch.cat([norms.flatten(), of_whole.reshape(1)]), norm_type)
        if max_norm != float("inf"):
            factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
            for gradient in parts + whole:
                gradient.mul_(factor.to(gradient.device))
        return total

    def _gathered(self, state: Any, wanted: bool) -> Any:
        """All ranks take part in gathering each tensor; only those that want it keep it. Ties are kept."""
        done: dict[int, Any] = {}

        def gather(tensor: Any) -> Any:
            if id(tensor) not in done:
                whole = tensor.detach()
                whole = whole.to(self.state.device).full_tensor() if models.is_sharded(whole) else whole
                whole = getattr(whole, "_tensor", whole)  # torchao wraps the weights that it gathers in fp8.
                done[id(tensor)] = whole.to("cpu", copy=True) if wanted else None
            return done[id(tensor)]

        gathered = map_tensors(gather, state)
        return gathered if wanted else {}

    def whole_weights(self, model: nn.Module, wanted: bool) -> dict[str, Any]:
        weights: dict[str, Any] = self._gathered(model.state_dict(keep_vars=True), wanted)
        return weights

    def save(self, draft: Draft, prepared: Prepared, weights: list[Any], safe: bool, options: dict[str, Any]) -> None:
        reject_options("save_state", options)
        if self.plugin.saves_shards and draft.is_shared:
            shards.write(draft, prepared.models, prepared.optimizers)
            return
        if self.plugin.saves_shards:
            warn("The nodes share no folder, so each saves the whole state: it could not resume from its own shards.")
        for index, model in enumerate(prepared.models):
            state = self.whole_weights(model, draft.is_mine)
            with draft.writing():
                if draft.is_mine:
                    tensors.write_weights(draft.path, index, state, safe)
        for index, optimizer in enumerate(prepared.optimizers):
            state = self._gathered(optimizer.state_dict(), draft.is_mine)
            with draft.writing():
                if draft.is_mine:
                    tensors.write_optimizer(draft.path, index, state)
