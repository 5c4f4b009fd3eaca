"""The strategy of one process. The others override what they do differently."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from rankcall.train import models
from rankcall.train.checkpoint import tensors
from rankcall.train.checkpoint.contents import Draft, Saved
from rankcall.train.precision import Precision
from rankcall.train.prepared import Prepared
from rankcall.train.state import AcceleratorState


class Strategy:
    """Prepares models, runs the backward pass, and reads and writes weights and optimizer states."""

    holds_whole_weights = True
    """Whether each rank has all the weights, so that checkpoint hooks may take them over."""

    def __init__(self, state: AcceleratorState, precision: Precision) -> None:
        self.state = state
        self.precision = precision

    def prepare_together(self, objects: list[Any], prepared: Prepared) -> list[Any]:
        """A first look at all the arguments of `prepare`. What is left unprepared is then prepared one by one."""
        return objects

    def prepare_model(self, model: nn.Module, place: bool, train: bool) -> nn.Module:
        inner = models.bare(model)
        self.precision.convert_to_fp8(inner, sharded=False)
        self.precision.wrap_forward(inner)
        # bitsandbytes models cannot be moved, and a device map has placed its model already.
        quantized = getattr(inner, "is_loaded_in_8bit", False) or getattr(inner, "is_loaded_in_4bit", False)
        if place and not quantized and not models.spans_devices(inner):
            model.to(self.state.device)
        if train:
            model = self.distribute(model)
        models.compile_in_place(model, self.state.dynamo_plugin)
        return model

    def distribute(self, model: nn.Module) -> nn.Module:
        return model

    def no_sync(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Backward passes inside the block exchange no gradients."""
        return nullcontext()

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        """Ranks may take unequal numbers of steps inside the block."""
        return nullcontext()

    def backward(self, loss: torch.Tensor, batches_per_step: int, **kwargs: Any) -> None:
        if batches_per_step != 1:
            loss = loss / batches_per_step
        if self.precision.scaler is not None:
            loss = self.precision.scaler.scale(loss)
        loss.backward(**kwargs)  # type: ignore[no-untyped-call]

    def clip_grad_norm(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float) -> Any:
        if max_norm == float("inf"):  # Only the norm is wanted, and inf / inf would spoil the gradients.
            return nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], norm_type)
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def clip_grad_value(self, parameters: Iterable[torch.Tensor], limit: float) -> None:
        nn.utils.clip_grad_value_(parameters, limit)

    def whole_weights(self, model: nn.Module, wanted: bool) -> dict[str, Any]:
        """The unsharded state dict. Where not `wanted`, a strategy that has to gather it may return an empty one."""
        return models.state_with_offloaded(model)

    def save(self, draft: Draft, prepared: Prepared, weights: list[Any], safe: bool, options: dict[str, Any]) -> None:
        """Write the `weights` that the hooks have left, and the optimizers."""
        reject_options("save_state", options)
        with draft.writing():
            if draft.is_mine:
                for index, state in enumerate(weights):
                    tensors.write_weights(draft.path, index, state, safe)
                for index, optimizer in enumerate(prepared.optimizers):
                    tensors.write_optimizer(draft.path, index, optimizer.state_dict())

    def load(self, saved: Saved, prepared: Prepared, left: list[nn.Module], options: dict[str, Any]) -> None:
        """Read the models that the hooks have `left`, and the optimizers."""
        for index, model in enumerate(left if self.holds_whole_weights else prepared.models):
            tensors.load_weights(saved, index, model, **options)
        for index, optimizer in enumerate(prepared.optimizers):
            tensors.load_optimizer(saved, index, optimizer)

    def release(self) -> None:
        """Let go of every model."""


def reject_options(call: str, options: dict[str, Any]) -> None:
    if options:
        raise TypeError(f"`{call}` takes {', '.join(options)} only under DeepSpeed. Leave that out.")
