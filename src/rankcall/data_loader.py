"""Stands for `accelerate.data_loader`."""

from rankcall.train.borrowed import other_names
from rankcall.train.data.dispatch import DataLoaderDispatcher
from rankcall.train.data.loader import DataLoaderShard, SkipDataLoader
from rankcall.train.data.prepare import prepare_data_loader, skip_first_batches
from rankcall.train.data.samplers import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler

DataLoaderStateMixin = DataLoaderShard  # In Accelerate, the base class of the two prepared loaders.

__all__ = [
    "BatchSamplerShard",
    "DataLoaderDispatcher",
    "DataLoaderShard",
    "DataLoaderStateMixin",
    "IterableDatasetShard",
    "SeedableRandomSampler",
    "SkipDataLoader",
    "prepare_data_loader",
    "skip_first_batches",
]
__getattr__ = other_names(__name__)
