"""A fingerprint of a batch, as a loader hands it over."""

from __future__ import annotations

import collections
import ctypes
import sys
import zlib
from typing import Any, Iterator, NamedTuple

MAX_ITEMS = 8192  # Tensors, numbers and strings in one batch.
MAX_BYTES = 1 << 20  # Read of one tensor.
SLICES = 61  # A larger tensor is read in so many slices. A prime, so that they fall on different parts of the samples.


class Batch(NamedTuple):
    checksum: int
    shapes: frozenset[tuple[int, ...]]


class _Unreadable(Exception):
    """Part of a batch is on a GPU, or of a kind whose content we do not know."""


def fingerprint(torch: Any, batch: Any) -> Batch | None:
    """None unless all of the batch can be read: equal labels do not show that the images are equal."""
    checksum, shapes = 0, set()
    try:
        for item in leaves(batch):
            if type(item) is torch.Tensor:
                shapes.add(tuple(item.shape))
            for chunk in _chunks(torch, item):
                checksum = zlib.crc32(chunk, checksum)
    except _Unreadable:
        return None
    return Batch(checksum, frozenset(shapes))


def shapes_in(torch: Any, inputs: Any) -> set[tuple[int, ...]]:
    try:
        return {tuple(item.shape) for item in leaves(inputs) if type(item) is torch.Tensor}
    except _Unreadable:
        return set()


def leaves(batch: Any) -> Iterator[Any]:
    """It goes round the methods of subclasses, which may load data lazily."""
    waiting = [batch]
    for _ in range(MAX_ITEMS):
        item = waiting.pop()
        kind = type(item)
        if issubclass(kind, collections.UserDict):  # As a tokenizer's BatchEncoding.
            waiting.append(item.data)
        elif issubclass(kind, dict):
            waiting += dict.values(item)
        elif issubclass(kind, (list, tuple)):
            waiting += list.__iter__(item) if issubclass(kind, list) else tuple.__iter__(item)
        else:
            yield item
        if not waiting:
            return
    raise _Unreadable


def _chunks(torch: Any, item: Any) -> Iterator[bytes]:
    kind, numpy = type(item), sys.modules.get("numpy")
    if kind is torch.Tensor:
        if not item.is_cpu or item.layout is not torch.strided or item.is_nested or item.is_quantized:
            raise _Unreadable
        size = item.numel() * item.element_size()
        if not (item.is_contiguous() or item.is_contiguous(memory_format=torch.channels_last)):
            if size > MAX_BYTES:
                raise _Unreadable
            item = item.detach().contiguous()
        yield from _memory(item.data_ptr(), size)
    elif kind is getattr(numpy, "ndarray", None) and not item.dtype.hasobject and item.flags.c_contiguous:
        yield from _memory(item.ctypes.data, item.nbytes)
    elif kind is bytes:
        yield item
    elif item is None or kind in (str, int, float, bool):
        yield repr(item).encode("utf-8", "replace")
    else:
        raise _Unreadable


def _memory(address: int, size: int) -> Iterator[bytes]:
    if not address:  # An empty tensor, or one that has no memory of its own.
        return
    if size <= MAX_BYTES:
        yield ctypes.string_at(address, size)
    else:
        yield from (ctypes.string_at(address + size // SLICES * index, MAX_BYTES // SLICES) for index in range(SLICES))
