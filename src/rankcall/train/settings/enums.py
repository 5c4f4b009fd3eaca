"""Accelerate's enumerations. All are strings, so they equal its own members and plain text."""

from enum import Enum


class Choice(str, Enum):
    """A string out of a fixed set, in either case."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def _missing_(cls, value: object) -> "Choice":
        for member in cls:
            if member.value.lower() == str(getattr(value, "value", value)).lower():
                return member
        raise ValueError(f"{value!r} is not a {cls.__name__}. Choose one of: {', '.join(cls)}.")


class DistributedType(str, Enum):
    """How the job is spread. Kinds that rankcall never reports are here because scripts compare with them."""

    NO = "NO"
    MULTI_CPU = "MULTI_CPU"
    MULTI_GPU = "MULTI_GPU"
    MULTI_XPU = "MULTI_XPU"
    DEEPSPEED = "DEEPSPEED"
    FSDP = "FSDP"
    MULTI_HPU = "MULTI_HPU"
    MULTI_MLU = "MULTI_MLU"
    MULTI_MUSA = "MULTI_MUSA"
    MULTI_NEURON = "MULTI_NEURON"
    MULTI_NPU = "MULTI_NPU"
    MULTI_SDAA = "MULTI_SDAA"
    MEGATRON_LM = "MEGATRON_LM"
    XLA = "XLA"
    TPU = XLA


class PrecisionType(Choice):
    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"


class RNGType(Choice):
    TORCH = "torch"
    CUDA = "cuda"
    XPU = "xpu"
    GENERATOR = "generator"


class LoggerType(Choice):
    ALL = "all"
    TENSORBOARD = "tensorboard"
    WANDB = "wandb"
    MLFLOW = "mlflow"
    AIM = "aim"
    CLEARML = "clearml"
    COMETML = "comet_ml"
    DVCLIVE = "dvclive"
    SWANLAB = "swanlab"
    TRACKIO = "trackio"


class DDPCommunicationHookType(Choice):
    NO = "no"
    FP16 = "fp16"
    BF16 = "bf16"
    POWER_SGD = "power_sgd"
    BATCHED_POWER_SGD = "batched_power_sgd"


class DynamoBackend(Choice):
    """The common backends. `TorchDynamoPlugin` also takes the name of any other that torch knows."""

    NO = "NO"
    EAGER = "EAGER"
    AOT_EAGER = "AOT_EAGER"
    INDUCTOR = "INDUCTOR"
    CUDAGRAPHS = "CUDAGRAPHS"
