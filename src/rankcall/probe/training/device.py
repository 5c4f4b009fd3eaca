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
        self.integers = {
            torch.float16: torch.int16,
            torch.bfloat16: torch.int16,
            torch.float32: torch.int32,
            torch.float64: torch.int64,
        }
        self.reads: collections.deque[tuple[list[Any], Callable[[], None]]] = collections.deque()

    def is_free(self) -> bool:
        """Whether our operations would stay ours. A CUDA graph would record them, and a dispatch mode see them."""
        if registry.captures or self.torch._C._len_torch_dispatch_stack():
            return False
        return not (self.torch.cuda.is_initialized() and self.torch.cuda.is_current_stream_capturing())

    def local(self, tensor: Any) -> Any:
        """This rank's part of a tensor, detached; None unless it is dense, floating and on a CPU or a CUDA GPU."""
        if type(tensor) not in self.plain_types:
            tensor = tensor._local_tensor if type(tensor).__name__ == "DTensor" else None
            if type(tensor) not in self.plain_types:
                return None
        readable = tensor.dtype in self.integers and tensor.layout is self.torch.strided and not tensor.is_nested
        return tensor.detach() if readable and (tensor.is_cpu or tensor.is_cuda) else None

    def checksum(self, tensor: Any) -> Any:
        """The sum of its bits as integers. Unlike a sum of floats, that is the same in any order and on any chip."""
        tensor = self._bounded(tensor)
        if tensor is None:
            return None
        integer = self.integers[tensor.dtype]
        return tensor.view(integer).sum(dtype=integer)

    def total(self, tensor: Any) -> Any:
        """The sum of its values, which is not finite if one of them is not."""
        tensor = self._bounded(tensor)
        if tensor is None:
            return None
        return tensor.sum(dtype=self.torch.float32 if tensor.dtype is self.torch.float16 else tensor.dtype)

    def _bounded(self, tensor: Any) -> Any:
        tensor = self.local(tensor)
        # A sharding library may have freed the memory behind a tensor that keeps its shape.
        if tensor is None or not tensor.untyped_storage().nbytes():
            return None
        if tensor.is_cpu and tensor.numel() > MAX_CPU_ELEMENTS and tensor.is_contiguous():
            return tensor.view(-1)[:MAX_CPU_ELEMENTS]
        return tensor

    def read(self, columns: Sequence[Sequence[Any]], then: Callable[..., None]) -> None:
        """Has a later `collect` call `then` with each column's scalar tensors as numbers. None stays None."""
        alike: dict[tuple[Any, Any], list[tuple[int, int]]] = {}
        for column, tensors in enumerate(columns):
            for row, tensor in enumerate(tensors):
                if tensor is not None:
                    alike.setdefault((tensor.device, tensor.dtype), []).append((column, row))
        copies, events = [], []
        for (device, _), cells in alike.items():
            stacked = self.torch.stack([columns[column][row] for column, row in cells])
            if stacked.is_cuda:
                stacked = stacked.to("cpu", non_blocking=True)
                events.append(self.torch.cuda.current_stream(device).record_event())
            copies.append((cells, stacked))
        numbers: list[list[Any]] = [[None] * len(tensors) for tensors in columns]

        def deliver() -> None:
            for cells, copy in copies:
                for (column, row), number in zip(cells, copy.tolist()):
                    numbers[column][row] = number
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
