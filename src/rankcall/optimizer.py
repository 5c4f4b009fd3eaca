"""Stands for `accelerate.optimizer`."""

from rankcall.train.optimizer import AcceleratedOptimizer
from rankcall.train.unsupported import missing_names

__all__ = ["AcceleratedOptimizer"]
__getattr__ = missing_names(__name__)
