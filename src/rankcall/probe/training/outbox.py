"""The samples that wait for the probe's thread, and the fingerprints and stacks that go into them."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import sys
from types import FrameType
from typing import Any

from .. import stacks

MAX_WAITING = 4096


class Outbox:
    def __init__(self) -> None:
        self.waiting: collections.deque[dict[str, Any]] = collections.deque(maxlen=MAX_WAITING)

    def put(self, sample: str, **fields: Any) -> None:
        self.waiting.append({"sample": sample, **fields})

    def take(self) -> list[dict[str, Any]]:
        taken = []
        with contextlib.suppress(IndexError):  # Two threads may take at once.
            while True:
                taken.append(self.waiting.popleft())
        return taken


def digest(value: object, size: int = 8) -> str:
    """A fingerprint, of `size` bytes, of plain Python data. Unlike `hash` it is the same in every process."""
    return hashlib.blake2b(repr(value).encode("utf-8", "replace"), digest_size=size).hexdigest()


def stack_of(frame: FrameType | None = None) -> list[dict[str, Any]]:
    """The stack from a frame outwards; by default the calling thread's."""
    return stacks.describe(stacks.chain(frame or sys._getframe()))
