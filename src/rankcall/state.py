"""Stands for `accelerate.state`."""

from rankcall.train.accumulation import GradientState
from rankcall.train.borrowed import other_names
from rankcall.train.settings.enums import DistributedType
from rankcall.train.state import AcceleratorState, PartialState, is_initialized

__all__ = ["AcceleratorState", "DistributedType", "GradientState", "PartialState", "is_initialized"]
__getattr__ = other_names(__name__)
