"""Sorts an `Accelerator`'s `kwargs_handlers` by what they configure."""

from collections.abc import Iterable
from dataclasses import dataclass, field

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
            slot = next((slot for kind, slot in _SLOTS.items() if isinstance(handler, kind)), None)
            if slot is None:
                raise wrong_class("kwargs_handlers", handler, " or ".join(kind.__name__ for kind in _SLOTS))
            if slot in seen:
                raise ValueError(f"kwargs_handlers holds two {type(handler).__name__}. Merge them into one.")
            seen.add(slot)
            setattr(handlers, slot, handler)
        return handlers


def wrong_class(argument: str, given: object, expected: str) -> TypeError:
    """The usual cause is one import that still names `accelerate`."""
    kind = type(given)
    return TypeError(
        f"{argument} got a {kind.__module__}.{kind.__name__}. It takes {expected}, imported from `rankcall.utils`."
    )
