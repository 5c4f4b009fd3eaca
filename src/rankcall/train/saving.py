"""The part of the `Accelerator` that writes and reads files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from rankcall.train import models
from rankcall.train.annotate import announce
from rankcall.train.checkpoint import export
from rankcall.train.checkpointer import Checkpointer, add_hook
from rankcall.train.forwarding import Forwarded
from rankcall.train.settings.options import PathLike, ProjectConfiguration
from rankcall.train.strategies.base import Strategy


class Saving:
    """Checkpoints to resume from, and weights to use afterwards."""

    _strategy: Strategy
    _checkpointer: Checkpointer

    project_configuration = Forwarded[ProjectConfiguration]("_checkpointer", "project")
    project_dir = Forwarded[Any]("project_configuration")
    logging_dir = Forwarded[Any]("project_configuration")
    save_iteration = Forwarded[int]("project_configuration", "iteration")

    @property
    def should_save_model(self) -> bool:
        """On a mesh every rank takes part in a save, as under Accelerate."""
        state = self._strategy.state
        return bool(state.is_local_main_process or state.parallelism_config)

    def save_state(
        self, output_dir: PathLike | None = None, safe_serialization: bool = True, **save_model_func_kwargs: Any
    ) -> Path:
        """Save all that was prepared or registered. The old checkpoint stays until the new one is whole.

        Under DDP rank 0 may call it alone. Where the model is sharded, every rank must call it.
        """
        return self._checkpointer.save(output_dir, safe_serialization, save_model_func_kwargs)

    def load_state(
        self,
        input_dir: PathLike | None = None,
        load_kwargs: dict[str, Any] | None = None,
        **load_model_func_kwargs: Any,
    ) -> None:
        """Load a checkpoint, by default the newest automatically named one. Call it on every rank, after `prepare`."""
        self._checkpointer.load(input_dir, load_kwargs or {}, load_model_func_kwargs)

    def register_for_checkpointing(self, *objects: Any) -> None:
        """Add objects that have `state_dict` and `load_state_dict`."""
        self._checkpointer.register(objects)

    def register_save_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`hook(models, weights, folder)` may write into the folder; what it removes from `weights` is not saved."""
        return add_hook(self._checkpointer.save_hooks, hook)

    def register_load_state_pre_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        """`hook(models, folder)` may read from the folder; what it removes from `models` is not loaded."""
        return add_hook(self._checkpointer.load_hooks, hook)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """The whole weights. Under FSDP and ZeRO-3 every rank must call it, and only rank 0's result is not empty."""
        strategy = self._strategy
        with announce("get_state_dict"):
            inner = models.bare(model) if unwrap or not strategy.holds_whole_weights else model
            return strategy.whole_weights(inner, strategy.state.is_main_process)

    def save_model(
        self,
        model: nn.Module,
        save_directory: PathLike,
        max_shard_size: int | str = "10GB",
        safe_serialization: bool = True,
    ) -> None:
        """Write the weights as Transformers loads them. Under FSDP and ZeRO-3 every rank must call it."""
        writes = export.is_writer(self.project_configuration.save_on_each_node)
        with announce("save_model"):
            weights = self._strategy.whole_weights(models.bare(model), writes)
        if writes:
            export.write_model(weights, save_directory, max_shard_size, safe_serialization)

    def save(self, obj: Any, f: Any, safe_serialization: bool = False) -> None:
        """`torch.save`, once for the job or once for each node."""
        export.save(obj, f, self.project_configuration.save_on_each_node, safe_serialization)
