"""Stands for `accelerate.logging`."""

from rankcall.train.borrowed import other_names
from rankcall.train.output import MultiProcessAdapter, get_logger

__all__ = ["MultiProcessAdapter", "get_logger"]
__getattr__ = other_names(__name__)
