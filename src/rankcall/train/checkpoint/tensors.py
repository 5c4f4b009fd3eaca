"""Weights and optimizer states, to and from files. Whole and sharded ones both load into either kind of model."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rankcall.train.availability import require
from rankcall.train.checkpoint.contents import Saved, numbered, parameters_by_key
from rankcall.train.errors import CheckpointError
from rankcall.train.models import is_sharded, plain_name


def for_safetensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory. A tied weight keeps its first name; other views are copied."""
    kept: dict[str, torch.Tensor] = {}
    views, storages = set(), set()
    for name, tensor in state.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(
                f"safetensors cannot hold {name}, a {type(tensor).__name__}. Pass safe_serialization=False."
            )
        storage = (tensor.device, tensor.untyped_storage().data_ptr())
        view = (storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        if view not in views or not tensor.numel():
            whole = tensor.untyped_storage().nbytes() == tensor.nbytes and storage not in storages
            kept[name] = tensor.contiguous() if whole else tensor.clone(memory_format=torch.contiguous_format)
        views.add(view)
        storages.add(storage)
    return kept


def write_file(state: Any, path: Path, safe: bool, metadata: Mapping[str, str] | None = None) -> None:
    if safe:
        header = {"format": "pt", **(metadata or {})}
        require("safetensors.torch", "Saving weights").save_file(for_safetensors(state), path, header)
    else:
        torch.save(state, path)


def write_weights(folder: Path, index: int, state: Mapping[str, Any], safe: bool) -> None:
    name = numbered("model", index, ".safetensors") if safe else numbered("pytorch_model", index, ".bin")
    write_file(state, folder / name, safe)


def write_optimizer(folder: Path, index: int, state: Mapping[str, Any]) -> None:
    torch.save(state, folder / numbered("optimizer", index, ".bin"))


def fit(value: Any, live: Any) -> Any:
    """This rank's shard of a whole tensor if `live` is sharded; else the value itself. No rank communicates."""
    if not is_sharded(live) or is_sharded(value) or getattr(value, "shape", None) != live.shape:
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, live.device_mesh, live.placements, src_data_rank=None).to(live.device)


def fit_state(state: Mapping[str, Any], parameter: Any) -> dict[str, Any]:
    return {name: fit(value, parameter) for name, value in state.items()}


def read_whole_weights(saved: Saved, index: int) -> dict[str, Any] | None:
    if saved.has(name := numbered("model", index, ".safetensors")):
        weights: dict[str, Any] = require("safetensors.torch", "Loading weights").load_file(saved.file(name))
        return weights
    names = (numbered(stem, index, ".bin") for stem in ("pytorch_model", "pytorch_model_fsdp"))
    return next((saved.read(name, mmap=True) for name in names if saved.has(name)), None)


def load_weights(saved: Saved, index: int, model: nn.Module, **options: Any) -> None:
    """`options` go to the model's `load_state_dict`."""
    live = model.state_dict(keep_vars=True)
    names = {plain_name(name): name for name in live}
    weights = read_whole_weights(saved, index)
    if weights is None and saved.has(f"pytorch_model_fsdp_{index}"):
        from rankcall.train.checkpoint import shards

        weights = shards.read_weights(saved.file(f"pytorch_model_fsdp_{index}"), live)
    if weights is None:
        hint = "It was saved under DeepSpeed: resume it there." if saved.has("pytorch_model") else ""
        raise CheckpointError(
            f"{saved.path} has no {numbered('model', index, '.safetensors')} and no other file of these weights. "
            + (hint or "Name a folder that save_state has completed; if a hook saved them, register its load hook.")
        )
    weights = {names.get(plain_name(name), name): value for name, value in weights.items()}
    by_memory = {_memory_of(live[name]): name for name in weights if name in live}
    for missing in live.keys() - weights.keys():  # A tied weight is saved under one of its names.
        if twin := by_memory.get(_memory_of(live[missing])):
            weights[missing] = weights[twin]
    model.load_state_dict({name: fit(value, live.get(name)) for name, value in weights.items()}, **options)


def _memory_of(value: Any) -> Hashable:
    """Equal for tied weights: one object or, as after `head.weight.data = embedding.weight.data`, two on one memory."""
    if type(value) in (torch.Tensor, nn.Parameter) and value.layout is torch.strided and value.data_ptr():
        return value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
    return id(value)


def load_optimizer(saved: Saved, index: int, optimizer: Any) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    name = numbered("optimizer", index, ".bin")
    if not saved.has(name) and saved.has(f"optimizer_{index}"):
        from rankcall.train.checkpoint import shards

        optimizer.load_state_dict(shards.read_optimizer(saved.file(f"optimizer_{index}"), parameters))
        return
    # Mapped, so that sharded ranks on one node do not each hold the whole state.
    sharded = any(map(is_sharded, parameters))
    state = saved.read(name, mmap=sharded)
    if sharded:
        for key, parameter in parameters_by_key(state["param_groups"], parameters).items():
            if key in state["state"]:
                fitted = fit_state(state["state"][key], parameter)
                state["state"][key] = {k: v.clone() if torch.is_tensor(v) else v for k, v in fitted.items()}
    optimizer.load_state_dict(state)
