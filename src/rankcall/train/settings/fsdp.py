"""The settings of FSDP. Those written for FSDP1 are mapped to FSDP2, which is what runs."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from rankcall.train import environment
from rankcall.train.errors import warn
from rankcall.train.unsupported import refuse

# Each strategy: whether weights are freed after the forward pass, and over which ranks they are sharded.
# The order is that of torch's ShardingStrategy, whose numbers old config files hold.
_STRATEGIES = {
    "FULL_SHARD": (True, "world"),
    "SHARD_GRAD_OP": (False, "world"),
    "NO_SHARD": (False, "rank"),
    "HYBRID_SHARD": (True, "node"),
    "HYBRID_SHARD_ZERO2": (False, "node"),
}
_STATE_DICT_TYPES = ("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT")
_WRAP_POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
_PREFETCHES = ("BACKWARD_PRE", "BACKWARD_POST", "NO_PREFETCH")
# Each switch: its variable and its default.
_SWITCHES = {
    "cpu_offload": ("FSDP_OFFLOAD_PARAMS", False),
    "sync_module_states": ("FSDP_SYNC_MODULE_STATES", True),
    "forward_prefetch": ("FSDP_FORWARD_PREFETCH", False),
    "activation_checkpointing": ("FSDP_ACTIVATION_CHECKPOINTING", False),
    "activation_checkpointing_offload": ("FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD", False),
    "cpu_ram_efficient_loading": ("FSDP_CPU_RAM_EFFICIENT_LOADING", False),
}


def _one_of(setting: str, value: Any, names: Iterable[str]) -> str:
    """The name that a text, a number from 1, or a member of one of torch's enumerations stands for."""
    choices = list(names)
    spelling = str(getattr(value, "name", value)).upper().lstrip("_")
    by_spelling = {str(number): name for number, name in enumerate(choices, 1)} | {name: name for name in choices}
    if spelling not in by_spelling:
        raise ValueError(f"The FSDP setting {setting} is {value!r}. Choose one of: {', '.join(choices)}.")
    return by_spelling[spelling]


