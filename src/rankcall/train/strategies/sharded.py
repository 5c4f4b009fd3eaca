"""What FSDP and tensor parallelism share: weights are DTensors, of which each rank holds a part."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from rankcall.train import models
from rankcall.train.annotate import announce
from rankcall.train.checkpoint import shards, tensors
from rankcall.train.checkpoint.contents import Draft
from rankcall.train.errors import UnsupportedError, warn
from rankcall.train.nested import map_tensors
from rankcall.train.prepared import Prepared
from rankcall.train.strategies.base import Strategy, reject_options


class ShardedStrategy(Strategy):
    """Clips, gathers and saves DTensors on any mesh."""

    holds_whole_weights = False

    @property
    def saves_shards(self) -> bool:
        return True

    def check_tensor_parallel(self, model: nn.Module) -> None:
        """The script splits the model, since only it knows the plan. Here the split must fit `tp_size`."""
        config = self.state.parallelism_config
        if config is None or not config.tp_enabled:
            return
        meshes = {models.mesh_of(parameter) for parameter in model.parameters()} - {None}
        sizes = {mesh.shape[-1] for mesh in meshes}
        if sizes and config.tp_size not in sizes:
            raise ValueError(f"tp_size is {config.tp_size}, but this model is split over {max(sizes)} ranks.")
        if not sizes and any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError(
                f"tp_size is {config.tp_size}, but this model has no tensor-parallel weights. Split it before "
                "`prepare`, with `parallelize_module(model, accelerator.torch_device_mesh['tp'], plan)` or with "
                "Transformers' `from_pretrained(..., distributed_config=DistributedConfig(tp_size=...))`."
            )

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        raise UnsupportedError(
            "With a sharded model every rank must take every step. Use even_batches=True or drop_last=True."
        )

    def clip_grad_norm(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float) -> Any:
        """torch's function cannot mix meshes or whole gradients, and would reduce offloaded ones on the CPU."""
        by_groups = self._local_gradients(parameters)
        norms = [torch.zeros((), device=self.state.device)]
        for groups, parts in by_groups.items():
            norm = nn.utils.get_total_norm([part for part in parts if part.numel()], norm_type)
            norm = norm.to(self.state.device, torch.float32)
            for group in groups:
                gathered = norm.new_empty(group.size(), 1)
                dist.all_gather(list(gathered.unbind()), norm.reshape(1), group)
                norm = torch.linalg.vector_norm(gathered, norm_type)
            norms.append(norm)
        total = torch.linalg.vector_norm(torch.stack(norms), norm_type)
        if max_norm != float("inf"):
            factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
            for parts in by_groups.values():
                for part in parts:
                    part.mul_(factor.to(part.device))
        return total

    def clip_grad_value(self, parameters: Iterable[torch.Tensor], limit: float) -> None:
        for parts in self._local_gradients(parameters).values():
            for part in parts:
                part.clamp_(-limit, limit)

    def _local_gradients(self, parameters: Iterable[Any]) -> dict[tuple[Any, ...], list[torch.Tensor]]:
        """This rank's part of each gradient, under the process groups over which that gradient is split."""
        by_groups: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        for parameter in parameters:
            gradient, groups = parameter.grad, []
            if models.is_sharded(gradient):
                if any(place.is_partial() for place in gradient.placements):  # As under sequence parallelism.
                    gradient = parameter.grad = gradient.redistribute(placements=parameter.placements)
                split = [dim for dim, place in enumerate(gradient.placements) if not place.is_replicate()]
                gradient, groups = gradient.to_local(), [gradient.device_mesh.get_group(dim) for dim in split]
            if gradient is not None:
                by_groups.setdefault(tuple(groups), []).append(gradient)
        return by_groups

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

    def gather_in_save_pretrained(self, model: Any) -> None:
        """Transformers, PEFT and diffusers would write this rank's shards, and fail at the end of the training."""
        own = getattr(model, "save_pretrained", None)
        gathers_by_itself = getattr(getattr(model, "config", None), "distributed_config", None) is not None
        if own is not None and not gathers_by_itself and "save_pretrained" not in vars(model):
            model.save_pretrained = update_wrapper(partial(self._save_pretrained, model, own), own)

    def _save_pretrained(self, model: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(own).bind(*args, **kwargs).arguments | kwargs
        if given.get("state_dict") is not None or not any(map(models.is_sharded, model.parameters())):
            return own(*args, **kwargs)
        writes = self.state.is_local_main_process if given.get("is_main_process") else self.state.is_main_process
        with announce("save_pretrained"):
            weights = self.whole_weights(model, writes)
        if not writes:
            return None
        model.state_dict = lambda *_, **__: dict(weights)  # diffusers takes no `state_dict` argument.
        try:
            return own(*args, **kwargs)
        finally:
            del model.state_dict

    def save(self, draft: Draft, prepared: Prepared, weights: list[Any], safe: bool, options: dict[str, Any]) -> None:
        reject_options("save_state", options)
        if self.saves_shards and draft.is_shared:
            shards.write(draft, prepared.models, prepared.optimizers)
            return
        if self.saves_shards:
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


class TensorParallelStrategy(ShardedStrategy):
    """All ranks work on one batch, with a model that the script has split. No gradients need averaging."""

    def distribute(self, model: nn.Module) -> nn.Module:
        models.check_same_on_all_ranks(model)
        self.check_tensor_parallel(model)
        for tensor in (*model.parameters(), *model.buffers()):
            if not models.is_sharded(tensor) and tensor.device.type == self.state.device.type:
                whole = tensor.detach().contiguous()
                dist.broadcast(whole, src=0)  # Each rank computes with its own copy, so all must start alike.
                tensor.detach().copy_(whole)
        self.gather_in_save_pretrained(models.bare(model))
        return model
