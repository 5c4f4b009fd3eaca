"""The part of the `Accelerator` that a training step calls."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from rankcall.train.accumulation import GradientState
from rankcall.train.data.samplers import BatchSamplerShard
from rankcall.train.errors import warn
from rankcall.train.forwarding import Forwarded
from rankcall.train.precision import Precision
from rankcall.train.prepared import Prepared
from rankcall.train.settings.options import AutocastKwargs
from rankcall.train.strategies.base import Strategy
from rankcall.train.strategies.ddp import trigger_sync_in_backward

Parameters = torch.Tensor | Iterable[torch.Tensor]


class Stepping:
    """Accumulation, the backward pass and clipping. These run for every batch, so they do little else."""

    gradient_state: GradientState
    _strategy: Strategy
    _precision: Precision
    _prepared: Prepared

    sync_gradients = Forwarded[bool]("gradient_state")
    gradient_accumulation_steps = Forwarded[int]("gradient_state", "num_steps")
    step = Forwarded[int]("_prepared")
    scaler = Forwarded[Any]("_precision")
    mixed_precision = Forwarded[str]("_precision", "name")

    trigger_sync_in_backward = staticmethod(trigger_sync_in_backward)

    @property
    def native_amp(self) -> bool:
        """Whether `autocast` does anything."""
        return self._precision.dtype is not None

    @native_amp.setter
    def native_amp(self, enabled: bool) -> None:
        """diffusers' scripts turn it off on MPS, before `prepare`."""
        if enabled and not self.native_amp:
            raise ValueError("native_amp cannot be turned on. Give the Accelerator a mixed_precision.")
        if not enabled:
            self._precision.dtype = self._precision.scaler = None

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """Whether fp16 gradients overflowed in the last step."""
        return any(optimizer.step_was_skipped for optimizer in self._prepared.optimizers)

    @contextmanager
    def accumulate(self, *models: nn.Module) -> Iterator[None]:
        """Wrap one batch. Gradients are exchanged, and optimizers and schedulers move, only when a step is complete."""
        gradients, prepared = self.gradient_state, self._prepared
        prepared.step = gradients.advance(prepared.step)
        if gradients.sync_gradients or gradients.plugin.sync_each_batch:
            yield
            return
        with ExitStack() as stack:
            for model in models:
                stack.enter_context(self._strategy.no_sync(model))
            yield

    def no_sync(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Forward and backward passes in the block exchange no gradients."""
        return self._strategy.no_sync(model)

    def autocast(self, autocast_handler: AutocastKwargs | None = None) -> AbstractContextManager[Any]:
        """Mixed precision for code outside a prepared model's forward pass."""
        return self._precision.autocast(autocast_handler)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """`loss.backward()`, with the loss divided by the accumulation steps and, under fp16, scaled."""
        self._strategy.backward(loss, self.gradient_state.plugin.num_steps, **kwargs)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Undo fp16's loss scaling for one optimizer, several, or all. Clipping does this by itself."""
        scaler = self._precision.scaler
        if scaler is not None:
            chosen = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
            for each in self._prepared.optimizers if optimizer is None else chosen:
                scaler.unscale_(getattr(each, "optimizer", each))

    def clip_grad_norm_(self, parameters: Parameters, max_norm: float, norm_type: float = 2) -> Any:
        """Clip by the norm over all shards, and return that norm."""
        self.unscale_gradients()
        return self._strategy.clip_grad_norm(_listed(parameters), max_norm, float(norm_type))

    def clip_grad_value_(self, parameters: Parameters, clip_value: float) -> None:
        self.unscale_gradients()
        self._strategy.clip_grad_value(_listed(parameters), clip_value)

    @contextmanager
    def join_uneven_inputs(self, joinables: Sequence[Any], even_batches: bool | None = None) -> Iterator[None]:
        """Let ranks take unequal numbers of steps under DDP. `even_batches` overrides the loaders' in the block."""
        shards = [loader.delivery.shard for loader in self._prepared.loaders]
        before = {shard: shard.even_batches for shard in shards if isinstance(shard, BatchSamplerShard)}
        if even_batches is False and len(before) < len(shards) and self._strategy.state.use_distributed:
            warn("even_batches=False has no effect on dispatched loaders and iterable data sets.")
        even = self._prepared.loader_options.even_batches if even_batches is None else even_batches
        with ExitStack() as stack:
            for shard, value in before.items():
                stack.callback(setattr, shard, "even_batches", value)
                shard.even_batches = value if even_batches is None else even_batches
            # An unprepared loader may be uneven whatever the setting says, and DDP can always join.
            if not even or self._strategy.holds_whole_weights:
                stack.enter_context(self._strategy.join(joinables))
            yield


def _listed(parameters: Parameters) -> Iterable[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else parameters
