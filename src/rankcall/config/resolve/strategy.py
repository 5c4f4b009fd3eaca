"""How Accelerate's flags and config file say the job is to be distributed."""

from typing import Literal

from msgspec import Struct

from rankcall.config.errors import exclusive, ignored
from rankcall.config.settings import Given
from rankcall.config.sources.accelerate_file import ConfigFile
from rankcall.model.setting import DEFAULT, Origin

Kind = Literal["single", "ddp", "fsdp", "deepspeed", "unstated"]

_BY_FLAG: dict[str, Kind] = {"multi_gpu": "ddp", "use_fsdp": "fsdp", "use_deepspeed": "deepspeed"}
_BY_TYPE: dict[str, Kind] = {"NO": "single", "MPS": "single", "FSDP": "fsdp", "DEEPSPEED": "deepspeed"}


class Strategy(Struct, frozen=True):
    kind: Kind = "unstated"  # "unstated": the number of GPUs decides.
    cpu: bool = False
    origin: Origin = DEFAULT
    parallelism: bool = False


def choose_strategy(given: Given, config: ConfigFile | None) -> Strategy:
    flags = [name for name in _BY_FLAG if given[name]]
    clashing = [*flags, "cpu"] if given["cpu"] and "multi_gpu" in flags else flags
    if len(clashing) > 1:
        raise exclusive(given.setting(clashing[0]).origin, given.setting(clashing[1]).origin)
    cpu, parallelism = bool(given["cpu"]), bool(given["use_parallelism_config"])
    if flags:
        return Strategy(_BY_FLAG[flags[0]], cpu, given.setting(flags[0]).origin, parallelism)
    if config is None:
        return Strategy("unstated", cpu, parallelism=parallelism)
    stated = given.setting("distributed_type")
    kind = _BY_TYPE.get(stated.value, "ddp")
    cpu = cpu or stated.value == "MULTI_CPU" or (kind == "single" and bool(given["use_cpu"]))
    if given["use_cpu"] and not cpu:
        summary = f"{given.setting('use_cpu').origin} has no effect beside {stated}, as under Accelerate"
        given.warn(ignored(summary, "To run this config on CPUs, pass --cpu."))
    return Strategy(kind, cpu, stated.origin, parallelism or bool(config.sections.get("parallelism_config")))
