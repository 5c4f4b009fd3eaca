"""Fills the `auto` values of a DeepSpeed config from what the script gave `prepare`."""

import math
from typing import Any

from torch import nn

from rankcall.train.settings.deepspeed import AUTO, DeepSpeedPlugin, DummyOptim, DummyScheduler

# DeepSpeed works these out, or has a default for them.
_MAY_STAY_OPEN = ("train_batch_size", "zero_optimization.", "optimizer.params.betas", "optimizer.params.eps")


def check_roles(config: dict[str, Any], optimizer: Any, scheduler: Any) -> None:
    """The optimizer and the scheduler each come from the script or from the config, not from both."""
    from_callable = isinstance(scheduler, DummyScheduler) and scheduler.lr_scheduler_callable is not None
    for role, given, dummy in (("optimizer", optimizer, DummyOptim), ("scheduler", scheduler, DummyScheduler)):
        if given is not None and role in config and not isinstance(given, dummy):
            raise ValueError(
                f"Both the script and the DeepSpeed config define the {role}. "
                f"Remove the config's {role!r} section, or give `prepare` a {dummy.__name__}."
            )
        if isinstance(given, dummy) and role not in config and not (role == "scheduler" and from_callable):
            raise ValueError(
                f"A {dummy.__name__} stands for the DeepSpeed config's {role!r} section, which is missing."
            )
    if isinstance(optimizer, DummyOptim) and scheduler is not None and not isinstance(scheduler, DummyScheduler):
        raise ValueError("A scheduler cannot drive a DummyOptim. Use DummyScheduler(lr_scheduler_callable=...).")


def batch_values(plugin: DeepSpeedPlugin, sizes: list[int], batches_per_step: int, ranks: int) -> dict[str, Any]:
    """`sizes` are the prepared loaders' batch sizes on one rank. DeepSpeed uses them only to report throughput."""
    size, total = plugin.get_value("train_micro_batch_size_per_gpu", AUTO), plugin.get_value("train_batch_size", AUTO)
    if size == AUTO:
        of_loaders = (min if plugin.is_train_batch_min else max)(sizes, default=None)
        size = of_loaders or (1 if total == AUTO else total // (batches_per_step * ranks))
    if total == AUTO:
        plugin.deepspeed_config.setdefault("train_micro_batch_size_per_gpu", AUTO)
    return {"train_micro_batch_size_per_gpu": size, "train_batch_size": size * batches_per_step * ranks}


def model_values(model: nn.Module) -> dict[str, Any]:
    """The bucket sizes that Transformers' documentation gives for a model of this width."""
    config = getattr(model, "config", None)
    width = getattr(config, "hidden_size", None) or max(getattr(config, "hidden_sizes", None) or [0])
    if not width:
        return {}
    return {
        "zero_optimization.reduce_bucket_size": width * width,
        "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * width * width),
        "zero_optimization.stage3_param_persistence_threshold": 10 * width,
    }


def training_values(optimizer: Any, scheduler: Any, advances: int) -> dict[str, Any]:
    """`advances` is how often a script's scheduler is stepped in one step; DeepSpeed steps its own once."""
    values: dict[str, Any] = {"gradient_clipping": 1.0}
    if isinstance(optimizer, DummyOptim):
        values |= {f"optimizer.params.{key}": getattr(optimizer, key) for key in ("lr", "weight_decay", "betas", "eps")}
    if isinstance(scheduler, DummyScheduler) and optimizer is not None:
        total = scheduler.total_num_steps
        values |= {
            "scheduler.params.warmup_min_lr": 0,
            "scheduler.params.warmup_max_lr": getattr(optimizer, "lr", None) or optimizer.defaults["lr"],
            "scheduler.params.warmup_num_steps": max(1, scheduler.warmup_num_steps),
            "scheduler.params.total_num_steps": total and math.ceil(total / advances),
        }
    return values


def finish(config: Any) -> None:
    """Leave to DeepSpeed what it can decide, and name any other `auto`."""
    unknown = [key for key in config.drop_auto() if not key.startswith(_MAY_STAY_OPEN)]
    if unknown:
        raise ValueError(
            f'The DeepSpeed config has "auto" for {", ".join(unknown)}, and nothing given to `prepare` says what that '
            "should be. Write the value into the config, or pass it to DummyOptim or DummyScheduler."
        )
