"""Accelerate's config file, as every release from 0.12 on has written it."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec import Struct, field

from rankcall.config import values
from rankcall.config.errors import ignored, invalid, nearest, quoted, suggestion, tolerated, unsupported
from rankcall.config.flags import accelerate
from rankcall.config.flags.dialects import ACCELERATE, OWN, by_name
from rankcall.config.flags.flag import Flag, Table
from rankcall.config.settings import Entry, Given, parse
from rankcall.config.sources.text_file import read_text
from rankcall.model.finding import Refusal
from rankcall.model.setting import Origin

if TYPE_CHECKING:
    from rankcall.config.sources.yaml_file import Item

MAX_BYTES = 64 * 1024

_FLAGS = by_name(ACCELERATE)
_DEVICE_TYPES = [f"MULTI_{device}" for device in ("GPU", "CPU", "XPU", "NPU", "MLU", "SDAA", "MUSA", "HPU", "NEURON")]
_OTHER_TYPES = {"XLA": accelerate.NO_TPU, "TPU": accelerate.NO_TPU, "MEGATRON_LM": accelerate.NO_MEGATRON}
_TYPE = Flag("distributed_type", values.choice("NO", *_DEVICE_TYPES, "FSDP", "DEEPSPEED", "MPS", "TP", *_OTHER_TYPES))
_SHARED_WITH_FLAGS = (
    "num_processes num_machines machine_rank main_process_ip main_process_port gpu_ids mixed_precision debug "
    "same_network dynamo_backend"
)
KEYS = {
    **{name: _FLAGS[name] for name in _SHARED_WITH_FLAGS.split()},
    "distributed_type": _TYPE,
    "use_cpu": Flag("use_cpu"),
    "fp16": Flag("fp16", lambda text: "fp16" if values.boolean(text) else None, setting="mixed_precision"),
    # Accelerate reads these two and then keeps its flags' defaults.
    "rdzv_backend": Flag("rdzv_backend", values.text, setting="rdzv_backend_in_file"),
    "enable_cpu_affinity": Flag("enable_cpu_affinity", setting="cpu_affinity_in_file"),
}
# Each section's prefix, which its keys may leave out, and its flags.
SECTIONS: Mapping[str, tuple[str, Table]] = {
    "deepspeed_config": ("", (*accelerate.DEEPSPEED, *accelerate.HOSTFILE)),
    "fsdp_config": ("fsdp_", accelerate.FSDP),
    "dynamo_config": ("dynamo_", accelerate.DYNAMO),
    "fp8_config": ("fp8_", accelerate.FP8),
    "parallelism_config": ("", accelerate.PARALLELISM),
    "mpirun_config": ("", (_FLAGS["mpirun_hostfile"],)),
}
FOR_OTHER_PLATFORMS = (
    "compute_environment", "main_training_function", "downcast_bf16", "command_file", "commands", "tpu_name",
    "tpu_zone", "tpu_vm", "tpu_env", "tpu_use_cluster", "tpu_use_sudo", "megatron_lm_config", "ipex_config",
    "tp_config",
)  # fmt: skip
# Some release of `accelerate config` wrote the first name, but today's launcher reads only the second.
_RENAMED = {
    "fsdp_backward_prefetch_policy": "fsdp_backward_prefetch",
    "fp8_amax_history_length": "amax_history_len",
    "fp8_amax_compute_algorithm": "amax_compute_algo",
    "fp8_optimization_level": "opt_level",
}


class ConfigFile(Struct, frozen=True):
    path: str
    text: str
    sections: dict[str, list[str]] = field(default_factory=dict)  # The keys of each section, as written.


def default_path(environ: Mapping[str, str]) -> str:
    cache = environ.get("XDG_CACHE_HOME") or os.path.join(environ.get("HOME", "~"), ".cache")
    home = environ.get("HF_HOME") or os.path.join(cache, "huggingface")
    return os.path.join(os.path.expanduser(home), "accelerate", "default_config.yaml")


def find_config(given: Given, environ: Mapping[str, str]) -> tuple[str, str] | None:
    """The path and text of the config file that applies. As under Accelerate, `--cpu` skips the default one."""
    path = given["config_file"]
    if path is None and not given["cpu"] and os.path.isfile(default_path(environ)):
        path = default_path(environ)
    if path is None:
        return None
    path = os.path.expanduser(path)
    return path, read_config(path)


def read_config(path: str) -> str:
    return read_text(path, "the config file", MAX_BYTES)


def add_config(path: str, text: str, given: Given) -> ConfigFile:
    """Adds the file's settings to `given`."""
    from rankcall.config.sources.yaml_file import read_document

    items = read_document(path, text, given.warnings)
    _check_platform(items, path)
    for key, item in items.items():
        if key not in (*KEYS, *SECTIONS, *FOR_OTHER_PLATFORMS):
            raise _unknown_key(key, Origin("file", quoted(key), path, item.line))
    config = ConfigFile(path, text)
    for name in (name for name in items if name in SECTIONS):
        config.sections[name] = _add_section(name, items[name], path, given)
    for key, flag in KEYS.items():
        if key in items:
            _add(flag, items[key], Origin("file", key, path, items[key].line), given)
    if not (kind := given.find("distributed_type")):
        fix = "Add a line such as `distributed_type: MULTI_GPU`. Is this perhaps DeepSpeed's or the script's config?"
        raise invalid(f"the config file {path} has no distributed_type", fix)
    if kind.value in _OTHER_TYPES:
        raise unsupported(kind, _OTHER_TYPES[kind.value])
    return config


