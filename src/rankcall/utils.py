"""Stands for `accelerate.utils` and its submodules."""

import sys

from rankcall.train.availability import (
    is_bf16_available,
    is_cuda_available,
    is_datasets_available,
    is_deepspeed_available,
    is_fp16_available,
    is_hpu_available,
    is_mlflow_available,
    is_mps_available,
    is_npu_available,
    is_peft_available,
    is_pytest_available,
    is_rich_available,
    is_tensorboard_available,
    is_torchao_available,
    is_transformers_available,
    is_wandb_available,
    is_xpu_available,
)
from rankcall.train.borrowed import add_submodules, other_names
from rankcall.train.checkpoint.export import merge_fsdp_weights, save
from rankcall.train.collectives import (
    broadcast,
    broadcast_object_list,
    copy_tensor_to_devices,
    gather,
    gather_object,
    pad_across_processes,
    reduce,
    wait_for_everyone,
)
from rankcall.train.devices import clear_device_cache, get_torch_accelerator_backend
from rankcall.train.environment import parse_flag_from_env, patch_environment
from rankcall.train.errors import (
    CheckpointError,
    DistributedOperationException,
    ModelMismatchError,
    RankcallWarning,
    UnsupportedError,
)
from rankcall.train.memory import find_executable_batch_size, release_memory, should_reduce_batch_size
from rankcall.train.models import extract_model_from_parallel, is_compiled_module
from rankcall.train.nested import (
    concatenate,
    convert_to_fp32,
    find_batch_size,
    recursively_apply,
    send_to_device,
    slice_tensors,
)
from rankcall.train.output import tqdm
from rankcall.train.precision import convert_outputs_to_fp32
from rankcall.train.seeds import set_seed, synchronize_rng_state, synchronize_rng_states
from rankcall.train.settings.deepspeed import DeepSpeedPlugin, DummyOptim, DummyScheduler, HfDeepSpeedConfig
from rankcall.train.settings.enums import (
    DDPCommunicationHookType,
    DistributedType,
    DynamoBackend,
    LoggerType,
    PrecisionType,
    RNGType,
)
from rankcall.train.settings.fsdp import FullyShardedDataParallelPlugin
from rankcall.train.settings.options import (
    AORecipeKwargs,
    AutocastKwargs,
    DataLoaderConfiguration,
    DistributedDataParallelKwargs,
    GradientAccumulationPlugin,
    GradScalerKwargs,
    InitProcessGroupKwargs,
    KwargsHandler,
    ProfileKwargs,
    ProjectConfiguration,
    TorchDynamoPlugin,
)
from rankcall.train.settings.parallelism import ParallelismConfig, TorchContextParallelConfig, TorchTensorParallelConfig

__all__ = [
    "AORecipeKwargs",
    "AutocastKwargs",
    "CheckpointError",
    "DDPCommunicationHookType",
    "DataLoaderConfiguration",
    "DeepSpeedPlugin",
    "DistributedDataParallelKwargs",
    "DistributedOperationException",
    "DistributedType",
    "DummyOptim",
    "DummyScheduler",
    "DynamoBackend",
    "FullyShardedDataParallelPlugin",
    "GradScalerKwargs",
    "GradientAccumulationPlugin",
    "HfDeepSpeedConfig",
    "InitProcessGroupKwargs",
    "KwargsHandler",
    "LoggerType",
    "ModelMismatchError",
    "ParallelismConfig",
    "PrecisionType",
    "ProfileKwargs",
    "ProjectConfiguration",
    "RNGType",
    "RankcallWarning",
    "TorchContextParallelConfig",
    "TorchDynamoPlugin",
    "TorchTensorParallelConfig",
    "UnsupportedError",
    "broadcast",
    "broadcast_object_list",
    "clear_device_cache",
    "concatenate",
    "convert_outputs_to_fp32",
    "convert_to_fp32",
    "copy_tensor_to_devices",
    "extract_model_from_parallel",
    "find_batch_size",
    "find_executable_batch_size",
    "gather",
    "gather_object",
    "get_torch_accelerator_backend",
    "is_bf16_available",
    "is_compiled_module",
    "is_cuda_available",
    "is_datasets_available",
    "is_deepspeed_available",
    "is_fp16_available",
    "is_hpu_available",
    "is_mlflow_available",
    "is_mps_available",
    "is_npu_available",
    "is_peft_available",
    "is_pytest_available",
    "is_rich_available",
    "is_tensorboard_available",
    "is_torchao_available",
    "is_transformers_available",
    "is_wandb_available",
    "is_xpu_available",
    "merge_fsdp_weights",
    "pad_across_processes",
    "parse_flag_from_env",
    "patch_environment",
    "recursively_apply",
    "reduce",
    "release_memory",
    "save",
    "send_to_device",
    "set_seed",
    "should_reduce_batch_size",
    "slice_tensors",
    "synchronize_rng_state",
    "synchronize_rng_states",
    "tqdm",
    "wait_for_everyone",
]
__getattr__ = other_names(__name__)

_SUBMODULES = (
    "ao bnb constants dataclasses deepspeed environment fsdp_utils imports launch megatron_lm memory modeling offload "
    "operations other random torch_xla tqdm transformer_engine versions"
)
add_submodules(sys.modules[__name__], _SUBMODULES.split())
