"""Turns a script's DataLoader into one that gives each rank its share."""

import copy
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from rankcall.train import seeds
from rankcall.train.data.dispatch import DataLoaderDispatcher
from rankcall.train.data.loader import DataLoaderShard, Delivery, arguments_of, without_first
from rankcall.train.data.samplers import (
    BatchSamplerShard,
    IterableDatasetShard,
    SeedableRandomSampler,
    check_divisible,
)
from rankcall.train.errors import warn
from rankcall.train.group import from_all_ranks
from rankcall.train.state import PartialState


def prepare_data_loader(
    dataloader: DataLoader[Any],
    device: torch.device | None = None,
    num_processes: int | None = None,
    process_index: int | None = None,
    split_batches: bool = False,
    put_on_device: bool = False,
    rng_types: Iterable[str] | None = None,
    dispatch_batches: bool | None = None,
    even_batches: bool = True,
    slice_fn_for_dispatch: Callable[..., Any] | None = None,
    use_seedable_sampler: bool = False,
    data_seed: int | None = None,
    non_blocking: bool = False,
    use_stateful_dataloader: bool = False,
    torch_device_mesh: Any = None,
) -> DataLoaderShard:
    """The options are those of `DataLoaderConfiguration`. An iterable data set is dispatched by default."""
    state = PartialState()
    ranks = state.num_processes if num_processes is None else num_processes
    rank = state.process_index if process_index is None else process_index
    # Tensor- and context-parallel ranks count as one, and must get the same batches.
    sharing = _ranks_per_batch(torch_device_mesh, state.ranks_per_batch if num_processes is None else 1)
    several, ranks, rank = ranks > 1, ranks // sharing, rank // sharing
    iterable = isinstance(dataloader.dataset, IterableDataset)
    dispatch = iterable and put_on_device if dispatch_batches is None else dispatch_batches
    _warn_of_surprises(dataloader, ranks)

    arguments = arguments_of(dataloader)
    source = _Source(dataloader, arguments)
    if use_seedable_sampler:
        source.make_seedable(data_seed, agree=several and not dispatch)
    elif data_seed is not None:
        warn("data_seed has no effect without use_seedable_sampler=True.")
    if split_batches:
        check_divisible(source.batch_size, ranks)
    if several and not dispatch and not iterable:
        source.give_sampler_a_generator()
    delivery = Delivery(
        device=(device or state.device) if put_on_device else None,
        non_blocking=non_blocking,
        stateful=use_stateful_dataloader,
        total_batch_size=source.batch_size and source.batch_size * (1 if split_batches else ranks),
        total_samples=source.count_samples(),
    )
    if dispatch:
        arguments["generator"] = None  # As under Accelerate, where it would otherwise shift the sampler's order.
    elif ranks > 1 and iterable:
        delivery.shard = source.shard_stream(ranks, rank, split_batches, even_batches)
    elif ranks > 1:
        delivery.shard = source.shard_batches(ranks, rank, split_batches, even_batches)
    delivery.generators = source.generators()
    options: dict[str, Any] = {"use_stateful_dataloader": use_stateful_dataloader, "_drop_last": source.drop_last}
    options["torch_device_mesh"] = torch_device_mesh
    if dispatch:
        if not even_batches and ranks > 1:
            warn("even_batches=False has no effect on a dispatched loader: its last batch is always filled up.")
        loader: DataLoaderShard = DataLoaderDispatcher(
            split_batches=split_batches, slice_fn=slice_fn_for_dispatch, **options, **arguments
        )
        loader.delivery = delivery
        return loader
    shares_generator = (
        (delivery.shard is not None or sharing > 1) and "sampler" in delivery.generators and not use_seedable_sampler
    )
    delivery.rng_types = [str(kind) for kind in rng_types or () if str(kind) != "generator" or shares_generator]
    loader = DataLoaderShard(**options, **arguments)
    loader.delivery = delivery
    return loader


def _ranks_per_batch(mesh: Any, default: int) -> int:
    if mesh is None:
        return default
    return math.prod(size for name, size in zip(mesh.mesh_dim_names, mesh.shape, strict=True) if name in ("tp", "cp"))


