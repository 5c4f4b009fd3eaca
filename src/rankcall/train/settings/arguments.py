"""Settles the `Accelerator`'s arguments where several of them set the same thing."""

from dataclasses import replace
from typing import Any

from rankcall.train import environment, unsupported
from rankcall.train.errors import warn
from rankcall.train.settings.handlers import adopt
from rankcall.train.settings.options import DataLoaderConfiguration, GradientAccumulationPlugin

_REFUSED_ARGUMENTS = {
    "torch_tp_plugin": "Pass `parallelism_config=ParallelismConfig(tp_size=...)`.",
    "megatron_lm_plugin": unsupported.MEGATRON,
}
_ALTERNATIVES = (("dynamo_backend", "dynamo_plugin"), ("deepspeed_plugin", "deepspeed_plugins"))


def check(arguments: dict[str, Any]) -> None:
    """Refuse what rankcall lacks, and two ways of saying one thing."""
    given = {name: value for name, value in arguments.items() if value is not None}
    for name, value in given.items():
        if name in _REFUSED_ARGUMENTS:
            unsupported.refuse(f"`{name}`", _REFUSED_ARGUMENTS[name])
        if name.startswith("deepspeed") and isinstance(value, dict):
            unsupported.refuse("several DeepSpeed plugins", unsupported.ONE_ENGINE)
    for first, second in _ALTERNATIVES:
        if first in given and second in given:
            raise ValueError(f"Both {first} and {second} are given. Keep one.")


def loader_options(given: DataLoaderConfiguration | None, split_batches: bool | None) -> DataLoaderConfiguration:
    options = adopt("dataloader_config", given, DataLoaderConfiguration) or DataLoaderConfiguration()
    if split_batches in (None, options.split_batches):
        return options
    warn(
        f"Accelerate 1.16 ignores the argument split_batches={split_batches} and rankcall follows it, so on several "
        "ranks the batch size differs between them. Choose with DataLoaderConfiguration(split_batches=...) instead."
    )
    return replace(options, split_batches=bool(split_batches))


def accumulation(steps: int, given: GradientAccumulationPlugin | None) -> GradientAccumulationPlugin:
    """As under Accelerate, a plugin beats the launcher's variable, which beats the script's number."""
    plugin = adopt("gradient_accumulation_plugin", given, GradientAccumulationPlugin)
    if plugin is not None:
        if steps != 1:
            raise ValueError("Both gradient_accumulation_steps and gradient_accumulation_plugin are given. Keep one.")
        return plugin
    variable = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"
    launched = steps if environment.text(variable) == "auto" else environment.integer(variable, steps)
    if steps not in (1, launched):
        warn(f"gradient_accumulation_steps is {launched} from the launcher, which beats the script's {steps}.")
    return GradientAccumulationPlugin(num_steps=launched)
