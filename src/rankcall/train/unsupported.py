"""What Accelerate has and rankcall lacks. Using any of it says so, and what to do instead."""

from collections.abc import Callable
from typing import NoReturn

from rankcall.train.errors import UnsupportedError

_KEEP_ACCELERATE = "Keep this script on Accelerate; `rankcall launch` still starts and watches it."
PARALLELISM = f"It has data parallelism only: DDP, FSDP2 and ZeRO. {_KEEP_ACCELERATE}"
MEGATRON = f"It has no Megatron-LM strategy. {_KEEP_ACCELERATE}"
OTHER_FP8 = "Its fp8 runs on torchao: use `AORecipeKwargs`, or the fp8 backend AO."
ONE_ENGINE = f"It trains one DeepSpeed model, with one plugin. {_KEEP_ACCELERATE}"
LOMO = f"It does not drive LOMO optimizers. {_KEEP_ACCELERATE}"
OTHER_TRACKER = "It has tensorboard, wandb and mlflow. For another service, pass your own `GeneralTracker`."
_BIG_MODELS = "Import it from `accelerate`: loading and offloading big models works beside rankcall."

_NAMES = {
    _BIG_MODELS: (
        "BnbQuantizationConfig cpu_offload cpu_offload_with_hook disk_offload dispatch_model get_balanced_memory "
        "get_max_memory infer_auto_device_map init_empty_weights init_on_device load_and_quantize_model "
        "load_checkpoint_and_dispatch load_checkpoint_in_model set_module_tensor_to_device"
    ),
    PARALLELISM: (
        "DeepSpeedSequenceParallelConfig ParallelismConfig TorchContextParallelConfig TorchTensorParallelConfig "
        "TorchTensorParallelPlugin prepare_pippy"
    ),
    MEGATRON: "MegatronLMDummyDataLoader MegatronLMDummyScheduler MegatronLMPlugin",
    OTHER_FP8: "FP8RecipeKwargs MSAMPRecipeKwargs TERecipeKwargs",
    OTHER_TRACKER: "AimTracker ClearMLTracker CometMLTracker DVCLiveTracker SwanLabTracker TrackioTracker",
    "Use `Accelerator.save_state` and `load_state`.": (
        "load_fsdp_model load_fsdp_optimizer save_fsdp_model save_fsdp_optimizer"
    ),
    "Run `rankcall config`.": "write_basic_config",
}
MISSING_NAMES = {name: advice for advice, names in _NAMES.items() for name in names.split()}


def refuse(what: str, advice: str) -> NoReturn:
    raise UnsupportedError(f"rankcall does not have {what}. {advice}")


def missing_names(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for one of the public modules."""

    def explain(name: str) -> NoReturn:
        if name in MISSING_NAMES:
            # `from module import name` would replace the text of an AttributeError with its own.
            raise ImportError(f"rankcall does not have `{name}`. {MISSING_NAMES[name]}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return explain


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
