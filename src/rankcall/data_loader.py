"""Stands for `accelerate.data_loader`."""

from rankcall.train.data.dispatch import DataLoaderDispatcher
from rankcall.train.data.loader import DataLoaderShard
from rankcall.train.data.prepare import prepare_data_loader, skip_first_batches
from rankcall.train.data.samplers import BatchSamplerShard, IterableDatasetShard, SeedableRandomSampler
from rankcall.train.unsupported import missing_names

__all__ = [
    "BatchSamplerShard",
    "DataLoaderDispatcher",
    "DataLoaderShard",
    "IterableDatasetShard",
    "SeedableRandomSampler",
    "prepare_data_loader",
    "skip_first_batches",
]
__getattr__ = missing_names(__name__)
