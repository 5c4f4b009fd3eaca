"""DeepSpeed's engine owns the model, the optimizer and the step."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from rankcall.train import models, unsupported
from rankcall.train.accumulation import GradientState
from rankcall.train.availability import require
from rankcall.train.checkpoint.contents import Draft, Saved
from rankcall.train.errors import CheckpointError, UnsupportedError, warn
from rankcall.train.optimizer import AcceleratedOptimizer, AcceleratedScheduler
from rankcall.train.precision import Precision
from rankcall.train.prepared import Prepared
from rankcall.train.settings.deepspeed import AUTO, DeepSpeedPlugin, DummyOptim, DummyScheduler, HfDeepSpeedConfig
from rankcall.train.state import AcceleratorState
from rankcall.train.strategies import deepspeed_config
from rankcall.train.strategies.base import Strategy

deepspeed = require("deepspeed", "ZeRO")


class EngineOptimizer(AcceleratedOptimizer):
    """The engine steps and clears the gradients inside `backward`, so there is nothing left to do here."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is not None:
            raise UnsupportedError("DeepSpeed steps inside `backward`, so it cannot call an optimizer's closure.")

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        pass

    @property
    def step_was_skipped(self) -> bool:
        return bool(getattr(self.optimizer, "overflow", False))


class EngineScheduler(AcceleratedScheduler):
    """A scheduler that the engine steps."""

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass


def _is_engine_scheduler(value: object) -> bool:
    return isinstance(value, DummyScheduler) or type(value).__module__ == "deepspeed.runtime.lr_schedules"


def _only(objects: list[Any], matches: Callable[[Any], bool], what: str) -> Any:
    found = [value for value in objects if matches(value)]
    if len(found) > 1:
        unsupported.refuse(f"a way to prepare two {what}s in one call under DeepSpeed", unsupported.ONE_ENGINE)
    return found[0] if found else None


