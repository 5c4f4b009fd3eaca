"""`prepare`: each kind of object goes to its own step, in the order in which they depend on each other."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from rankcall.train import models
from rankcall.train.annotate import announce
from rankcall.train.checkpoint.tensors import fit_state
from rankcall.train.data.loader import DataLoaderShard
from rankcall.train.data.prepare import prepare_data_loader
from rankcall.train.optimizer import AcceleratedOptimizer, AcceleratedScheduler
from rankcall.train.prepared import Prepared, remember
from rankcall.train.settings.deepspeed import DummyOptim, DummyScheduler
from rankcall.train.settings.handlers import wrong_class
from rankcall.train.strategies.base import Strategy


@dataclass
class Preparer:
    """Preparing an object that is prepared already returns it as it is."""

    strategy: Strategy
    prepared: Prepared
    device_placement: bool
    rng_types: list[str]
    step_scheduler_with_optimizer: bool

    @announce("prepare")
    def prepare_all(self, objects: Sequence[Any], placements: Sequence[bool | None] | None) -> list[Any]:
        self.strategy.state.check_group()
        self.strategy.state.share_with_accelerate()
        places = [None] * len(objects) if placements is None else placements
        if len(places) != len(objects):
            raise ValueError(f"device_placement has {len(places)} entries for {len(objects)} objects. Give one each.")

        def each(kinds: Any, step: Callable[..., Any], values: Sequence[Any]) -> list[Any]:
            return [step(v, place) if isinstance(v, kinds) else v for v, place in zip(values, places, strict=True)]

        results = self.strategy.prepare_together(each(DataLoader, self.loader, objects), self.prepared)
        results = each(nn.Module, self.model, results)
        results = each(torch.optim.Optimizer, self.optimizer, results)
        results = each((LRScheduler, AcceleratedScheduler), lambda value, _: self.scheduler(value), results)
        for value in results:
            if type(value).__module__.startswith("accelerate.") and not isinstance(value, nn.Module):
                raise wrong_class("prepare", value, f"rankcall's {type(value).__name__}")
            if isinstance(value, (DummyOptim, DummyScheduler)):
                raise ValueError(
                    f"A {type(value).__name__} needs DeepSpeed, and its model and optimizer in the same `prepare` call."
                )
        return results

    def _places(self, asked: bool | None) -> bool:
        return self.device_placement if asked is None else asked

    def loader(self, loader: DataLoader[Any], place: bool | None, slice_fn: Any = None) -> DataLoaderShard:
        if not isinstance(loader, DataLoaderShard):
            loader = prepare_data_loader(
                loader,
                self.strategy.state.device,
                put_on_device=self._places(place),
                rng_types=self.rng_types,
                slice_fn_for_dispatch=slice_fn,
                **asdict(self.prepared.loader_options),
            )
        remember(self.prepared.loaders, loader)
        return loader

    def model(self, model: nn.Module, place: bool | None, train: bool = True) -> nn.Module:
        inner = models.bare(model)
        before = _parameters(inner)
        model = self.strategy.prepare_model(model, self._places(place), train)
        # Sharding and fp8 replace parameters. An optimizer built on the old ones may be prepared later.
        for name, new in _parameters(inner).items():
            if before.get(name, new) is not new:
                vars(before[name])["_replaced_by"] = new
        for optimizer in self.prepared.optimizers:
            _follow_parameters(optimizer)
        remember(self.prepared.models, inner)
        return model

    def optimizer(self, optimizer: torch.optim.Optimizer, place: bool | None) -> AcceleratedOptimizer:
        if not isinstance(optimizer, AcceleratedOptimizer):
            _follow_parameters(optimizer)
            if optimizer.state and self._places(place):
                optimizer.load_state_dict(optimizer.state_dict())  # Moves each state to its parameter's device.
            optimizer = AcceleratedOptimizer(optimizer, self.strategy.precision.scaler)
        remember(self.prepared.optimizers, optimizer)
        return optimizer

    def scheduler(self, scheduler: Any) -> AcceleratedScheduler:
        if not isinstance(scheduler, AcceleratedScheduler):
            every, driven = self.prepared.optimizers, getattr(scheduler, "optimizer", None)
            own = [optimizer for optimizer in every if driven is optimizer or driven is optimizer.optimizer]
            scheduler = AcceleratedScheduler(
                scheduler, own or every, self.step_scheduler_with_optimizer, self.prepared.split_batches
            )
        remember(self.prepared.schedulers, scheduler)
        wrapped: AcceleratedScheduler = scheduler
        return wrapped


def _parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {models.plain_name(name): value for name, value in model.named_parameters(remove_duplicate=False)}


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (new := getattr(old, "_replaced_by", None)) is not None:
                group["params"][index] = new
                if old in optimizer.state:  # Adagrad makes its state at once.
                    optimizer.state[new] = fit_state(optimizer.state.pop(old), new)
        # On GPUs torch updates a whole group in one call by default, and that call cannot mix meshes.
        if group.get("foreach", False) is None and len(set(map(models.mesh_of, group["params"]))) > 1:
            group["foreach"] = False
