"""Stands for `accelerate.parallelism_config`."""

from rankcall.train.borrowed import other_names
from rankcall.train.settings.parallelism import ParallelismConfig

__all__ = ["ParallelismConfig"]
__getattr__ = other_names(__name__)
