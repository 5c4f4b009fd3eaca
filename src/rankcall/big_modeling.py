"""Stands for `accelerate.big_modeling`, whose names come from the installed Accelerate."""

from rankcall.train.borrowed import other_names

__getattr__ = other_names(__name__)
