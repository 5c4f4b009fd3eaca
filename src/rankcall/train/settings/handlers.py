"""Takes in the settings objects that an `Accelerator` is given."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from rankcall.train import unsupported
from rankcall.train.settings.options import (
    AORecipeKwargs,
    AutocastKwargs,
    DistributedDataParallelKwargs,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    KwargsHandler,
    ProfileKwargs,
)

_SLOTS = {
    AORecipeKwargs: "fp8",
    AutocastKwargs: "autocast",
    DistributedDataParallelKwargs: "ddp",
    GradScalerKwargs: "scaler",
    InitProcessGroupKwargs: "process_group",
    ProfileKwargs: "profile",
}
# Fields that Accelerate's classes fill in by themselves, with values that would mean something else here.
_DERIVED = {
    "FullyShardedDataParallelPlugin": (
        "param_init_fn",
        "state_dict_config",
        "optim_state_dict_config",
        "use_orig_params",
    ),
    "GradientAccumulationPlugin": ("adjust_scheduler",),
}

T = TypeVar("T")


def adopt(argument: str, given: Any, kind: type[T]) -> T | None:
    """Our class or, where one of the script's imports still names `accelerate`, a copy of its namesake."""
    if given is None or isinstance(given, kind):
        return given
    if type(given).__name__ != kind.__name__ or not type(given).__module__.startswith("accelerate."):
        raise wrong_class(argument, given, f"a {kind.__name__}")
    if kind is InitProcessGroupKwargs:  # Its backend reads `nccl` when none was chosen.
        return kind(**given.to_kwargs())
    derived = _DERIVED.get(kind.__name__, ())
    return kind(**{spec.name: getattr(given, spec.name) for spec in fields(given) if spec.name not in derived})


@dataclass
class Handlers:
    """One handler of each kind."""

    fp8: AORecipeKwargs | None = None
    autocast: AutocastKwargs = field(default_factory=AutocastKwargs)
    ddp: DistributedDataParallelKwargs = field(default_factory=DistributedDataParallelKwargs)
    scaler: GradScalerKwargs = field(default_factory=GradScalerKwargs)
    process_group: InitProcessGroupKwargs = field(default_factory=InitProcessGroupKwargs)
    profile: ProfileKwargs = field(default_factory=ProfileKwargs)

    @classmethod
    def sort(cls, given: Iterable[KwargsHandler]) -> "Handlers":
        handlers, seen = cls(), set()
        for handler in given:
            names = {base.__name__ for base in type(handler).__mro__}
            kind = next((kind for kind in _SLOTS if kind.__name__ in names), None)
            if "TERecipeKwargs" in names:
                unsupported.refuse("fp8 through Transformer Engine", unsupported.OTHER_FP8)
            if kind is None:
                raise wrong_class("kwargs_handlers", handler, " or ".join(kind.__name__ for kind in _SLOTS))
            if kind in seen:
                raise ValueError(f"kwargs_handlers holds two {type(handler).__name__}. Merge them into one.")
            seen.add(kind)
            setattr(handlers, _SLOTS[kind], adopt("kwargs_handlers", handler, kind))
        return handlers


def wrong_class(argument: str, given: object, expected: str) -> TypeError:
    kind = type(given)
    return TypeError(
        f"{argument} got a {kind.__module__}.{kind.__name__}. It takes {expected}, imported from `rankcall.utils`."
    )
