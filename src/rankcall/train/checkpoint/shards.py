"""Sharded states, through torch.distributed.checkpoint. Each rank reads just its part, however many saved it."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save

from rankcall.train.checkpoint.contents import Draft, parameters_by_key
from rankcall.train.errors import CheckpointError
from rankcall.train.models import is_sharded


def write(draft: Draft, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> None:
    """The folders have Accelerate's names, so that its `merge-weights` reads them too."""
    parts = {f"pytorch_model_fsdp_{index}": {"model": model.state_dict()} for index, model in enumerate(models)}
    parts |= {f"optimizer_{index}": {"optimizer": each.state_dict()} for index, each in enumerate(optimizers)}
    for name, state in parts.items():
        with draft.writing():
            try:
                save(state, checkpoint_id=draft.path / name)
            except CheckpointException as error:  # Raised on every rank, and not an Exception.
                raise _first_failure(error) from None


def _first_failure(error: CheckpointException) -> CheckpointError:
    rank, (cause, _) = min(error.failures.items())
    return CheckpointError(f"{type(cause).__name__} on rank {rank}: {cause}")


class _Reader:
    """Reads entries of one sharded folder by their paths, such as ("optimizer", "state", "3", "exp_avg")."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        metadata = FileSystemReader(folder).read_metadata()
        self.entries: Mapping[str, Any] = metadata.state_dict_metadata
        self.keys = {tuple(path): key for key, path in metadata.planner_data.items()}

    def _blank(self, key: str, live: Any) -> Any:
        entry = self.entries[key]
        if not hasattr(entry, "size"):
            return None  # Not a tensor; loading replaces it.
        if is_sharded(live) and live.shape == entry.size:
            return torch.empty_like(live, dtype=entry.properties.dtype, requires_grad=False)
        return torch.empty(entry.size, dtype=entry.properties.dtype)

    def read(self, wanted: Mapping[tuple[Any, ...], Any]) -> dict[tuple[Any, ...], Any]:
        """Each wanted path comes with the live tensor, if any, that it should be sharded like."""
        state = {self.keys[path]: self._blank(self.keys[path], live) for path, live in wanted.items()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                load(state, checkpoint_id=self.folder, no_dist=True)
        except CheckpointException as error:
            raise _first_failure(error) from None
        return {path: state[self.keys[path]] for path in wanted}


def read_weights(folder: Path, live: Mapping[str, Any]) -> dict[str, Any]:
    """Weights that are not sharded in `live` come whole."""
    reader = _Reader(folder)
    values = reader.read({path: live.get(path[1]) for path in reader.keys if path[0] == "model"})
    weights: dict[str, Any] = _nest(values).get("model", {})
    return weights


def read_optimizer(folder: Path, parameters: list[Any]) -> dict[str, Any]:
    """The layout comes from the files, because an optimizer has no state to load into before its first step."""
    reader = _Reader(folder)
    settings = _nest(reader.read({path: None for path in reader.keys if path[1] == "param_groups"}))
    groups = [group for _, group in sorted(settings["optimizer"]["param_groups"].items())]
    by_key = parameters_by_key(groups, parameters)
    keys = {str(key): key for key in by_key}  # Saving turns every key into a string.
    states = _nest(reader.read({path: by_key[keys[path[2]]] for path in reader.keys if path[1] == "state"}))
    saved = states.get("optimizer", {}).get("state", {})
    return {"param_groups": groups, "state": {keys[key]: state for key, state in saved.items()}}


def _nest(values: Mapping[tuple[Any, ...], Any]) -> dict[Any, Any]:
    nested: dict[Any, Any] = {}
    for path, value in values.items():
        level = nested
        for key in path[:-1]:
            level = level.setdefault(key, {})
        level[path[-1]] = value
    return nested
