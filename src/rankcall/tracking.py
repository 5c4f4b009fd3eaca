"""Stands for `accelerate.tracking`."""

from rankcall.train.borrowed import other_names
from rankcall.train.tracking import (
    LOGGER_TYPE_TO_CLASS,
    GeneralTracker,
    MLflowTracker,
    TensorBoardTracker,
    WandBTracker,
    on_main_process,
    register_tracker_class,
)

__all__ = [
    "LOGGER_TYPE_TO_CLASS",
    "GeneralTracker",
    "MLflowTracker",
    "TensorBoardTracker",
    "WandBTracker",
    "on_main_process",
    "register_tracker_class",
]
__getattr__ = other_names(__name__)
