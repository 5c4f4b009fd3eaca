"""Stands for `accelerate.scheduler`."""

from rankcall.train.optimizer import AcceleratedScheduler
from rankcall.train.unsupported import missing_names

__all__ = ["AcceleratedScheduler"]
__getattr__ = missing_names(__name__)
