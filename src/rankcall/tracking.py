"""Stands for `accelerate.tracking`."""

from rankcall.train.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, WandBTracker, on_main_process
from rankcall.train.unsupported import missing_names

__all__ = ["GeneralTracker", "MLflowTracker", "TensorBoardTracker", "WandBTracker", "on_main_process"]
__getattr__ = missing_names(__name__)
