"""Tensors inside lists, tuples and dictionaries, as batches and model outputs hold them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch


def _rebuild(original: Sequence[Any], items: list[Any]) -> Any:
    kind: Any = type(original)
    return kind(*items) if hasattr(original, "_fields") else kind(items)


def map_leaves(function: Callable[[Any], Any], data: Any) -> Any:
    """The same nesting and container types, with `function` applied to everything that is not a container."""
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, (list, tuple)):
        return _rebuild(data, [map_leaves(function, item) for item in data])
    if isinstance(data, Mapping):
        kind: Any = type(data)
        return kind({key: map_leaves(function, value) for key, value in data.items()})
    return function(data)


def leaves(data: Any) -> Iterator[Any]:
    if isinstance(data, (list, tuple, Mapping)):
        for item in data.values() if isinstance(data, Mapping) else data:
            yield from leaves(item)
    else:
        yield data


def map_tensors(function: Callable[[torch.Tensor], Any], data: Any) -> Any:
    """Like `map_leaves`, but anything other than a tensor passes through."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, data)


def recursively_apply(
    func: Callable[..., Any],
    data: Any,
    *args: Any,
    test_type: Callable[[Any], bool] = torch.is_tensor,
    error_on_other_type: bool = False,
    **kwargs: Any,
) -> Any:
    """Call `func(leaf, *args, **kwargs)` on each leaf that passes `test_type`."""

    def apply(leaf: Any) -> Any:
        if test_type(leaf):
            return func(leaf, *args, **kwargs)
        if error_on_other_type:
            raise TypeError(f"{getattr(func, '__name__', func)} cannot take a {type(leaf).__name__}.")
        return leaf

    return map_leaves(apply, data)


def send_to_device(
    tensor: Any,
    device: torch.device | str | int,
    non_blocking: bool = False,
    skip_keys: str | Sequence[str] | None = None,
) -> Any:
    """Move every tensor, and every object with a `to` method, except those under `skip_keys`."""
    if isinstance(tensor, torch.Tensor):
        return tensor.to(device, non_blocking=non_blocking)
    if hasattr(tensor, "to"):
        try:
            return tensor.to(device, non_blocking=non_blocking)
        except TypeError:  # Not every batch class takes non_blocking.
            return tensor.to(device)
    if isinstance(tensor, (list, tuple)):
        return _rebuild(tensor, [send_to_device(item, device, non_blocking, skip_keys) for item in tensor])
    if isinstance(tensor, Mapping):
        kind: Any = type(tensor)
        kept = [skip_keys] if isinstance(skip_keys, str) else skip_keys or ()
        return kind({k: v if k in kept else send_to_device(v, device, non_blocking, kept) for k, v in tensor.items()})
    return tensor


def concatenate(data: Sequence[Any], dim: int = 0) -> Any:
    """Join batches of the same nesting into one."""
    first = data[0]
    if isinstance(first, torch.Tensor):
        return torch.cat(list(data), dim=dim)
    if isinstance(first, (list, tuple)):
        return _rebuild(first, [concatenate(parts, dim) for parts in zip(*data, strict=True)])
    if isinstance(first, Mapping):
        kind: Any = type(first)
        return kind({key: concatenate([batch[key] for batch in data], dim) for key in first})
    if len(data) == 1:
        return first
    raise TypeError(f"Only tensors can be joined, and these batches hold a {type(first).__name__}.")


def count_rows(data: Any) -> int | None:
    """The length of the first tensor that has one."""
    return next((len(leaf) for leaf in leaves(data) if isinstance(leaf, torch.Tensor) and leaf.ndim), None)


def find_batch_size(data: Any) -> int:
    rows = count_rows(data)
    if rows is None:
        raise TypeError(f"The size of this batch is unknown: the {type(data).__name__} holds no tensor with rows.")
    return rows


def slice_tensors(
    data: Any, tensor_slice: slice, process_index: int | None = None, num_processes: int | None = None
) -> Any:
    """Slice every tensor. This is the default `slice_fn_for_dispatch`; others may use the last two arguments."""
    return map_tensors(lambda tensor: tensor[tensor_slice], data)


def convert_to_fp32(tensor: Any) -> Any:
    """Widen every 16-bit tensor."""
    return map_tensors(lambda leaf: leaf.float() if leaf.dtype in (torch.float16, torch.bfloat16) else leaf, tensor)
