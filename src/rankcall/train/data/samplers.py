"""Who gets which samples. Every rank runs the same sampler and keeps its own part of each round."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, cycle, islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, IterableDataset, RandomSampler


def _fill_up(items: list[Any], spare: list[Any], size: int) -> list[Any]:
    return list(islice(chain(items, cycle(spare)), size))


def check_divisible(batch_size: int | None, num_processes: int) -> int:
    """The size of each rank's part of a split batch."""
    if batch_size is None or batch_size % num_processes:
        raise ValueError(
            f"split_batches cuts each batch into {num_processes} equal parts, but the batch size is {batch_size}. "
            f"Give the loader a batch size that is a multiple of {num_processes}."
        )
    return batch_size // num_processes


class SeedableRandomSampler(RandomSampler):
    """Shuffles by the seed and the epoch alone, whatever else has drawn random numbers."""

    def __init__(self, *args: Any, data_seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial_seed = torch.initial_seed() if data_seed is None else data_seed
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        self.generator = self.generator or torch.Generator(torch.get_default_device())
        self.generator.manual_seed(self.initial_seed + self.epoch)
        yield from super().__iter__()
        self.epoch += 1


class BatchSamplerShard(BatchSampler):
    """Deals whole batches to the ranks in turn or, with `split_batches`, a part of each batch to each.

    With `even_batches` a short last round is filled up from the epoch's first samples, and `real_samples` then says
    how many of its samples are not such padding.
    """

    def __init__(
        self,
        batch_sampler: Any,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
        even_batches: bool = True,
    ) -> None:
        self.batch_sampler = batch_sampler
        self.num_processes = num_processes
        self.process_index = process_index
        self.split_batches = split_batches
        self.even_batches = even_batches
        self.batch_size: Any = getattr(batch_sampler, "batch_size", None)
        self.drop_last = getattr(batch_sampler, "drop_last", False)
        self.part_size: Any = check_divisible(self.batch_size, num_processes) if split_batches else self.batch_size
        self.real_samples: int | None = None

    @property
    def total_length(self) -> int:
        """The number of batches over all ranks."""
        return len(self.batch_sampler)

    def __len__(self) -> int:
        if self.split_batches:
            return len(self.batch_sampler)
        rounds, left = divmod(len(self.batch_sampler), self.num_processes)
        return rounds + (left > 0 and not self.drop_last and (self.even_batches or self.process_index < left))

    def _cut(self, samples: list[Any]) -> list[Any]:
        return [samples[start : start + self.part_size] for start in range(0, len(samples), self.part_size)]

    def _rounds(self) -> Iterator[list[Any]]:
        """Lists of one batch for each rank; the last may have fewer."""
        batches = iter(self.batch_sampler)
        if self.split_batches:
            return (self._cut(list(batch)) for batch in batches)
        return iter(lambda: list(islice(batches, self.num_processes)), [])

    def _is_full(self, batches: list[Any]) -> bool:
        return len(batches) == self.num_processes and (self.part_size is None or len(batches[-1]) == self.part_size)

    def _padded(self, batches: list[Any], first: list[Any]) -> list[Any]:
        if self.part_size is None:  # Batches of any size: whole ones are repeated.
            return _fill_up(batches, first, self.num_processes)
        size = self.part_size * self.num_processes
        return self._cut(_fill_up(list(chain(*batches)), list(chain(*first)), size))

    def __iter__(self) -> Iterator[Any]:
        self.real_samples = None
        first: list[Any] = []
        short: list[Any] = []
        for batches in self._rounds():
            first = first or batches
            if short:  # It was not the last round after all: this sampler's batches vary in size.
                yield (short if len(short) == self.num_processes else self._padded(short, first))[self.process_index]
            short = [] if self._is_full(batches) else batches
            if not short:
                yield batches[self.process_index]
        if short and not self.drop_last:
            if all(hasattr(batch, "__len__") for batch in short):
                self.real_samples = sum(map(len, short))
            last = self._padded(short, first) if self.even_batches else short
            yield from last[self.process_index : self.process_index + 1]


class IterableDatasetShard(IterableDataset[Any]):
    """Reads the whole stream and keeps this rank's samples. The last round is filled up from the first."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        drop_last: bool = False,
        num_processes: int = 1,
        process_index: int = 0,
        split_batches: bool = False,
    ) -> None:
        self.dataset = dataset
        self.batch_size = batch_size
        self.drop_last = drop_last
        self.num_processes = num_processes
        self.process_index = process_index
        self.split_batches = split_batches
        self.part_size = check_divisible(batch_size, num_processes) if split_batches else batch_size
        self.round_size = self.part_size * num_processes
        self.epoch = 0
        self.real_samples: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)

    def __len__(self) -> int:
        rounds, left = divmod(len(self.dataset), self.round_size)
        return (rounds + (left > 0 and not self.drop_last)) * self.part_size

    def __iter__(self) -> Iterator[Any]:
        generator = getattr(self.dataset, "generator", None)
        if isinstance(generator, torch.Generator) and not hasattr(self.dataset, "set_epoch"):
            generator.manual_seed(self.epoch)  # All ranks must see the stream in one order.
        self.real_samples = None
        stream, start = iter(self.dataset), self.process_index * self.part_size
        first: list[Any] = []
        while samples := list(islice(stream, self.round_size)):
            first = first or samples
            if len(samples) < self.round_size:
                if self.drop_last:
                    return
                self.real_samples = len(samples)
                samples = _fill_up(samples, first, self.round_size)
            yield from samples[start : start + self.part_size]


SHARDS = (BatchSamplerShard, IterableDatasetShard)


class Skipping:
    """An iterable without its first items. `then` is called when they have gone by."""

    def __init__(self, items: Iterable[Any], count: int, then: Callable[[], None] | None = None) -> None:
        self.items = items
        self.count = count
        self.then = then

    def __len__(self) -> int:
        return max(0, len(self.items) - self.count)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        items = iter(self.items)
        next(islice(items, self.count, self.count), None)
        if self.then:
            self.then()
        yield from items
