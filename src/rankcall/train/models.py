"""What is done to a model under every strategy: comparing it across ranks, compiling it, finding it in its wrappers."""

import hashlib
import sys
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any

import torch
from torch import nn

from rankcall.train.borrowed import from_accelerate
from rankcall.train.errors import ModelMismatchError, by_rank
from rankcall.train.group import from_all_ranks
from rankcall.train.precision import unwrap_forward
from rankcall.train.settings.options import TorchDynamoPlugin


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: if the module is not loaded, no such object exists."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_compiled_module(module: nn.Module) -> bool:
    """Whether this is the wrapper that `torch.compile` returns."""
    return is_instance(module, "torch._dynamo.eval_frame", "OptimizedModule")


def is_sharded(tensor: object) -> bool:
    return is_instance(tensor, "torch.distributed.tensor", "DTensor")


def mesh_of(tensor: Any) -> Any:
    """None for a plain tensor."""
    return tensor.device_mesh if is_sharded(tensor) else None


def is_parallel_wrapper(model: nn.Module) -> bool:
    wrappers = (nn.parallel.DistributedDataParallel, nn.DataParallel)
    return isinstance(model, wrappers) or is_instance(model, "deepspeed", "DeepSpeedEngine")


def bare(model: Any) -> nn.Module:
    """The script's own module, out of every wrapper."""
    while is_compiled_module(model) or is_parallel_wrapper(model):
        model = model._orig_mod if is_compiled_module(model) else model.module
    module: nn.Module = model
    return module


def extract_model_from_parallel(
    model: Any, keep_fp32_wrapper: bool = True, keep_torch_compile: bool = True
) -> nn.Module:
    """The model without DDP or DeepSpeed around it. It shares its weights with the prepared one."""
    inner = bare(model)
    if not keep_fp32_wrapper:
        unwrap_forward(inner)
    while is_parallel_wrapper(model):
        model = model.module
    return model if keep_torch_compile and is_compiled_module(model) and model._orig_mod is inner else inner


def plain_name(name: str) -> str:
    """A parameter's name without the parts that torch's wrappers add."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def spans_devices(model: nn.Module) -> bool:
    """Whether Transformers' `device_map` has spread the model over several devices."""
    return any(len(set(getattr(module, "hf_device_map", {}).values())) > 1 for module in model.modules())


def state_with_offloaded(model: nn.Module) -> dict[str, Any]:
    """The state dict, with the weights that Accelerate's hooks keep on the CPU or on disk until they are needed."""
    state = model.state_dict()
    if not any(getattr(value, "is_meta", False) for value in state.values()):
        return state
    for prefix, module in model.named_modules(remove_duplicate=False):
        if getattr(getattr(module, "_hf_hook", None), "offload", False):
            with from_accelerate("accelerate.utils", "An offloaded model").align_module_device(module, "cpu"):
                loaded = module.state_dict(prefix=f"{prefix}." if prefix else "")
            state.update({name: value for name, value in loaded.items() if not getattr(value, "is_meta", False)})
    return state


def classes_named(model: nn.Module, names: Iterable[str] | str, setting: str) -> set[type]:
    """The classes of the model's modules that have these names."""
    present = {type(module).__name__: type(module) for module in model.modules()}
    wanted = [name.strip() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]
    if missing := [name for name in wanted if name not in present]:
        raise ValueError(f"{setting} names {missing[0]}, but the model has only: {', '.join(sorted(present))}.")
    return {present[name] for name in wanted}


def compile_in_place(model: nn.Module, plugin: TorchDynamoPlugin) -> None:
    """Compiling in place adds no wrapper, so the names of the weights stay as they are."""
    if not plugin.enabled or is_compiled_module(model):
        return
    for region in _regions(model) if plugin.use_regional_compilation else [model]:
        region.compile(**plugin.to_kwargs())


def _regions(module: nn.Module) -> list[nn.Module]:
    """Each repeated block by itself, so that one compilation serves all, and the largest parts without any."""
    if not any(isinstance(part, nn.ModuleList) for part in module.modules()):
        return [module]
    if isinstance(module, nn.ModuleList) and len({type(block) for block in module}) == 1:
        return list(module)
    return [region for child in module.children() for region in _regions(child)]


def check_same_on_all_ranks(model: nn.Module) -> None:
    """Raise on every rank if the parameters differ in number, shape, type or being trainable. Names may differ."""
    own_to_each_rank = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    layout = [(name, _describe(value)) for name, value in model.named_parameters() if name not in own_to_each_rank]
    digest = hashlib.sha256(repr([description for _, description in layout]).encode()).hexdigest()
    if len(set(from_all_ranks(digest))) == 1:
        return
    for number, row in enumerate(zip_longest(*from_all_ranks(layout), fillvalue=("", "no such parameter")), 1):
        if len({description for _, description in row}) > 1:
            raise ModelMismatchError(
                f"`prepare` got different models on different ranks. The first difference is parameter {number}:\n"
                f"{by_rank(' '.join(entry).strip() for entry in row)}\n"
                "Build the same model on every rank: look for a size that depends on the rank or on its data."
            )


def _describe(parameter: torch.Tensor) -> str:
    shape = getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 leaves an empty tensor in its place.
    return f"{list(shape)} {str(parameter.dtype).removeprefix('torch.')}{'' if parameter.requires_grad else ' frozen'}"
