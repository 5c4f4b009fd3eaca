"""The objects that an `Accelerator` has prepared, in order. A checkpoint holds their states."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from rankcall.train.data.loader import DataLoaderShard
from rankcall.train.optimizer import AcceleratedOptimizer, AcceleratedScheduler
from rankcall.train.settings.options import DataLoaderConfiguration


@dataclass
class Prepared:
    """`models` holds the script's own modules, without DDP or an engine around them."""

    loader_options: DataLoaderConfiguration
    models: list[nn.Module] = field(default_factory=list)
    optimizers: list[AcceleratedOptimizer] = field(default_factory=list)
    schedulers: list[AcceleratedScheduler] = field(default_factory=list)
    loaders: list[DataLoaderShard] = field(default_factory=list)
    step: int = 0
    """Batches accumulated since the last loader ended."""

    @property
    def split_batches(self) -> bool:
        return self.loader_options.split_batches

    def clear(self) -> None:
        self.models, self.optimizers, self.schedulers, self.loaders, self.step = [], [], [], [], 0


def remember(kept: list[Any], value: Any) -> None:
    if not any(value is other for other in kept):
        kept.append(value)
