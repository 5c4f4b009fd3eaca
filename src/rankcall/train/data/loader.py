"""The loader that `prepare` returns."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from rankcall.train import seeds
from rankcall.train.accumulation import GradientState
from rankcall.train.annotate import announce
from rankcall.train.availability import require
from rankcall.train.data.position import Position, Progress
from rankcall.train.data.samplers import SHARDS, Skipping
from rankcall.train.forwarding import Forwarded
from rankcall.train.nested import send_to_device

_CARRIED_OVER = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory_device",
    "in_order",
)
_END = object()
_TORCHDATA = "torchdata.stateful_dataloader"

Step = tuple[Any, bool, int]
"""A batch, whether it is the last, and the loader's `remainder` for it."""


def arguments_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """The arguments that build this loader again."""
    arguments = {name: getattr(loader, name) for name in ("dataset", *_CARRIED_OVER)}
    if isinstance(loader.dataset, IterableDataset):
        return arguments | {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if loader.batch_sampler is None:
        return arguments | {"sampler": loader.sampler, "batch_size": None}
    return arguments | {"batch_sampler": loader.batch_sampler}


def without_first(loader: DataLoader[Any], count: int, then: Callable[[], None] | None = None) -> DataLoader[Any]:
    """A plain loader over a map-style data set that skips `count` batches without loading them."""
    arguments = arguments_of(loader)
    key = "batch_sampler" if "batch_sampler" in arguments else "sampler"
    arguments[key] = Skipping(arguments[key], count, then)
    return DataLoader(**arguments)


@dataclass
class Delivery:
    """How a prepared loader behaves, beyond what a DataLoader knows."""

    device: torch.device | None = None
    non_blocking: bool = False
    stateful: bool = False
    total_batch_size: int | None = None
    total_samples: int | None = None
    """None if unknown, or if the last samples are dropped."""
    shard: Any = None
    """The sampler or data set that picks this rank's samples."""
    generators: dict[str, torch.Generator] = field(default_factory=dict)
    """All that the loader draws from. That of the `sampler` is the one that ranks synchronize."""
    rng_types: list[str] = field(default_factory=list)


class DataLoaderShard(DataLoader[Any]):
    """Yields this rank's batches on its device. It reads one batch ahead, to know which is the last."""

    reads_per_step = 1

    device = Forwarded[torch.device | None]("delivery")
    rng_types = Forwarded[list[str]]("delivery")
    use_stateful_dataloader = Forwarded[bool]("delivery", "stateful")
    _non_blocking = Forwarded[bool]("delivery", "non_blocking")

    def __init__(
        self,
        dataset: Any,
        device: torch.device | None = None,
        rng_types: Iterable[str] | None = None,
        synchronized_generator: torch.Generator | None = None,
        skip_batches: int = 0,
        use_stateful_dataloader: bool = False,
        _drop_last: bool = False,
        _non_blocking: bool = False,
        torch_device_mesh: Any = None,
        iteration: int = 0,
        **arguments: Any,
    ) -> None:
        """The `arguments` are a DataLoader's, with a sampler or a data set that already picks this rank's samples."""
        super().__init__(dataset, **arguments)
        self.delivery = Delivery(device, _non_blocking, use_stateful_dataloader, rng_types=list(rng_types or ()))
        if synchronized_generator is not None:
            self.delivery.generators["sampler"] = synchronized_generator
        self.delivery.shard = next((each for each in self._layers() if isinstance(each, SHARDS)), None)
        self.progress = Progress(Position(iteration))
        self.gradient_state = GradientState()
        self.torch_device_mesh = torch_device_mesh
        self.skip_batches = skip_batches
        self.end_of_dataloader = False
        self.remainder = -1
        self._drop_last = _drop_last
        self._stream: Any = None
        if use_stateful_dataloader and isinstance(dataset, IterableDataset):
            stateful = require(_TORCHDATA, "use_stateful_dataloader with an iterable data set")
            self._stream = stateful.StatefulDataLoader(dataset, **arguments)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Scripts ask `isinstance(loader, StatefulDataLoader)` before they take its state, as Accelerate lets them."""
        stateful = "delivery" in vars(self) and self.delivery.stateful and _TORCHDATA in sys.modules
        return sys.modules[_TORCHDATA].StatefulDataLoader if stateful else type(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle's own way refuses an object whose `__class__` is not its type."""
        return object.__new__, (type(self),), vars(self)

    @property
    def base_dataloader(self) -> DataLoader[Any]:
        """A plain loader over this rank's samples."""
        if self._stream is not None:
            stream: DataLoader[Any] = self._stream
            return stream
        kind = self.__class__ if self.__class__ is not type(self) else DataLoader
        plain: DataLoader[Any] = kind(**arguments_of(self))
        return plain

    @property
    def synchronized_generator(self) -> torch.Generator | None:
        return self.delivery.generators.get("sampler")

    def _layers(self) -> list[Any]:
        """The data set, and the samplers from the outermost to the innermost."""
        layer: Any = self.sampler if self.batch_sampler is None else self.batch_sampler
        layers = [self.dataset]
        while layer is not None and not any(layer is seen for seen in layers):
            layers.append(layer)
            layer = getattr(layer, "batch_sampler", getattr(layer, "sampler", None))
        return layers

    def _batcher(self) -> Any:
        return next((layer for layer in self._layers()[1:] if hasattr(layer, "sampler")), None)

    def get_sampler(self) -> Any:
        """The sampler that orders the samples."""
        return getattr(self._batcher(), "sampler", self.sampler)

    def set_sampler(self, sampler: Any) -> None:
        if self._batcher() is None:
            raise ValueError("This loader has no batch sampler that takes a sampler. Build and prepare a new loader.")
        self._batcher().sampler = sampler

    @property
    def total_batch_size(self) -> int | None:
        if self.delivery.total_batch_size is None and self.delivery.shard is None:
            return self.batch_size and self.batch_size * self.reads_per_step
        return self.delivery.total_batch_size

    @property
    def total_dataset_length(self) -> int:
        return len(getattr(self.delivery.shard, "dataset", self.dataset))  # type: ignore[arg-type]

    @property
    def iteration(self) -> int:
        return self.progress.now.epoch

    @iteration.setter
    def iteration(self, epoch: int) -> None:
        self.set_epoch(epoch)

    def __len__(self) -> int:
        return max(0, self._steps_per_epoch() - self.skip_batches)

    def _steps_per_epoch(self) -> int:
        return super().__len__()

    def skipping(self, count: int) -> "DataLoaderShard":
        """A view that starts each epoch `count` batches later."""
        view = copy.copy(self)
        view.skip_batches += count
        return view

    def set_epoch(self, epoch: int) -> None:
        """Tell the samplers and the data set. The loader does this by itself at the start of each loop."""
        if epoch != self.progress.now.epoch:
            self.progress.now = Position(epoch, previous_length=self.progress.now.previous_length)
        for layer in self._layers():
            if hasattr(layer, "set_epoch"):
                layer.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        now = self.progress.now
        if self.progress.at_last_batch:
            now = Position(now.epoch + 1, previous_length=now.position)
        if not now.position:
            now = replace(now, workers_seeded=self.progress.workers_seeded)
        return vars(replace(now, generators=self._generator_states()))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """The next loop deals the saved epoch again. A stateful loader also skips what was handed out."""
        saved = Position.from_state(state_dict)
        self.progress.now, self.progress.at_last_batch, self.progress.restored = saved, False, True
        self.progress.workers_seeded = self.persistent_workers and (saved.workers_seeded or saved.position > 0)
        self._restore_generators(saved.generators)

    def _restore_generators(self, states: Mapping[str, Any]) -> None:
        for name in states.keys() & self.delivery.generators.keys():
            self.delivery.generators[name].set_state(states[name])

    def _generator_states(self) -> dict[str, Any]:
        return {name: generator.get_state() for name, generator in self.delivery.generators.items()}

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        progress, delivery, skip = self.progress, self.delivery, self.skip_batches
        saved = progress.now if progress.restored else None
        progress.restored = progress.at_last_batch = False
        if saved and not saved.position and 0 < saved.previous_length <= skip:
            return  # The script skips all of an epoch that had ended before the save.
        if saved and delivery.stateful:
            skip = skip or saved.position
        if saved and not (saved.position and (skip or saved.in_loop)):
            saved = None
        mark = self._begin_epoch(skip, saved)
        self.end_of_dataloader, self.remainder = False, -1
        running = GradientState().running_loaders
        running.append(self)
        try:
            for batch, last, remainder in self._steps(mark, saved):
                mark.position += 1
                self.end_of_dataloader, self.remainder, progress.at_last_batch = last, remainder, last
                if delivery.device is not None:
                    batch = send_to_device(batch, delivery.device, delivery.non_blocking)
                yield batch
        finally:
            mark.in_loop = False
            running.remove(self)
        progress.now, progress.at_last_batch = Position(mark.epoch + 1, previous_length=mark.position), False

    def _begin_epoch(self, skip: int, saved: Position | None) -> Position:
        self._restore_generators(saved.generators_at_start if saved else {})
        # In mid-epoch the global generators are where the checkpoint put them, and must stay there.
        kinds = [kind for kind in self.delivery.rng_types if saved is None or kind == "generator"]
        with announce("iter(dataloader)"):
            seeds.synchronize_rng_states(kinds, self.delivery.generators.get("sampler"))
        self.set_epoch(self.iteration)
        self.progress.now = Position(
            self.iteration,
            position=skip,
            in_loop=True,
            generators_at_start=self._generator_states(),
            host_at_start=saved.host_at_start if saved else seeds.host_states(),
            workers_seeded=saved.workers_seeded if saved else self.progress.workers_seeded,
        )
        self.progress.workers_seeded = self.persistent_workers
        return self.progress.now

    def _steps(self, mark: Position, saved: Position | None) -> Iterator[Step]:
        for batch, last in self._read_ahead(mark, saved):
            yield batch, last, self._real_samples() if last else -1

    def _real_samples(self) -> int:
        delivery = self.delivery
        if getattr(delivery.shard, "real_samples", None):
            return int(delivery.shard.real_samples)
        if delivery.total_samples is None or delivery.total_batch_size is None:
            return -1
        return delivery.total_samples % delivery.total_batch_size

    def _read_ahead(self, mark: Position, saved: Position | None) -> Iterator[tuple[Any, bool]]:
        """Each read, and whether it is the last. `mark` keeps what is needed to repeat the read ahead."""
        reads = self._group(self._open(mark.position)) if saved is None else self._reopen(mark.position, saved)
        current = next(reads, _END)
        # Copying all three states takes tens of microseconds, so after one read only those that moved are copied.
        watched: list[str] | None = [] if self.num_workers else None
        while current is not _END:
            mark.host_at_next = seeds.host_states() if watched is None else seeds.host_states(watched)
            if self._stream is not None:
                mark.stream_at_next = copy.deepcopy(self._stream.state_dict())
            following = next(reads, _END)
            if watched is None:
                watched = seeds.used_since(mark.host_at_next)
            yield current, following is _END
            current = following

    def _reopen(self, skip: int, saved: Position) -> Iterator[Any]:
        """Start the saved epoch under the random states that it had, then put the present ones back."""
        present, at_saved_position = seeds.host_states(), skip == saved.position
        seeds.restore_host_states(saved.host_at_start)
        before_read = partial(seeds.restore_host_states, saved.host_at_next if at_saved_position else {})
        if self._stream is not None and saved.stream_at_next and at_saved_position:
            self._stream.load_state_dict(saved.stream_at_next)
            skip = 0
        reads = self._group(self._open(skip, before_read))
        first = list(islice(reads, 1))
        seeds.restore_host_states(present)
        return chain(first, reads)

    def _open(self, skip: int, then: Callable[[], None] | None = None) -> Iterator[Any]:
        count = skip * self.reads_per_step
        if not isinstance(self.dataset, IterableDataset):
            return self._start(without_first(self, count, then) if count else self)
        return iter(Skipping(self._start(self) if self._stream is None else iter(self._stream), count, then))

    def _start(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """torch's own iterator. Making one draws a seed for the workers, which for persistent ones is once a run.

        A resumed run starts them again. They then draw from a copy, or the shuffle and all after it would shift.
        """
        own = loader.generator
        if self.progress.now.workers_seeded and loader._iterator is None:
            loader.generator = (own or torch.default_generator).clone_state()
        try:
            return DataLoader.__iter__(loader)
        finally:
            loader.generator = own

    def _group(self, batches: Iterator[Any]) -> Iterator[Any]:
        """What is read for each step."""
        return batches


class SkipDataLoader(DataLoaderShard):
    """A loader that starts each epoch `skip_batches` later."""

    def __init__(
        self, dataset: Any, skip_batches: int = 0, use_stateful_dataloader: bool = False, **arguments: Any
    ) -> None:
        super().__init__(
            dataset, skip_batches=skip_batches, use_stateful_dataloader=use_stateful_dataloader, **arguments
        )
