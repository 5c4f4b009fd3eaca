"""Stands for `accelerate.optimizer`."""

from rankcall.train.borrowed import other_names
from rankcall.train.optimizer import AcceleratedOptimizer

__all__ = ["AcceleratedOptimizer"]
__getattr__ = other_names(__name__)
