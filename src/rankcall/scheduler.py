"""Stands for `accelerate.scheduler`."""

from rankcall.train.borrowed import other_names
from rankcall.train.optimizer import AcceleratedScheduler

__all__ = ["AcceleratedScheduler"]
__getattr__ = other_names(__name__)
