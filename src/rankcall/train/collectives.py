"""Collectives over tensors, or nestings of them. In a lone process each returns its input."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from rankcall.train.annotate import announce
from rankcall.train.errors import DistributedOperationException, by_rank, warn
from rankcall.train.group import from_all_ranks
from rankcall.train.nested import leaves, map_leaves, map_tensors
from rankcall.train.state import PartialState

_REDUCTIONS = {"sum": "SUM", "mean": "SUM", "max": "MAX", "min": "MIN"}


def _describe(tensor: torch.Tensor, free_dim: int | None) -> str:
    free = free_dim % tensor.ndim if free_dim is not None and tensor.ndim else None
    sizes = ", ".join("any" if dim == free else str(size) for dim, size in enumerate(tensor.shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{sizes}] on {tensor.device.type}"


def _run(call: str, function: Callable[[torch.Tensor], Any], data: Any, free_dim: int | None = None) -> Any:
    """Apply a collective to each tensor. Debug mode first has the ranks compare what they are about to do."""
    for leaf in leaves(data):
        if not isinstance(leaf, torch.Tensor):
            raise TypeError(
                f"`{call}` takes tensors, alone or in lists, tuples and dictionaries, and got a {type(leaf).__name__}. "
                "For other objects use gather_object or broadcast_object_list."
            )
    with announce(call.partition("(")[0]):
        if PartialState().debug:
            calls = from_all_ranks(f"{call} of " + "; ".join(_describe(leaf, free_dim) for leaf in leaves(data)))
            if len(set(calls)) > 1:
                raise DistributedOperationException(
                    f"The ranks do not agree on this collective:\n{by_rank(calls)}\n"
                    "Make the same call on every rank, with tensors of one shape; pad_across_processes evens them out."
                )
        return map_leaves(function, data)


def _gather_one(tensor: torch.Tensor) -> torch.Tensor:
    rows = (tensor if tensor.ndim else tensor[None]).detach().contiguous()
    gathered = rows.new_empty((dist.get_world_size(), *rows.shape))
    dist.all_gather(list(gathered.unbind()), rows)
    return gathered.flatten(0, 1)


def gather(tensor: Any) -> Any:
    """Every rank's tensors, joined along the first dimension in rank order."""
    return _run("gather", _gather_one, tensor) if PartialState().backend else tensor


def gather_object(object: Any) -> Any:
    """Every rank's list of picklable objects, joined into one list."""
    if not PartialState().backend:
        return object
    if isinstance(object, (Mapping, str)):
        warn(
            f"gather_object joins lists, so it takes this {type(object).__name__} apart. Pass [value] to keep it whole."
        )
    with announce("gather_object"):
        return [item for items in from_all_ranks(object) for item in items]


def gather_for_metrics(data: Any, real_rows: int, as_objects: bool) -> Any:
    """Gather, and keep only the first `real_rows` if that is positive: the rest only filled the batch up."""
    as_objects = as_objects or not all(isinstance(leaf, torch.Tensor) for leaf in leaves(data))
    if as_objects and PartialState().process_index % PartialState().ranks_per_batch:
        data = []  # Of the ranks that share a batch, only the first contributes it.
    with announce("gather_for_metrics"):
        gathered = gather_object(data) if as_objects else gather(data)
    if PartialState().ranks_per_batch > 1 and not as_objects:
        gathered = map_tensors(_each_batch_once, gathered)
    if real_rows <= 0:
        return gathered
    if as_objects and isinstance(gathered, (list, tuple)):
        return gathered[:real_rows]
    return map_tensors(lambda tensor: tensor[:real_rows] if tensor.ndim else tensor, gathered)


def _each_batch_once(gathered: torch.Tensor) -> torch.Tensor:
    state = PartialState()
    rows = gathered.reshape(state.num_processes, len(gathered) // state.num_processes, *gathered.shape[1:])
    return rows[:: state.ranks_per_batch].flatten(0, 1)


def reduce(tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    """The `sum`, `mean`, `max` or `min` over ranks, as new tensors."""
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}. Choose one of: {', '.join(_REDUCTIONS)}.")
    if scale != 1.0:
        warn("The scale of `reduce` has no effect; Accelerate uses it on XLA only. Multiply the result yourself.")
    state = PartialState()

    def reduce_one(local: torch.Tensor) -> torch.Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        if state.num_processes == 1:
            return total
        dist.all_reduce(total.detach(), getattr(dist.ReduceOp, _REDUCTIONS[reduction]))
        return total / state.num_processes if reduction == "mean" else total

    return _run(f"reduce({reduction})", reduce_one, tensor)


def broadcast(tensor: Any, from_process: int = 0) -> Any:
    """Overwrite the tensors with those of one rank."""

    def broadcast_one(local: torch.Tensor) -> torch.Tensor:
        dist.broadcast(local, src=from_process)
        return local

    return _run(f"broadcast(from {from_process})", broadcast_one, tensor) if PartialState().backend else tensor


def broadcast_object_list(object_list: list[Any], from_process: int = 0) -> list[Any]:
    """Overwrite the list's items with those of one rank."""
    if PartialState().backend:
        with announce("broadcast_object_list"):
            dist.broadcast_object_list(object_list, src=from_process)
    return object_list


def pad_across_processes(tensor: Any, dim: int = 0, pad_index: Any = 0, pad_first: bool = False) -> Any:
    """Pad each tensor along `dim` to the greatest size that any rank has, so that it can be gathered."""
    state = PartialState()

    def pad_one(local: torch.Tensor) -> torch.Tensor:
        if not -local.ndim <= dim < local.ndim:
            return local
        longest = torch.tensor([local.shape[dim]], device=state.device)
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        shape = list(local.shape)
        shape[dim] = int(longest) - shape[dim]
        padding = local.new_full(shape, pad_index)
        return torch.cat([padding, local] if pad_first else [local, padding], dim) if shape[dim] else local

    return _run("pad_across_processes", pad_one, tensor, free_dim=dim) if state.backend else tensor


@announce("copy_tensor_to_devices")
def copy_tensor_to_devices(tensor: torch.Tensor | None = None) -> torch.Tensor:
    """One rank passes a tensor and the others None; all get a copy."""
    device = PartialState().device
    layouts = from_all_ranks(None if tensor is None else (tensor.shape, tensor.dtype))
    holders = [rank for rank, layout in enumerate(layouts) if layout is not None]
    if len(holders) != 1:
        raise ValueError(f"copy_tensor_to_devices needs a tensor on exactly one rank; {len(holders)} passed one.")
    shape, dtype = layouts[holders[0]]
    copy = torch.empty(shape, dtype=dtype) if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
    received: torch.Tensor = broadcast(copy.to(device), holders[0])
    return received


def wait_for_everyone() -> None:
    PartialState().wait_for_everyone()
