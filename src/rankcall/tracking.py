"""Stands for `accelerate.tracking`."""

from rankcall.train.refused import missing_names
from rankcall.train.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, WandBTracker, on_main_process

__all__ = ["GeneralTracker", "MLflowTracker", "TensorBoardTracker", "WandBTracker", "on_main_process"]
__getattr__ = missing_names(__name__)
