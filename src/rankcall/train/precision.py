"""Mixed precision: autocast, loss scaling and fp8."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from rankcall.train import devices, environment, unsupported
from rankcall.train.availability import require
from rankcall.train.errors import UnsupportedError
from rankcall.train.nested import convert_to_fp32
from rankcall.train.settings.handlers import Handlers
from rankcall.train.settings.options import AORecipeKwargs, AutocastKwargs

# fp8 covers the matrix products of linear layers only; the rest runs in bf16.
_DTYPES = {"no": None, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


class Precision:
    """One of `no`, `fp16`, `bf16` and `fp8`, on one device. With `engine_casts`, DeepSpeed does the 16-bit part."""

    def __init__(self, name: str, device: torch.device, handlers: Handlers, engine_casts: bool) -> None:
        self.name = name
        self.device = device
        self.dtype = None if engine_casts else _DTYPES[name]
        self.autocast_options = handlers.autocast
        self.recipe = handlers.fp8 or AORecipeKwargs()
        if handlers.fp8 and name != "fp8":
            raise ValueError(f"AORecipeKwargs configures fp8, but mixed_precision is {name!r}. Set it to 'fp8'.")
        self._check_device()
        scales = self.dtype is torch.float16
        self.scaler = torch.amp.grad_scaler.GradScaler(device.type, **handlers.scaler.to_kwargs()) if scales else None

    def _check_device(self) -> None:
        if _DTYPES[self.name] is torch.bfloat16 and not devices.supports_bf16(self.device.type):
            raise UnsupportedError(f"The device {self.device} cannot compute in bf16. Use mixed_precision='fp16'.")
        if self.name != "fp8":
            return
        backend = environment.text("ACCELERATE_FP8_BACKEND") or "AO"
        if backend.upper() not in ("AO", "NO"):
            unsupported.refuse(f"the fp8 backend {backend}", unsupported.OTHER_FP8)
        if not devices.supports_fp8(self.device) and not getattr(self.recipe.config, "emulate", False):
            raise UnsupportedError(
                f"The device {self.device} cannot compute in fp8, which needs NVIDIA's compute capability 8.9 or AMD's "
                "MI300. Use mixed_precision='bf16', or try the numerics slowly with "
                "AORecipeKwargs(config=Float8LinearConfig(emulate=True))."
            )

    def autocast(self, options: AutocastKwargs | None = None) -> AbstractContextManager[Any]:
        if self.dtype is None:
            return nullcontext()
        options = options or self.autocast_options
        return torch.autocast(self.device.type, self.dtype, options.enabled, options.cache_enabled)

    def wrap_forward(self, model: nn.Module) -> None:
        """Make the model's forward pass run under autocast and return fp32."""
        if self.dtype is not None:
            unwrap_forward(model)
            wrapper = partial(_forward_in_autocast, self, model.forward)
            model.forward = update_wrapper(wrapper, model.forward)  # Transformers inspects its signature.

    def convert_to_fp8(self, model: nn.Module, sharded: bool) -> None:
        """Swap the linear layers for torchao's, if this is fp8."""
        if self.name != "fp8":
            return
        float8 = require("torchao.float8", "mixed_precision='fp8'")
        config = self.recipe.config or float8.Float8LinearConfig(
            pad_inner_dim=self._fp8_switch("pad_inner_dim"),
            enable_fsdp_float8_all_gather=sharded and self._fp8_switch("enable_fsdp_float8_all_gather"),
        )
        chosen = self.recipe.module_filter_func or _inner_aligned_layers(model)
        float8.convert_to_float8_training(model, config=config, module_filter_fn=chosen)

    def _fp8_switch(self, name: str) -> bool:
        given = getattr(self.recipe, name)
        return environment.parse_flag_from_env(f"ACCELERATE_FP8_{name.upper()}", True) if given is None else bool(given)


def _inner_aligned_layers(model: nn.Module) -> Callable[[nn.Module, str], bool]:
    """The first and last layers are too sensitive for fp8, and its kernels need sizes that divide by 16."""
    linear = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    chosen = {name for name, layer in linear[1:-1] if layer.in_features % 16 == 0 == layer.out_features % 16}
    return lambda _, name: name in chosen


def _forward_in_autocast(precision: Precision, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with precision.autocast():
        outputs = forward(*args, **kwargs)
    return convert_to_fp32(outputs)


def unwrap_forward(model: nn.Module) -> None:
    """Undo `wrap_forward`."""
    wrapper = vars(model).get("forward")
    if isinstance(wrapper, partial) and wrapper.func is _forward_in_autocast:
        del model.forward
        if model.forward != wrapper.args[1]:  # Another library had replaced it before us.
            model.forward = wrapper.args[1]


def convert_outputs_to_fp32(model_forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a function so that it returns fp32."""
    return update_wrapper(lambda *args, **kwargs: convert_to_fp32(model_forward(*args, **kwargs)), model_forward)
