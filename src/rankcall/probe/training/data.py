"""For `data-duplicated` and `data-not-reshuffled`: looks at the batches that have led to one optimizer's steps."""

from __future__ import annotations

import collections
import math
from typing import Any, Sequence

from .device import Device
from .loaders import Epoch, Feed
from .outbox import Outbox, digest
from .run import Run
from .traffic import Recorded, Traffic, traffic_since

COMPARED_FEEDS = 8
MIN_FEEDS = 3  # That differ from each other. A benchmark may feed one constant batch on purpose.
MIN_TRAINED = 2  # A validation batch may happen to come last before a backward pass.
MIN_INDICES = 10  # Two honest shuffles of so many agree once in 3.6 million.
FEW = 8  # Elements. A collective on no more than this carries metrics.


class Duplicates:
    def __init__(self, run: Run, device: Device, outbox: Outbox, recorded: Recorded) -> None:
        self.run, self.device, self.outbox, self.recorded = run, device, outbox, recorded
        self.members: tuple[int, ...] = ()
        self.sharded = False
        self.feeds: list[Feed] | None = []  # None once they have been sent.

    def after_step(self, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            if feed.epoch.workers > 1 and "workers" not in feed.epoch.judged:
                self._compare_workers(feed.epoch)
        if self.feeds is not None:
            self.feeds += [feed for feed in feeds if feed.checksums and feed.loss is not None]
            if len(self.feeds) >= COMPARED_FEEDS:
                self.send()

    def _compare_workers(self, epoch: Epoch) -> None:
        """Workers take turns, so if each yields the same stream, every batch comes once from each."""
        count = epoch.workers
        if epoch.trained < MIN_TRAINED or len(epoch.checksums) < 2 * count:
            return
        epoch.judged.add("workers")
        if not (epoch.streams or epoch.advances):  # A sampler may repeat each batch on purpose, as GRPO's does.
            return
        first, second = set(epoch.checksums[:count]), set(epoch.checksums[count : 2 * count])
        if len(first) == len(second) == 1 and first != second and None not in first | second:
            self.outbox.put("workers", step=self.run.step, count=count, streams=epoch.streams, stack=epoch.stack)

    def send(self) -> None:
        """Sends a fingerprint of the first batches, unless the ranks may share them on purpose."""
        feeds, self.feeds = (self.feeds or [])[:COMPARED_FEEDS], None
        if len(self.members) < 2 or len({feed.checksums for feed in feeds}) < MIN_FEEDS or any(map(_is_cut, feeds)):
            return
        # Ranks that split a sequence or a layer between them exchange activations.
        allowed = Traffic.SHARDING if self.sharded else Traffic.REPLICATION
        if traffic_since(self.recorded, self.run.began_ns, FEW) > allowed:
            return
        facts = {
            "group": digest(self.members),
            "size": len(self.members),
            "step": self.run.step,
            "count": len(feeds),
            "batches": digest([feed.checksums for feed in feeds]),
            "whole": all(feed.inputs and feed.inputs <= feed.shapes for feed in feeds),
            "split": feeds[0].epoch.splits,
            "streams": feeds[0].epoch.streams,
            "stack": feeds[0].epoch.stack,
        }

        def send(losses: list[Any]) -> None:
            telling = len(set(filter(math.isfinite, losses))) >= MIN_FEEDS  # A policy's loss may be 0 on every rank.
            self.outbox.put("batches", losses=digest(losses) if telling else "", **facts)

        self.device.read([[feed.loss for feed in feeds]], send)


def _is_cut(feed: Feed) -> bool:
    """Whether the model was given another number of rows than the batch has, as when each rank takes its slice."""
    given, loaded = ({shape[0] for shape in shapes if shape} for shapes in (feed.inputs, feed.shapes))
    return bool(given and loaded) and given.isdisjoint(loaded)


class Order:
    def __init__(self, run: Run, outbox: Outbox) -> None:
        self.run, self.outbox = run, outbox
        self.earlier: collections.deque[Epoch] = collections.deque(maxlen=4)
        self.told = False

    def after_step(self, feeds: Sequence[Feed]) -> None:
        for feed in feeds:
            epoch = feed.epoch
            ready = epoch.shuffler and len(epoch.indices) >= MIN_INDICES and epoch.trained >= MIN_TRAINED
            if ready and "order" not in epoch.judged:
                epoch.judged.add("order")
                self._compare(epoch)
                self.earlier.append(epoch)

    def _compare(self, epoch: Epoch) -> None:
        """Only with a complete pass: a script may warm up on the first batches and then start again."""
        dataset = epoch.dataset()
        earlier = [each for each in self.earlier if dataset is not None and each.dataset() is dataset]
        if self.told or not earlier or not earlier[-1].is_complete or len(set(epoch.indices)) < MIN_INDICES // 2:
            return
        if epoch.indices != sorted(epoch.indices) and all(a == b for a, b in zip(epoch.indices, earlier[-1].indices)):
            self.told = True
            facts = {"sampler": epoch.shuffler, "has_epochs": epoch.has_epochs, "stack": epoch.stack}
            self.outbox.put("order", step=self.run.step, **facts)
