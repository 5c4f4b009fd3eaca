"""Stands for `accelerate.launchers`."""

from rankcall.train.notebook import debug_launcher, notebook_launcher
from rankcall.train.unsupported import missing_names

__all__ = ["debug_launcher", "notebook_launcher"]
__getattr__ = missing_names(__name__)
