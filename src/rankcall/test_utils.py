"""Stands for `accelerate.test_utils`, from which Accelerate's examples take their test data."""

import sys

from rankcall.train.borrowed import add_submodules, other_names

__all__: list[str] = []
__getattr__ = other_names(__name__)
add_submodules(sys.modules[__name__], ("examples", "testing", "training"))
