"""Reduces tensors to single numbers where they live, and reads those numbers without waiting for a GPU."""

from __future__ import annotations

import collections
import time
from typing import Any, Callable, Sequence, TypeVar

from ..groups import registry

T = TypeVar("T")

MAX_TENSORS = 512  # Of one optimizer. Each costs a few kernel launches per sample.
MAX_CPU_ELEMENTS = 1 << 20  # Of one tensor. Weights that are offloaded to the CPU would take seconds to read whole.


def spread(items: Sequence[T], most: int = MAX_TENSORS) -> Sequence[T]:
    """At most so many items, evenly spaced."""
    return items if len(items) <= most else [items[index * len(items) // most] for index in range(most)]


class Device:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.plain_types = (torch.Tensor, torch.nn.Parameter)
        self.strided, self.dispatch_modes = torch.strided, torch._C._len_torch_dispatch_stack
        self.integers = {
            torch.float16: torch.int16,
            torch.bfloat16: torch.int16,
            torch.float32: torch.int32,
            torch.float64: torch.int64,
        }
        self.accumulators = {**{dtype: dtype for dtype in self.integers}, torch.float16: torch.float32}
        self.reads: collections.deque[tuple[list[Any], Callable[[], None]]] = collections.deque()

    def is_free(self) -> bool:
        """Whether our operations would stay ours. A CUDA graph would record them, and a dispatch mode see them."""
        if registry.captures or self.dispatch_modes():
            return False
        return not (self.torch.cuda.is_initialized() and self.torch.cuda.is_current_stream_capturing())

    def scalar(self, tensor: Any) -> Any:
        """A tensor's one value, kept safe from the script, which may all_reduce its loss in place."""
        tensor = self._readable(tensor) if self.is_free() else None
        if tensor is None or tensor.numel() != 1:
            return None
        tensor = tensor.detach()
        if tensor.is_cpu:
            return tensor.item()
        return (tensor.reshape(()) if tensor.dim() else tensor).clone()

    def checksums(self, tensors: Sequence[Any]) -> list[Any]:
        """The sum of each one's bits as integers. Unlike a sum of floats, it is the same in any order, on any chip."""
        return self._reduce(tensors, lambda tensor, integer: tensor.view(integer).sum(dtype=integer), self.integers)

    def totals(self, tensors: Sequence[Any]) -> list[Any]:
        """The sum of each one's values, which is not finite if one of them is not."""

        def total(tensor: Any, wide: Any) -> Any:
            return (tensor.detach() if tensor.requires_grad else tensor).sum(dtype=wide)

        return self._reduce(tensors, total, self.accumulators)

    def _reduce(self, tensors: Sequence[Any], total: Callable[[Any, Any], Any], dtypes: dict[Any, Any]) -> list[Any]:
        """For each a number, a scalar that is still on its GPU, or None if it cannot be read."""
        sums = [None if each is None else total(each, dtypes[each.dtype]) for each in map(self._readable, tensors)]
        return [each.item() if each is not None and each.is_cpu else each for each in sums]

    def _readable(self, tensor: Any) -> Any:
        """This rank's part of a tensor; None unless it is dense, floating and on a CPU or a CUDA GPU."""
        if type(tensor) not in self.plain_types:
            tensor = tensor._local_tensor if type(tensor).__name__ == "DTensor" else None
            if type(tensor) not in self.plain_types:
                return None
        if tensor.dtype not in self.integers or tensor.layout is not self.strided or tensor.is_nested:
            return None
        # A sharding library may have freed the memory behind a tensor that keeps its shape.
        if not (tensor.is_cpu or tensor.is_cuda) or not tensor.untyped_storage().nbytes():
            return None
        if tensor.numel() > MAX_CPU_ELEMENTS and tensor.is_cpu and tensor.is_contiguous():
            return tensor.detach().view(-1)[:MAX_CPU_ELEMENTS]
        return tensor

    def read(self, columns: Sequence[Sequence[Any]], then: Callable[..., None]) -> None:
        """Has a later `collect` call `then` with the columns, once their scalar tensors have become numbers."""
        numbers = [list(items) for items in columns]
        alike: dict[tuple[Any, Any], list[tuple[list[Any], int]]] = {}
        for column in numbers:
            for row, item in enumerate(column):
                if type(item) in self.plain_types:
                    alike.setdefault((item.device, item.dtype), []).append((column, row))
        copies, events = [], []
        for (device, _), cells in alike.items():
            stacked = self.torch.stack([column[row] for column, row in cells])
            if stacked.is_cuda:
                stacked = stacked.to("cpu", non_blocking=True)
                events.append(self.torch.cuda.current_stream(device).record_event())
            copies.append((cells, stacked))

        def deliver() -> None:
            for cells, copy in copies:
                for (column, row), number in zip(cells, copy.tolist()):
                    column[row] = number
            then(*numbers)

        self.reads.append((events, deliver))

    def collect(self) -> None:
        """Delivers, in their order, the reads that the GPU has got through."""
        while self.reads and all(event.query() for event in self.reads[0][0]):
            self.reads.popleft()[1]()

    def drain(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self.collect()
        while self.reads and time.monotonic() < deadline:
            time.sleep(0.005)
            self.collect()
