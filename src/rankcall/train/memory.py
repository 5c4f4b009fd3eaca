"""Freeing device memory, and finding a batch size that fits."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch

from rankcall.train.devices import clear_device_cache

# What the CPU allocator, MPS and cuDNN say instead of raising torch.OutOfMemoryError.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED")


def release_memory(*objects: Any) -> list[None]:
    """Write `a, b = release_memory(a, b)`: the Nones replace the script's own references."""
    count = len(objects)
    del objects
    clear_device_cache(garbage_collection=True)
    return [None] * count


def should_reduce_batch_size(exception: BaseException) -> bool:
    if isinstance(exception, torch.OutOfMemoryError):
        return True
    return isinstance(exception, RuntimeError) and any(sign in str(exception) for sign in _OUT_OF_MEMORY)


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Decorate a function whose first argument is the batch size. Out of memory, it runs again with a tenth less."""
    if function is None:
        return partial(
            find_executable_batch_size,
            starting_batch_size=starting_batch_size,
            reduce_batch_size_fn=reduce_batch_size_fn,
        )
    size = starting_batch_size

    @wraps(function)
    def search(*args: Any, **kwargs: Any) -> Any:
        nonlocal size
        reason = ""
        while size > 0:
            # Not in the `except` block, where the traceback still holds the failed attempt's tensors.
            clear_device_cache(garbage_collection=True)
            try:
                return function(size, *args, **kwargs)
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
                reason = str(error)
            size = reduce_batch_size_fn() if reduce_batch_size_fn else int(size * 0.9)
        raise RuntimeError(f"No batch size fits in memory. The last attempt failed with: {reason}")

    return search