def skip_first_batches(dataloader: DataLoader[Any], num_batches: int = 0) -> DataLoader[Any]:
    """A loader that starts `num_batches` later. Use it for the one epoch that a checkpoint interrupted."""
    if isinstance(dataloader, DataLoaderShard):
        return dataloader.skipping(num_batches)
    if isinstance(dataloader.dataset, IterableDataset):
        return DataLoaderShard(skip_batches=num_batches, **arguments_of(dataloader))
    return without_first(dataloader, num_batches)


def _warn_of_surprises(loader: DataLoader[Any], ranks: int) -> None:
    kind = type(loader)
    if kind.__iter__ is not DataLoader.__iter__ and not kind.__module__.startswith(("torchdata", "rankcall")):
        warn(f"`prepare` rebuilds the loader from its data set and sampler, so {kind.__name__}.__iter__ is not used.")
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if ranks > 1 and isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        warn(
            f"This loader has a DistributedSampler and `prepare` shards it again, so an epoch sees 1/{ranks} of the "
            "data. Remove the sampler, or do not prepare the loader."
        )


class _Source:
    """Where a loader's samples come from. Its methods edit the arguments of the loader to be built."""

    def __init__(self, loader: DataLoader[Any], arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.dataset: Any = loader.dataset
        if isinstance(loader.sampler, BatchSampler):  # The data set is indexed with whole batches.
            arguments.pop("batch_sampler", None)
            arguments.update(sampler=loader.sampler, batch_size=loader.batch_size)
        self.key = "batch_sampler" if "batch_sampler" in arguments else "sampler"
        self.batches: Any = arguments.get(self.key)
        self.sampler: Any = getattr(self.batches, "sampler", self.batches if self.key == "sampler" else None)
        self.batch_size: int | None = getattr(loader if self.batches is None else self.batches, "batch_size", None)
        self.drop_last: bool = getattr(loader if self.batches is None else self.batches, "drop_last", False)

    def count_samples(self) -> int | None:
        try:
            return None if self.drop_last else len(self.dataset if self.sampler is None else self.sampler)
        except TypeError:  # A stream of unknown length.
            return None

    def generators(self) -> dict[str, torch.Generator]:
        shuffler = self.dataset if self.batches is None else self.sampler
        found = {"sampler": getattr(shuffler, "generator", None), "loader": self.arguments["generator"]}
        return {name: generator for name, generator in found.items() if isinstance(generator, torch.Generator)}

    def make_seedable(self, seed: int | None, agree: bool) -> None:
        old = self.sampler
        if not isinstance(old, RandomSampler):
            return
        if seed is None and agree:
            seed = from_all_ranks(torch.initial_seed())[0]  # Ranks that shuffled differently would overlap.
        self.sampler = SeedableRandomSampler(
            old.data_source, old.replacement, old._num_samples, old.generator, data_seed=seed
        )
        if self.batches is old:
            self.batches = self.sampler
        else:
            self.batches = copy.copy(self.batches)
            self.batches.sampler = self.sampler
        self.arguments[self.key] = self.batches

    def give_sampler_a_generator(self) -> None:
        """The ranks synchronize this generator, so that their global ones may differ."""
        if getattr(self.sampler, "generator", True) is None and not isinstance(self.sampler, SeedableRandomSampler):
            self.sampler.generator = torch.Generator(torch.get_default_device()).manual_seed(seeds.draw_seed())

    def shard_batches(self, ranks: int, rank: int, split: bool, even: bool) -> BatchSamplerShard:
        shard = self.arguments[self.key] = BatchSamplerShard(self.batches, ranks, rank, split, even)
        return shard

    def shard_stream(self, ranks: int, rank: int, split: bool, even: bool) -> IterableDatasetShard | None:
        hugging_face = getattr(sys.modules.get("datasets"), "IterableDataset", ())
        if isinstance(self.dataset, hugging_face) and not split and self.dataset.n_shards >= ranks:
            self.arguments["dataset"] = self.dataset.shard(num_shards=ranks, index=rank)  # Each reads its own files.
            return None
        if not even:
            warn("even_batches=False has no effect on an iterable data set: its last batch is always filled up.")
        shard = IterableDatasetShard(self.dataset, self.batch_size or 1, self.drop_last, ranks, rank, split)
        self.arguments.update(dataset=shard, batch_size=self.batch_size and shard.part_size)
        return shard
