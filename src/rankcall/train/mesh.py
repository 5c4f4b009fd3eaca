"""The part of the `Accelerator` that deals with the device mesh."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from rankcall.train.forwarding import Forwarded
from rankcall.train.settings.parallelism import ParallelismConfig
from rankcall.train.state import AcceleratorState


class Mesh:
    """Where this rank is in the mesh of a `ParallelismConfig`."""

    state: AcceleratorState

    parallelism_config = Forwarded[ParallelismConfig | None]("state")
    torch_device_mesh = Forwarded[Any]("state", "device_mesh")

    def _rank_along(self, dimension: str) -> int:
        if self.parallelism_config is None:
            raise RuntimeError("This job has no mesh. Give the Accelerator a parallelism_config, or use process_index.")
        enabled = self.parallelism_config.size_of(dimension) > 1
        return int(self.torch_device_mesh.get_local_rank(dimension)) if enabled else 0

    @property
    def data_parallel_rank(self) -> int:
        """As under Accelerate, this counts the replicas only."""
        return self._rank_along("dp_replicate")

    @property
    def data_parallel_shard_rank(self) -> int:
        return self._rank_along("dp_shard")

    @property
    def context_parallel_rank(self) -> int:
        return self._rank_along("cp")

    @property
    def tensor_parallel_rank(self) -> int:
        return self._rank_along("tp")

    @contextmanager
    def maybe_context_parallel(
        self,
        buffers: list[torch.Tensor] | None = None,
        buffer_seq_dims: list[int] | None = None,
        no_restore_buffers: set[torch.Tensor] | None = None,
    ) -> Iterator[None]:
        """With `cp_size`, each rank keeps its part of the `buffers`' sequences, and attention spans the ranks.

        Put both the forward and the backward pass in the block. Without `cp_size` it does nothing.
        """
        config = self.parallelism_config
        if config is None or not config.cp_enabled:
            yield
            return
        from torch.distributed.tensor.experimental import _attention, context_parallel

        _attention.set_rotate_method(config.cp_handler.cp_comm_strategy)
        with context_parallel(
            self.torch_device_mesh["cp"],
            buffers=buffers,
            buffer_seq_dims=buffer_seq_dims,
            no_restore_buffers=no_restore_buffers,
        ):
            yield


def use_causal_attention(model: nn.Module) -> None:
    """torch's context parallelism takes no attention mask, so Transformers' layers are told to mask causally."""
    if not getattr(model, "supports_context_parallel", True):
        raise ValueError(
            f"{type(model).__name__} says that it cannot run with context parallelism, which has full causal "
            "attention only. Set cp_size to 1."
        )
    for name, module in model.named_modules():
        if name.endswith("self_attn"):
            module.register_forward_pre_hook(_without_mask, with_kwargs=True, prepend=True)


def _without_mask(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"attention_mask": None, "is_causal": True} if "attention_mask" in kwargs else kwargs
