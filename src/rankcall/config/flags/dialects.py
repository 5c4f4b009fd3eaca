"""Which tables each command takes."""

from collections.abc import Mapping

from rankcall.config.flags import accelerate, deepspeed, rankcall, torchrun
from rankcall.config.flags.flag import Flag, Table
from rankcall.model.request import Dialect

Groups = Mapping[str, Table]

OWN: Groups = {"rankcall's own": (*rankcall.OWN, rankcall.FORWARD_ENV)}
ACCELERATE: Groups = {
    "Accelerate": accelerate.GENERAL,
    "Accelerate and torchrun": accelerate.ELASTIC,
    "torch.compile": accelerate.DYNAMO,
    "FSDP": accelerate.FSDP,
    "DeepSpeed through Accelerate": (*accelerate.DEEPSPEED, *accelerate.HOSTFILE),
    "fp8": accelerate.FP8,
    "Parallelism": accelerate.PARALLELISM,
    "Other platforms": accelerate.ELSEWHERE,
}
TORCHRUN: Groups = {"torchrun": torchrun.TORCHRUN, "Accelerate and torchrun": accelerate.ELASTIC}
DEEPSPEED: Groups = {"DeepSpeed": deepspeed.DEEPSPEED}

GROUPS: Mapping[Dialect, Groups] = {
    "accelerate": {**OWN, **ACCELERATE},
    "torchrun": {**OWN, **TORCHRUN},
    "deepspeed": {**OWN, **DEEPSPEED},
    "launch": {**OWN, "rankcall launch only": (rankcall.HOSTS,), **ACCELERATE, **TORCHRUN, **DEEPSPEED},
}
# What follows `rankcall` on the command line.
COMMANDS: Mapping[Dialect, str] = {
    "launch": "launch",
    "accelerate": "accelerate launch",
    "torchrun": "torchrun",
    "deepspeed": "deepspeed",
}


def rows(groups: Groups) -> list[Flag]:
    return [flag for table in groups.values() for flag in table]


def by_name(groups: Groups) -> dict[str, Flag]:
    """Each name and alias. Where two launchers share one, the first table's row stands."""
    return {name: flag for flag in reversed(rows(groups)) for name in (flag.name, *flag.aliases)}
