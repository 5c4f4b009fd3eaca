"""Stands for `accelerate.accelerator`."""

from rankcall.train.accelerator import Accelerator
from rankcall.train.settings.enums import DistributedType
from rankcall.train.settings.options import DataLoaderConfiguration, GradientAccumulationPlugin, ProjectConfiguration
from rankcall.train.state import AcceleratorState, PartialState
from rankcall.train.unsupported import missing_names

__all__ = [
    "Accelerator",
    "AcceleratorState",
    "DataLoaderConfiguration",
    "DistributedType",
    "GradientAccumulationPlugin",
    "PartialState",
    "ProjectConfiguration",
]
__getattr__ = missing_names(__name__)