class DeepSpeedStrategy(Strategy):
    """ZeRO stages 0 to 3. One model is trained; others, such as a reference model, may be prepared alone."""

    holds_whole_weights = False

    def __init__(self, state: AcceleratorState, precision: Precision, plugin: DeepSpeedPlugin, each_node: bool) -> None:
        super().__init__(state, precision)
        self.plugin = plugin
        self.engine: Any = None
        self.gradients = GradientState()
        self._holding_back = False
        if plugin.get_value("tensor_parallel.autotp_size", 0) > 1:
            unsupported.refuse("DeepSpeed's tensor parallelism", unsupported.ON_DEEPSPEED)
        if each_node:
            plugin.hf_ds_config.set_value("checkpoint.use_node_local_storage", True)

    def prepare_together(self, objects: list[Any], prepared: Prepared) -> list[Any]:
        fresh = [value for value in objects if not isinstance(value, (AcceleratedOptimizer, deepspeed.DeepSpeedEngine))]
        optimizer = _only(fresh, lambda value: isinstance(value, (torch.optim.Optimizer, DummyOptim)), "optimizer")
        in_config = self.engine is None and "optimizer" in self.plugin.deepspeed_config
        if optimizer is None and not (in_config and any(_is_trainable(value) for value in fresh)):
            return objects
        model = _only(fresh, _is_trainable, "trainable model")
        scheduler = _only(
            fresh, lambda value: isinstance(value, LRScheduler) or _is_engine_scheduler(value), "scheduler"
        )
        if model is None:
            raise ValueError(
                "DeepSpeed builds its engine from the model and the optimizer. Give `prepare` both at once."
            )
        if self.engine is not None:
            unsupported.refuse("a second trained model under DeepSpeed", unsupported.ONE_ENGINE)
        engine = self.engine = self._start_engine(model, optimizer, scheduler, prepared)
        replaced = {id(model): engine}
        if optimizer is not None:
            replaced[id(optimizer)] = EngineOptimizer(engine.optimizer)
        if _is_engine_scheduler(scheduler):
            replaced[id(scheduler)] = EngineScheduler(engine.lr_scheduler, [])
        return [replaced.get(id(value), value) for value in objects]

    def _start_engine(self, model: nn.Module, optimizer: Any, scheduler: Any, prepared: Prepared) -> Any:
        config = self.plugin.hf_ds_config
        deepspeed_config.check_roles(config.config, optimizer, scheduler)
        self._settle_accumulation()
        advances = 1 if prepared.split_batches else self.state.num_processes
        self._fill_sizes(config, model, prepared)
        config.fill(deepspeed_config.training_values(optimizer, scheduler, advances))
        arguments: dict[str, Any] = {}
        if isinstance(optimizer, DummyOptim):
            arguments["model_parameters"] = optimizer.params
        elif optimizer is not None:
            arguments["optimizer"] = self._fit_for_offload(optimizer)
            config.config["zero_allow_untested_optimizer"] = True
        if _is_engine_scheduler(scheduler):
            arguments["lr_scheduler"] = getattr(scheduler, "lr_scheduler_callable", scheduler)
        return self._initialize(model, config, **arguments)

    def _settle_accumulation(self) -> None:
        steps, asked = self.plugin.get_value("gradient_accumulation_steps", AUTO), self.gradients.num_steps
        if steps not in (AUTO, asked):
            if asked != 1:
                warn(
                    f'gradient_accumulation_steps is {steps} from the DeepSpeed config, not {asked}. Set it to "auto".'
                )
            self.gradients.num_steps = steps
        self.plugin.deepspeed_config["gradient_accumulation_steps"] = self.gradients.num_steps

    def _fill_sizes(self, config: HfDeepSpeedConfig, model: nn.Module, prepared: Prepared) -> None:
        ranks = self.state.num_processes
        sizes = [loader.total_batch_size // ranks for loader in prepared.loaders if loader.total_batch_size]
        config.fill(deepspeed_config.batch_values(self.plugin, sizes, self.gradients.num_steps, ranks))
        config.fill(deepspeed_config.model_values(model))

    def _fit_for_offload(self, optimizer: torch.optim.Optimizer) -> Any:
        """Offloaded Adam becomes DeepSpeed's much faster CPU kernel. Any other optimizer stays what it is."""
        config = self.plugin.deepspeed_config
        offloaded = self.plugin.get_value("zero_optimization.offload_optimizer.device", "none") != "none"
        if not offloaded or not config.get("zero_force_ds_cpu_optimizer", True):
            return optimizer
        defaults = optimizer.defaults
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or defaults["amsgrad"] or defaults["maximize"]:
            config["zero_force_ds_cpu_optimizer"] = False
            return optimizer
        fast = require("deepspeed.ops.adam", "Offloading").DeepSpeedCPUAdam(
            optimizer.param_groups,
            adamw_mode=isinstance(optimizer, torch.optim.AdamW) or defaults.get("decoupled_weight_decay", False),
            **{name: defaults[name] for name in ("lr", "betas", "eps", "weight_decay")},
        )
        # The script's scheduler still drives the old optimizer, so the two must keep sharing their groups.
        fast.register_load_state_dict_post_hook(lambda loaded: setattr(optimizer, "param_groups", loaded.param_groups))
        fast.register_step_post_hook(lambda *_: setattr(optimizer, "_opt_called", True))
        return fast

    def _initialize(self, model: nn.Module, config: HfDeepSpeedConfig, **arguments: Any) -> Any:
        deepspeed_config.finish(config)
        config.config.setdefault("steps_per_print", float("inf"))
        if torch.version.hip and self.precision.name in ("bf16", "fp8"):
            config.config.setdefault("communication_data_type", "fp32")  # As under Accelerate.
        models.check_same_on_all_ranks(model)
        self.precision.convert_to_fp8(model, sharded=False)
        if names := self.plugin.transformer_moe_cls_names:
            deepspeed.utils.set_z3_leaf_modules(model, list(models.classes_named(model, names, "moe_layer_cls_names")))
        engine = deepspeed.initialize(model=model, config=config.config, **arguments)[0]
        models.compile_in_place(model, self.state.dynamo_plugin)
        self.plugin.tell_transformers(True)  # PEFT and `generate` must know that the weights are partitioned.
        return engine

    def prepare_model(self, model: nn.Module, place: bool, train: bool) -> nn.Module:
        """A model without an optimizer only runs forward: partitioned under ZeRO-3, whole otherwise."""
        if models.is_instance(model, "deepspeed", "DeepSpeedEngine"):
            return model
        # `evaluation_mode` leaves a model as it is, but weights that zero.Init has partitioned need an engine.
        if not train and not any(map(_is_partitioned, model.parameters())):
            return super().prepare_model(model, place, train)
        config = HfDeepSpeedConfig(self.plugin.hf_ds_config)
        for key in ("optimizer", "scheduler", "train_batch_size", "gradient_clipping"):
            config.config.pop(key, None)
        config.config.update(train_micro_batch_size_per_gpu=1, gradient_accumulation_steps=1)
        config.fill(deepspeed_config.model_values(model))
        if not config.is_zero3():
            config.config["zero_optimization"] = {"stage": 0}
        engine: nn.Module = self._initialize(model, config)
        return engine

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        before, self._holding_back = self._holding_back, True
        try:
            yield
        finally:
            self._holding_back = before

    def join(self, joinables: Sequence[Any]) -> AbstractContextManager[Any]:
        raise UnsupportedError("Under ZeRO every rank must take every step. Use even_batches=True or drop_last=True.")

    def backward(self, loss: torch.Tensor, batches_per_step: int, **kwargs: Any) -> None:
        if self.engine is None:
            raise RuntimeError("DeepSpeed has no engine to train. Give `prepare` the model and its optimizer at once.")
        self.engine.set_gradient_accumulation_boundary(self.gradients.sync_gradients and not self._holding_back)
        self.engine.backward(loss, **kwargs)
        self.engine.step()

    def clip_grad_norm(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float) -> Any:
        limit = self.engine.gradient_clipping() if self.engine else self.plugin.get_value("gradient_clipping", 0)
        if max_norm != float("inf") and (max_norm != limit or norm_type != 2):
            warn(
                f"clip_grad_norm_({max_norm}) has no effect: DeepSpeed has already stepped, with gradient_clipping "
                f"{limit or 'off'}. Set gradient_clipping to {max_norm} in the DeepSpeed settings."
            )
        norm = self.engine and self.engine.get_global_grad_norm()
        return None if norm is None else torch.as_tensor(norm)

    def clip_grad_value(self, parameters: Iterable[torch.Tensor], limit: float) -> None:
        raise UnsupportedError("DeepSpeed clips by norm only. Set gradient_clipping in the DeepSpeed settings.")

    def whole_weights(self, model: nn.Module, wanted: bool) -> dict[str, Any]:
        keep = wanted or not self.plugin.hf_ds_config.is_zero3()
        copies: dict[int, torch.Tensor] = {}
        live = model.state_dict(keep_vars=True)
        for tensor in live.values():
            if isinstance(tensor, torch.Tensor) and id(tensor) not in copies:
                with deepspeed.zero.GatheredParameters([tensor], enabled=_is_partitioned(tensor)):
                    # A copy, because below stage 3 every weight is a view of one flat buffer.
                    copies[id(tensor)] = tensor.detach().to("cpu", copy=True) if keep else torch.empty(0)
        return {name: copies.get(id(value), value) for name, value in live.items()} if keep else {}

    def save(self, draft: Draft, prepared: Prepared, weights: list[Any], safe: bool, options: dict[str, Any]) -> None:
        if self.engine is None:
            return
        self.engine.save_checkpoint(str(draft.path), "pytorch_model", **options)
        if draft.is_mine and not draft.is_shared:
            # DeepSpeed will not load unless every rank's partition exists, although each rank reads only its own.
            pattern = f"pytorch_model/*zero_pp_rank_{self.state.process_index}_*optim_states.pt"
            for own in list(draft.path.glob(pattern)):
                for rank in range(self.state.num_processes):
                    own.with_name(re.sub(r"zero_pp_rank_\d+", f"zero_pp_rank_{rank}", own.name)).touch()

    def load(self, saved: Saved, prepared: Prepared, left: list[nn.Module], options: dict[str, Any]) -> None:
        if self.engine is None:
            return
        if not saved.has("pytorch_model"):
            raise CheckpointError(
                f"{saved.path} was not saved under DeepSpeed, so it has no ZeRO state. Resume it without DeepSpeed, "
                "or load its weights into the model before `prepare`."
            )
        if "strict" in options:
            options["load_module_strict"] = options.pop("strict")
        tag = saved.file("pytorch_model").name
        if saved.world_size not in (None, self.state.num_processes) and self.plugin.zero_stage and not options:
            raise CheckpointError(
                f"{saved.path} holds the ZeRO partitions of {saved.world_size} ranks, and this job has "
                f"{self.state.num_processes}. Resume on {saved.world_size}, or get its weights by merge_fsdp_weights."
            )
        if self.engine.load_checkpoint(str(saved.path), tag, **options)[0] is None:
            raise CheckpointError(f"DeepSpeed could not load {saved.path}; its own message is above.")

    def release(self) -> None:
        if self.engine is not None:
            self.engine.destroy()
        self.engine = None


def _is_partitioned(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def _is_trainable(value: object) -> bool:
    return isinstance(value, nn.Module) and any(parameter.requires_grad for parameter in value.parameters())