def _check_platform(items: Mapping[str, "Item"], path: str) -> None:
    if (item := items.get("compute_environment")) and item.value is not None:
        origin = Origin("file", "compute_environment", path, item.line)
        if parse(values.choice("LOCAL_MACHINE", "AMAZON_SAGEMAKER"), str(item.value), origin) != "LOCAL_MACHINE":
            raise unsupported(f"AMAZON_SAGEMAKER ({origin})", accelerate.NO_SAGEMAKER)


def _unknown_key(key: str, origin: Origin) -> Refusal:
    homes = [name for name, (_, table) in SECTIONS.items() if any(flag.name == key for flag in table)]
    if homes:
        fix = f"Indent it under {homes[0]}."
    elif key in _FLAGS or key in by_name(OWN):
        fix = f"It is a flag only: pass --{key}."
    else:
        fix = suggestion(key, [*KEYS, *SECTIONS, *FOR_OTHER_PLATFORMS], "Delete it: Accelerate has no such key.")
    return invalid(f"the key {origin} is unknown", fix)


def _add_section(name: str, section: "Item", path: str, given: Given) -> list[str]:
    if not section.value:
        return []
    if not isinstance(section.value, dict):
        fix = "Put its keys on the lines below it, indented."
        raise invalid(f"{name} in {path}:{section.line} is {quoted(section.value)}, which is not a section", fix)
    prefix, table = SECTIONS[name]
    for key, item in section.value.items():
        full_name = key if key.startswith(prefix) else prefix + key
        origin = Origin("file", key, path, item.line)
        if full_name in _FLAGS:  # Accelerate lets a section set any flag, not only its own.
            _add(_FLAGS[full_name], item, origin, given, lenient=True)
        elif full_name in _RENAMED:
            fix = f"To have it take effect, rename it to {_RENAMED[full_name]}."
            given.warn(ignored(f"{origin} has no effect, as under Accelerate", fix))
        elif name != "mpirun_config":
            match = nearest(full_name, [flag.name for flag in table])
            fix = f"Did you mean {match}?" if match else f"Delete it: {name} has no such key."
            summary = f"the key {quoted(key)} in {path}:{item.line} is unknown, and has no effect"
            given.warn(tolerated(invalid(summary, fix)))
    return list(section.value)


def _add(flag: Flag, item: "Item", origin: Origin, given: Given, *, lenient: bool | None = None) -> None:
    if isinstance(item.value, dict):
        raise invalid(f"{origin} is a section, but takes one value", "Check the indentation of the lines below it.")
    if item.value:
        given.add(Entry(flag, item.value, origin), lenient=lenient)
