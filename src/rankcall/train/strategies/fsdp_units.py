"""Chooses the modules that FSDP gathers and frees as one unit."""

import re
from collections import Counter
from collections.abc import Callable
from functools import partial

from torch import nn
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy

from rankcall.train.errors import warn
from rankcall.train.models import classes_named
from rankcall.train.settings.fsdp import FullyShardedDataParallelPlugin

Policy = Callable[..., bool]
"""FSDP1's kind, which PEFT's recipe also builds: called with `module`, `recurse` and `nonwrapped_numel`."""


def choose_units(model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> dict[str, nn.Module]:
    """The units by name, inner ones first. The model itself, which takes what is left, is not among them."""
    policy = _policy(model, plugin)
    uses = _uses(model)
    units: dict[str, nn.Module] = {}

    def visit(name: str, module: nn.Module) -> int:
        """Returns how many of the module's weights are now in a unit."""
        size = sum(parameter.numel() for parameter in module.parameters())
        if policy is None or not policy(module=module, recurse=True, nonwrapped_numel=size):
            return 0
        taken = sum(visit(f"{name}.{key}".lstrip("."), child) for key, child in module.named_children())
        # A container is never called, so nothing would gather its weights. Tied weights must be in one unit.
        fits = type(module).forward is not nn.Module.forward and all(uses[p] == n for p, n in _uses(module).items())
        if name and size and fits and policy(module=module, recurse=False, nonwrapped_numel=size - taken):
            units[name] = module
            return size
        return taken

    visit("", model)
    return units


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _policy(model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> Policy | None:
    chosen = plugin.auto_wrap_policy
    if chosen in ("TRANSFORMER_BASED_WRAP", transformer_auto_wrap_policy):
        return partial(transformer_auto_wrap_policy, transformer_layer_cls=_block_classes(model, plugin))
    if chosen in ("SIZE_BASED_WRAP", size_based_auto_wrap_policy):
        least = plugin.min_num_params
        return partial(size_based_auto_wrap_policy, min_num_params=least) if least else None
    if chosen in ("NO_WRAP", None) or callable(chosen):
        return chosen if callable(chosen) else None
    raise ValueError(f"auto_wrap_policy is {chosen!r}. Give TRANSFORMER_BASED_WRAP, SIZE_BASED_WRAP or a function.")


def _block_classes(model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> set[type]:
    if plugin.transformer_cls_names_to_wrap:
        return classes_named(model, plugin.transformer_cls_names_to_wrap, "transformer_cls_names_to_wrap")
    # Transformers and diffusers models list their blocks.
    names = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}
    classes: set[type] = {type(module) for module in model.modules() if type(module).__name__ in names}
    if not classes:
        warn("The model does not list its blocks, so FSDP gathers it whole. Set transformer_cls_names_to_wrap.")
    return classes


def unsharded_parameters(model: nn.Module, plugin: FullyShardedDataParallelPlugin) -> set[nn.Parameter]:
    """Those of `ignored_modules`, and quantized ones, since FSDP shards only floating-point tensors."""
    ignored = plugin.ignored_modules or ()
    if isinstance(ignored, str):
        ignored = [module for name, module in model.named_modules() if re.fullmatch(ignored, name)]
    parameters = {parameter for module in ignored for parameter in module.parameters()}
    if any(parameter.requires_grad for parameter in parameters):
        warn("FSDP does not average the gradients of ignored_modules, so each rank trains its own copy of them.")
    return parameters | {p for p in model.parameters() if not p.is_floating_point() and not p.is_complex()}