@dataclass
class FullyShardedDataParallelPlugin:
    """What is left out comes from the launcher's `FSDP_*` variables. A script may change fields until `prepare`."""

    fsdp_version: int | None = None
    sharding_strategy: Any = None
    reshard_after_forward: Any = None
    backward_prefetch: Any = None
    mixed_precision_policy: Any = None
    auto_wrap_policy: Callable[..., bool] | str | None = None
    cpu_offload: Any = None
    ignored_modules: Iterable[torch.nn.Module] | str | None = None
    state_dict_type: Any = None
    state_dict_config: Any = None
    optim_state_dict_config: Any = None
    limit_all_gathers: bool = True
    use_orig_params: bool | None = None
    param_init_fn: Callable[[torch.nn.Module], None] | None = None
    sync_module_states: bool | None = None
    forward_prefetch: bool | None = None
    activation_checkpointing: bool | None = None
    activation_checkpointing_offload: bool | None = None
    cpu_ram_efficient_loading: bool | None = None
    transformer_cls_names_to_wrap: list[str] | str | None = None
    min_num_params: int | None = None

    def __post_init__(self) -> None:
        self._read_environment()
        self.set_state_dict_type(self.state_dict_type)
        self.sharding()
        if isinstance(self.auto_wrap_policy, str):
            self.auto_wrap_policy = _one_of("auto_wrap_policy", self.auto_wrap_policy, _WRAP_POLICIES)
        if self.param_init_fn is not None:
            refuse("FSDP1's param_init_fn", "Give rank 0 real weights; the other ranks' may be on the meta device.")
        if self.activation_checkpointing_offload and not self.activation_checkpointing:
            raise ValueError("activation_checkpointing_offload needs activation_checkpointing. Turn that on too.")
        self._warn_of_idle_settings()

    def _read_environment(self) -> None:
        self.fsdp_version = self.fsdp_version or environment.integer("FSDP_VERSION", 1)
        for name, (variable, default) in _SWITCHES.items():
            if getattr(self, name) is None:
                setattr(self, name, environment.parse_flag_from_env(variable, default))
        if self.sharding_strategy is None and self.reshard_after_forward is None:
            # The launcher exports a default for both; each version of FSDP reads its own.
            self.sharding_strategy = environment.text("FSDP_SHARDING_STRATEGY") if self.fsdp_version == 1 else None
            self.reshard_after_forward = environment.text("FSDP_RESHARD_AFTER_FORWARD")
        for name in ("backward_prefetch", "auto_wrap_policy", "ignored_modules", "state_dict_type"):
            if getattr(self, name) is None:
                setattr(self, name, environment.text(f"FSDP_{name.upper()}"))
        if self.transformer_cls_names_to_wrap is None:
            self.transformer_cls_names_to_wrap = environment.text("FSDP_TRANSFORMER_CLS_TO_WRAP")
        if self.min_num_params is None:
            self.min_num_params = int(float(environment.text("FSDP_MIN_NUM_PARAMS") or 0))

    def _warn_of_idle_settings(self) -> None:
        prefetch = _one_of("backward_prefetch", self.backward_prefetch or "BACKWARD_PRE", _PREFETCHES)
        on_rank_0 = "a whole state dict is always gathered on rank 0's CPU"
        idle = (
            ("backward_prefetch", prefetch != "BACKWARD_PRE", "it always prefetches as BACKWARD_PRE does"),
            ("limit_all_gathers", not self.limit_all_gathers, "it needs no such limit"),
            ("use_orig_params", self.use_orig_params is False, "it always keeps the original parameters"),
            ("state_dict_config", self.state_dict_config is not None, on_rank_0),
            ("optim_state_dict_config", self.optim_state_dict_config is not None, on_rank_0),
        )
        for name, given, reason in idle:
            if given:
                warn(f"{name} has no effect: rankcall runs FSDP2, and {reason}.")

    def set_state_dict_type(self, state_dict_type: Any = None) -> None:
        """Choose between whole and sharded checkpoints."""
        default = "FULL_STATE_DICT" if self.fsdp_version == 1 else "SHARDED_STATE_DICT"
        name = _one_of("state_dict_type", state_dict_type or self.state_dict_type or default, _STATE_DICT_TYPES)
        if name == "LOCAL_STATE_DICT":
            refuse("LOCAL_STATE_DICT checkpoints", "Set state_dict_type to SHARDED_STATE_DICT.")
        self.state_dict_type = name

    @property
    def saves_shards(self) -> bool:
        return _one_of("state_dict_type", self.state_dict_type, _STATE_DICT_TYPES) == "SHARDED_STATE_DICT"

    @property
    def offloads(self) -> bool:
        """`cpu_offload` is a bool, FSDP1's `CPUOffload`, or one of FSDP2's policies."""
        given = self.cpu_offload
        return given is True or getattr(given, "offload_params", False) or hasattr(given, "pin_memory")

    def sharding(self) -> tuple[bool, str]:
        """Whether weights are freed after the forward pass, and whether they span the `world`, a `node` or a `rank`."""
        if self.sharding_strategy is not None:
            return _STRATEGIES[_one_of("sharding_strategy", self.sharding_strategy, _STRATEGIES)]
        flag = True if self.reshard_after_forward is None else environment.as_bool(str(self.reshard_after_forward))
        if flag is not None:
            return flag, "world"
        return _STRATEGIES[_one_of("reshard_after_forward", self.reshard_after_forward, _STRATEGIES)]

    def tell_transformers(self) -> None:
        """`from_pretrained` reads these two variables to decide whether only rank 0 needs the weights."""
        os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = str(bool(self.cpu_ram_efficient_loading)).lower()
        if self.cpu_ram_efficient_loading:
            os.environ["ACCELERATE_USE_FSDP"] = "true"
