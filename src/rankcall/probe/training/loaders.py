"""Follows the passes over torch's DataLoaders, and learns which of them are trained on."""

from __future__ import annotations

import collections
import contextlib
import sys
import weakref
from typing import Any, Callable, NamedTuple, Sequence

from . import batches
from .outbox import stack_of
from .replicas import MIN_SPLIT_BATCHES
from .tally import Tally, nobody

READ_BATCHES = 12  # At the start of a pass; more where two rounds of the workers need it.
MAX_READ = 256  # Batches in the life of a process.
KEPT_INDICES = 64
# Once so many batches of a pass have been trained on, the rest teach the checks nothing new: at most, and at least.
FIRST_BATCHES, FEW_BATCHES = 16, MIN_SPLIT_BATCHES


class Epoch:
    """One pass over a loader."""

    def __init__(self, torch: Any, iterator: Any) -> None:
        self.source = id(iterator._sampler_iter)  # Persistent workers keep their iterator, and renew only this.
        self.workers: int = iterator._num_workers
        self.streams = isinstance(iterator._dataset, torch.utils.data.IterableDataset)
        samplers = _samplers(iterator._index_sampler)
        shufflers = [each for each in samplers if _shuffles(torch, each)]
        self.shuffler = type(shufflers[0]).__name__ if shufflers else ""
        self.has_epochs = any(hasattr(type(each), "set_epoch") for each in shufflers)
        world = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        # The first is DistributedSampler's name for it, and the second Accelerate's.
        counts = [_field(each, name) for each in samplers for name in ("num_replicas", "num_processes")]
        self.splits = world > 1 and any(type(count) is int and count == world for count in counts)
        self.compared = world > 1 or self.workers > 1
        # Another sampler's length may be costly, or draw random numbers.
        plain = shufflers and all(type(each).__module__.startswith("torch.") for each in samplers)
        self.length = len(iterator._index_sampler) if plain else 0
        self.dataset: Callable[[], Any] = nobody
        for identity in (*samplers[-1:], iterator._dataset):  # A list has no weak reference; its sampler stands for it.
            with contextlib.suppress(TypeError):
                self.dataset = weakref.ref(identity)
        self.stack: list[dict[str, Any]] = []
        self.indices: list[int] = []
        self.checksums: list[int | None] = []
        self.advances = False  # The sampler's second batch is known to differ from its first.
        self.dealt = self.fetched = 0
        self.trained = 0  # Backward passes that came right after one of its batches.
        self.exhausted = False
        self.judged: set[str] = set()  # The checks that are done with it.

    @property
    def is_complete(self) -> bool:
        return self.exhausted or 0 < self.length <= self.fetched

    @property
    def is_learnt(self) -> bool:
        has_more = self.compared or (self.shuffler and "order" not in self.judged)
        return self.trained >= (FIRST_BATCHES + 2 * self.workers if has_more else FEW_BATCHES)


class Feed(NamedTuple):
    """What the loaders gave between one backward pass and the next."""

    epoch: Epoch  # Of the last batch.
    checksums: tuple[int, ...]  # Empty unless every batch was read.
    shapes: frozenset[tuple[int, ...]]
    inputs: set[tuple[int, ...]]  # The shapes that DDP was given.
    loss: Any


class Loaders:
    def __init__(self, torch: Any, tally: Tally, reads: bool) -> None:
        """`reads`: whether batches are fingerprinted."""
        self.torch, self.tally = torch, tally
        self.reads_left = MAX_READ if reads else 0
        self.epochs: weakref.WeakKeyDictionary[Any, Epoch] = weakref.WeakKeyDictionary()
        self.latest: Epoch | None = None
        self.fresh: Sequence[batches.Batch] | None = ()  # Since the last backward pass; None if one was not read.
        self.inputs: set[tuple[int, ...]] = set()
        self.feeds: collections.deque[Feed] = collections.deque(maxlen=READ_BATCHES * 4)  # Since the last step.

    def _epoch(self, iterator: Any) -> Epoch:
        epoch = self.epochs.get(iterator)
        if epoch is None or epoch.source != id(iterator._sampler_iter):
            epoch = self.epochs[iterator] = Epoch(self.torch, iterator)
            epoch.compared = epoch.compared and self.reads_left > 0
        return epoch

    def dealt(self, iterator: Any, indices: Any) -> None:
        epoch = self._epoch(iterator)
        epoch.dealt += 1
        if epoch.dealt <= 2 or (epoch.shuffler and len(epoch.indices) < KEPT_INDICES):
            dealt = indices[:KEPT_INDICES] if type(indices) is list else [indices]
            numbers = [index for index in dealt if type(index) is int]
            if epoch.dealt == 2:
                epoch.advances = numbers != epoch.indices
            epoch.indices += numbers

    def exhausted(self, iterator: Any) -> None:
        self._epoch(iterator).exhausted = True

    def fetched(self, iterator: Any, batch: Any) -> None:
        epoch, tally = self._epoch(iterator), self.tally
        is_learnt = epoch.is_learnt
        epoch.fetched = iterator._num_yielded if is_learnt else epoch.fetched + 1
        if not self.torch.is_grad_enabled():
            return
        if is_learnt:  # The hooks now pass over its batches, up to the last.
            tally.iterator = weakref.ref(iterator)
            tally.learnt, tally.last = iterator._num_yielded, epoch.length or sys.maxsize
            self.latest, self.fresh = None, ()
            return
        if tally.iterator is not nobody:  # One of that pass's batches may belong to the same backward pass.
            tally.iterator, self.fresh = nobody, None
        tally.pause()
        self.latest, epoch.stack = epoch, epoch.stack or stack_of()
        read = None
        if self.reads_left and epoch.compared and epoch.fetched <= max(READ_BATCHES, 2 * epoch.workers):
            self.reads_left -= 1
            read = batches.fingerprint(self.torch, batch)
            epoch.checksums.append(read.checksum if read else None)
        self.fresh = [*self.fresh, read] if read and self.fresh is not None else None

    def forward(self, inputs: Any) -> None:
        self.inputs |= batches.shapes_in(self.torch, inputs)

    def backward(self, loss: Any) -> None:
        epoch, fresh = self.latest, self.fresh or ()
        if epoch is not None:
            epoch.trained += 1
            if len(self.feeds) != self.feeds.maxlen:
                shapes = fresh[-1].shapes if fresh else frozenset()
                self.feeds.append(Feed(epoch, tuple(each.checksum for each in fresh), shapes, self.inputs, loss))
        self.latest, self.fresh, self.inputs = None, (), set()

    def stepped(self) -> list[Feed]:
        feeds = list(self.feeds)
        self.feeds.clear()
        return feeds


def _field(sampler: Any, name: str) -> Any:
    """An attribute that the object really stores, so that no code of the user's runs."""
    return getattr(sampler, "__dict__", {}).get(name)


def _samplers(outermost: Any) -> list[Any]:
    """A batch sampler, and the samplers inside it."""
    chain = [outermost]
    while len(chain) < 8:
        inner = [
            each for each in (_field(chain[-1], "batch_sampler"), _field(chain[-1], "sampler")) if each is not None
        ]
        if not inner:
            break
        chain.append(inner[0])
    return chain


def _shuffles(torch: Any, sampler: Any) -> bool:
    data = torch.utils.data
    random = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)
    return isinstance(sampler, random) or _field(sampler, "shuffle") is True
