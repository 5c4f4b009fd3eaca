"""The settings of DeepSpeed: its JSON config, made from flags or read from a file, with `auto` values."""

import copy
import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankcall.train import environment
from rankcall.train.availability import is_installed, require
from rankcall.train.errors import warn
from rankcall.train.settings.enums import PrecisionType

AUTO = "auto"
_INTEGRATION = "transformers.integrations.deepspeed"
_ZERO = "zero_optimization"


def _number_or_auto(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    return lambda value: AUTO if value.lower() == AUTO else parse(value)


# Each field of the plugin: its key in the config, its variable after ACCELERATE_, how that is read, its default.
_FIELDS: dict[str, tuple[str, str, Callable[[str], Any], Any]] = {
    "gradient_accumulation_steps": (
        "gradient_accumulation_steps",
        "GRADIENT_ACCUMULATION_STEPS",
        _number_or_auto(int),
        AUTO,
    ),
    "gradient_clipping": ("gradient_clipping", "GRADIENT_CLIPPING", _number_or_auto(float), AUTO),
    "zero_stage": (f"{_ZERO}.stage", "DEEPSPEED_ZERO_STAGE", int, 2),
    "zero3_save_16bit_model": (
        f"{_ZERO}.stage3_gather_16bit_weights_on_model_save",
        "DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
        environment.as_bool,
        False,
    ),
    **{
        f"offload_{what}_{key}": (
            f"{_ZERO}.offload_{what}.{key}",
            f"DEEPSPEED_OFFLOAD_{what}_{key}".upper(),
            str,
            default,
        )
        for what in ("optimizer", "param")
        for key, default in (("device", "none"), ("nvme_path", None))
    },
}


class HfDeepSpeedConfig:
    """A DeepSpeed config, with keys written as `a.b.c`. Transformers reads `config` and `is_zero3`."""

    def __init__(self, source: Any) -> None:
        """`source` is a dictionary, a JSON file, JSON text, or another such object."""
        source = getattr(source, "config", source)
        self.config: dict[str, Any] = copy.deepcopy(dict(source)) if isinstance(source, Mapping) else _read(source)

    def get_value(self, key: str, default: Any = None) -> Any:
        value: Any = self.config
        for part in key.split("."):
            if not isinstance(value, dict) or part not in value:
                return default
            value = value[part]
        return value

    def set_value(self, key: str, value: Any) -> None:
        *sections, last = key.split(".")
        section = self.config
        for name in sections:
            section = section.setdefault(name, {})
        section[last] = value

    def fill(self, values: Mapping[str, Any]) -> None:
        """Replace `auto` wherever `values` knows better."""
        for key, value in values.items():
            if value is not None and self.get_value(key) == AUTO:
                self.set_value(key, value)

    def drop_auto(self) -> list[str]:
        """Remove what is still `auto`, and return those keys."""
        return list(_drop_auto(self.config, ""))

    def is_zero2(self) -> bool:
        return bool(self.get_value(f"{_ZERO}.stage") == 2)

    def is_zero3(self) -> bool:
        return bool(self.get_value(f"{_ZERO}.stage") == 3)


def _drop_auto(section: dict[str, Any], prefix: str) -> Iterator[str]:
    for name, value in list(section.items()):
        if isinstance(value, dict):
            yield from _drop_auto(value, f"{prefix}{name}.")
        elif value == AUTO:
            del section[name]
            yield prefix + name


def _read(source: str | os.PathLike[str]) -> dict[str, Any]:
    inline = str(source).lstrip().startswith("{")
    name = "The DeepSpeed config" if inline else f"The DeepSpeed config {source}"
    try:
        config = json.loads(str(source) if inline else Path(source).expanduser().read_bytes())
    except OSError as error:
        raise ValueError(f"{name} cannot be read from {os.getcwd()}: {error.strerror}. Check the path.") from None
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}. JSON allows no comments or trailing commas.") from None
    if not isinstance(config, dict):
        raise ValueError(f"{name} must hold one JSON object, in braces.")
    return config


