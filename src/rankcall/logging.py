"""Stands for `accelerate.logging`."""

from rankcall.train.output import MultiProcessAdapter, get_logger
from rankcall.train.unsupported import missing_names

__all__ = ["MultiProcessAdapter", "get_logger"]
__getattr__ = missing_names(__name__)
