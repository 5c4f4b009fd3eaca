"""What Accelerate has and rankcall lacks. Using any of it says so, and what to do instead."""

from typing import NoReturn

from rankcall.train.errors import UnsupportedError

_KEEP_ACCELERATE = "Keep this script on Accelerate; `rankcall launch` still starts and watches it."
ON_DEEPSPEED = f"Its tensor and context parallelism are torch's, through `ParallelismConfig`. {_KEEP_ACCELERATE}"
MEGATRON = f"It has no Megatron-LM strategy. {_KEEP_ACCELERATE}"
OTHER_FP8 = "Its fp8 runs on torchao: use `AORecipeKwargs`, or the fp8 backend AO."
ONE_ENGINE = f"It trains one DeepSpeed model, with one plugin. {_KEEP_ACCELERATE}"
LOMO = f"It does not drive LOMO optimizers. {_KEEP_ACCELERATE}"

# These work on the internals of Accelerate's own classes, so they cannot come from the installed Accelerate.
_NAMES = {
    "Use `Accelerator.save_state` and `load_state`.": (
        "load_fsdp_model load_fsdp_optimizer save_fsdp_model save_fsdp_optimizer"
    ),
    "Use `Accelerator.prepare`, with `activation_checkpointing` in the FSDP plugin if you want that.": (
        "fsdp2_apply_ac fsdp2_prepare_model"
    ),
    "Test for `accelerator.distributed_type == DistributedType.DEEPSPEED`.": (
        "DeepSpeedEngineWrapper DeepSpeedOptimizerWrapper DeepSpeedSchedulerWrapper"
    ),
    "Subclass or test for `DataLoaderShard`.": "DataLoaderAdapter",
}
MISSING_NAMES = {name: advice for advice, names in _NAMES.items() for name in names.split()}


def refuse(what: str, advice: str) -> NoReturn:
    raise UnsupportedError(f"rankcall does not have {what}. {advice}")


class _RefusedMemberError(UnsupportedError, AttributeError):
    """Also an AttributeError, so that `hasattr` answers no."""


class Refused:
    """A member of Accelerate's class that ours lacks."""

    def __init__(self, advice: str) -> None:
        self.advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = f"{owner.__name__}.{name}"

    def __get__(self, instance: object, owner: type | None = None) -> "Refused":
        if instance is None:
            return self
        raise _RefusedMemberError(f"rankcall does not have `{self.name}`. {self.advice}")

    def __set__(self, instance: object, value: object) -> None:
        self.__get__(instance)
