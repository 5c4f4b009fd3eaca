"""Stands for `accelerate.accelerator`."""

from rankcall.train.accelerator import Accelerator
from rankcall.train.borrowed import other_names
from rankcall.train.settings.enums import DistributedType
from rankcall.train.settings.options import DataLoaderConfiguration, GradientAccumulationPlugin, ProjectConfiguration
from rankcall.train.state import AcceleratorState, PartialState

__all__ = [
    "Accelerator",
    "AcceleratorState",
    "DataLoaderConfiguration",
    "DistributedType",
    "GradientAccumulationPlugin",
    "PartialState",
    "ProjectConfiguration",
]
__getattr__ = other_names(__name__)
