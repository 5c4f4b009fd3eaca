"""Stands for `accelerate.state`."""

from rankcall.train.accumulation import GradientState
from rankcall.train.settings.enums import DistributedType
from rankcall.train.state import AcceleratorState, PartialState, is_initialized
from rankcall.train.unsupported import missing_names

__all__ = ["AcceleratorState", "DistributedType", "GradientState", "PartialState", "is_initialized"]
__getattr__ = missing_names(__name__)
