"""The `is_*_available` questions that scripts ask, and the import of optional packages."""

from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from rankcall.train.devices import accelerator_type, supports_bf16


def is_installed(package: str) -> bool:
    """Whether it can be imported. A bare folder of that name, such as the `wandb/` of old runs, does not count."""
    spec = find_spec(package)
    return spec is not None and spec.origin is not None


def require(module: str, purpose: str) -> Any:
    """Import an optional module, or say what needs it and how to get it."""
    package = module.partition(".")[0]
    if not is_installed(package):
        raise ImportError(f"{purpose} needs the package {package}. Install it with `pip install {package}`.")
    return import_module(module)


def _has_device(kind: str) -> bool:
    return accelerator_type() == kind


def is_bf16_available() -> bool:
    return supports_bf16(accelerator_type() or "cpu")


def is_fp16_available() -> bool:
    return bool(torch.amp.autocast_mode.is_autocast_available(accelerator_type() or "cpu"))


is_cuda_available = partial(_has_device, "cuda")
is_hpu_available = partial(_has_device, "hpu")
is_mps_available = partial(_has_device, "mps")
is_npu_available = partial(_has_device, "npu")
is_xpu_available = partial(_has_device, "xpu")
is_datasets_available = partial(is_installed, "datasets")
is_deepspeed_available = partial(is_installed, "deepspeed")
is_mlflow_available = partial(is_installed, "mlflow")
is_peft_available = partial(is_installed, "peft")
is_pytest_available = partial(is_installed, "pytest")
is_rich_available = partial(is_installed, "rich")
is_tensorboard_available = partial(is_installed, "tensorboard")
is_torchao_available = partial(is_installed, "torchao")
is_transformers_available = partial(is_installed, "transformers")
is_wandb_available = partial(is_installed, "wandb")
