"""Stands for `accelerate.launchers`."""

from rankcall.train.borrowed import other_names
from rankcall.train.notebook import debug_launcher, notebook_launcher

__all__ = ["debug_launcher", "notebook_launcher"]
__getattr__ = other_names(__name__)