@dataclass
class DeepSpeedPlugin:
    """What is left out comes from the launcher's variables. A value in the JSON config beats both, unless `auto`."""

    hf_ds_config: Any = None
    gradient_accumulation_steps: int | str | None = None
    gradient_clipping: float | str | None = None
    zero_stage: int | None = None
    is_train_batch_min: bool = True
    offload_optimizer_device: str | None = None
    offload_param_device: str | None = None
    offload_optimizer_nvme_path: str | None = None
    offload_param_nvme_path: str | None = None
    zero3_init_flag: bool | None = None
    zero3_save_16bit_model: bool | None = None
    transformer_moe_cls_names: str | None = None

    def __post_init__(self) -> None:
        source = self.hf_ds_config or environment.text("ACCELERATE_DEEPSPEED_CONFIG_FILE")
        self.hf_ds_config = HfDeepSpeedConfig(source or _all_auto())
        self.deepspeed_config.setdefault("gradient_accumulation_steps", 1)
        self.deepspeed_config.setdefault(_ZERO, {}).setdefault("stage", 0)
        for name in _FIELDS:
            self._settle(name)
        if self.zero3_init_flag is None:
            self.zero3_init_flag = environment.parse_flag_from_env(
                "ACCELERATE_DEEPSPEED_ZERO3_INIT", self.zero_stage == 3
            )
        if self.zero3_init_flag and self.zero_stage != 3:
            warn(f"zero3_init_flag has no effect at ZeRO stage {self.zero_stage}.")
            self.zero3_init_flag = False
        if self.transformer_moe_cls_names is None:
            self.transformer_moe_cls_names = environment.text("ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES")
        self._shown_to_transformers: HfDeepSpeedConfig | None = None

    def _settle(self, name: str) -> None:
        """Make one field and its key in the config agree."""
        key, suffix, parse, default = _FIELDS[name]
        asked, variable = getattr(self, name), f"ACCELERATE_{suffix}"
        if asked is None and (value := environment.text(variable)):
            try:
                asked = parse(value)
            except ValueError:
                raise ValueError(f"{variable}={value} is not a valid {name}. Give it a number.") from None
        if self.is_auto(key):
            self.hf_ds_config.set_value(key, default if asked is None else asked)
        settled = self.get_value(key, default)
        if asked not in (None, AUTO, settled, "none"):
            warn(f'{name}={asked} has no effect: the DeepSpeed config decides {key}. Set it to "auto" there.')
        setattr(self, name, settled)

    @property
    def deepspeed_config(self) -> dict[str, Any]:
        config: dict[str, Any] = self.hf_ds_config.config
        return config

    def get_value(self, ds_key_long: str, default: Any = None) -> Any:
        return self.hf_ds_config.get_value(ds_key_long, default)

    def is_auto(self, ds_key_long: str) -> bool:
        return bool(self.get_value(ds_key_long) == AUTO)

    def set_mixed_precision(self, mixed_precision: str | None) -> str:
        """Write the precision into the config, and return the one that DeepSpeed will use."""
        asked = PrecisionType(mixed_precision or "no").value
        wanted = "bf16" if asked == "fp8" else asked
        if wanted == "fp16":
            self.deepspeed_config.setdefault("fp16", {"enabled": True, "auto_cast": True})
        for kind in ("fp16", "bf16"):
            if self.get_value(f"{kind}.enabled", AUTO) == AUTO:
                self.hf_ds_config.set_value(f"{kind}.enabled", kind == wanted)
        enabled = [kind for kind in ("fp16", "bf16") if environment.as_bool(str(self.get_value(f"{kind}.enabled")))]
        if wanted != "no" and set(enabled) - {wanted}:
            raise ValueError(
                f"mixed_precision is {asked}, but the DeepSpeed config enables {' and '.join(enabled)}. "
                'Set fp16.enabled and bf16.enabled to "auto" there.'
            )
        if enabled:
            return "fp8" if asked == "fp8" else enabled[0]
        if wanted != "no":
            warn(f'mixed_precision={asked} has no effect: the DeepSpeed config turns {wanted} off. Set it to "auto".')
        return "no"

    def is_zero3_init_enabled(self) -> bool:
        return bool(self.zero3_init_flag)

    @contextmanager
    def zero3_init_context_manager(self, enable: bool = False) -> Iterator[None]:
        """Inside the block, `from_pretrained` partitions parameters only if `enable`."""
        flag, shown = self.zero3_init_flag, self._shown_to_transformers is not None
        self.zero3_init_flag = enable
        self.tell_transformers(enable)
        try:
            yield
        finally:
            self.zero3_init_flag = flag
            self.tell_transformers(shown)

    def tell_transformers(self, partitioned: bool) -> None:
        """Transformers builds models under `deepspeed.zero.Init` while its weak reference to a ZeRO-3 config lives."""
        self._shown_to_transformers = None
        if not partitioned and (loaded := sys.modules.get(_INTEGRATION)):
            loaded.unset_hf_deepspeed_config()  # An earlier plugin's config may still be alive.
        if partitioned and self.zero_stage == 3 and is_installed("transformers"):
            shown = HfDeepSpeedConfig(self.hf_ds_config)
            # zero.Init checks the batch sizes but does not use them, and they are not known before `prepare`.
            shown.config.pop("train_batch_size", None)
            shown.config.update(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1)
            shown.drop_auto()
            require(_INTEGRATION, "zero3_init_flag").set_hf_deepspeed_config(shown)
            self._shown_to_transformers = shown


def _all_auto() -> dict[str, Any]:
    """The config of a job that has no config file."""
    config = HfDeepSpeedConfig({"train_batch_size": AUTO, "train_micro_batch_size_per_gpu": AUTO})
    for key, *_ in _FIELDS.values():
        config.set_value(key, AUTO)
    return config.config


class DummyOptim:
    """Stands in `prepare` for the optimizer of the DeepSpeed config, and fills its `auto` values."""

    def __init__(
        self,
        params: Any,
        lr: float = 0.001,
        weight_decay: float = 0,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.params = params
        self.lr = lr
        self.weight_decay = weight_decay
        self.betas = betas
        self.eps = eps
        _warn_unused(kwargs, "DummyOptim", "optimizer")


class DummyScheduler:
    """Stands in `prepare` for the scheduler of the DeepSpeed config, or for the one that the callable makes."""

    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int | None = None,
        warmup_num_steps: int = 0,
        lr_scheduler_callable: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.optimizer = optimizer
        self.total_num_steps = total_num_steps
        self.warmup_num_steps = warmup_num_steps
        self.lr_scheduler_callable = lr_scheduler_callable
        _warn_unused(kwargs, "DummyScheduler", "scheduler")


def _warn_unused(arguments: Mapping[str, Any], owner: str, section: str) -> None:
    """Accelerate takes any further argument and ignores it, and many scripts pass some."""
    if arguments:
        warn(
            f"These arguments of {owner} have no effect, as in Accelerate: {', '.join(arguments)}. "
            f"Set them in the DeepSpeed config's {section!r} section."
        )
