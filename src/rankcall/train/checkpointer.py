"""`save_state` and `load_state`: which states a checkpoint holds, and under which names."""

import re
import shutil
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from rankcall.train import seeds
from rankcall.train.accumulation import GradientState
from rankcall.train.annotate import announce
from rankcall.train.checkpoint import atomic, coordination, export, main_rank
from rankcall.train.checkpoint.contents import Draft, Saved, numbered, together
from rankcall.train.collectives import broadcast_object_list
from rankcall.train.errors import CheckpointError, warn
from rankcall.train.prepared import Prepared
from rankcall.train.settings.options import PathLike, ProjectConfiguration
from rankcall.train.strategies.base import Strategy

Hooks = OrderedDict[int, Callable[..., None]]


def add_hook(hooks: Hooks, hook: Callable[..., None]) -> RemovableHandle:
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    return handle


class Checkpointer:
    """Every rank must call `load`. Where each holds the whole model, rank 0 may call `save` alone."""

    def __init__(self, strategy: Strategy, prepared: Prepared, project: ProjectConfiguration) -> None:
        self.strategy = strategy
        self.prepared = prepared
        self.project = project
        self.custom_objects: list[Any] = []
        self.save_hooks: Hooks = OrderedDict()
        self.load_hooks: Hooks = OrderedDict()
        if strategy.state.use_distributed:
            main_rank.begin_run()

    def register(self, objects: tuple[Any, ...]) -> None:
        for value in objects:
            if not hasattr(value, "state_dict") or not hasattr(value, "load_state_dict"):
                raise ValueError(
                    f"A {type(value).__name__} cannot be checkpointed: give it state_dict and load_state_dict."
                )
        self.custom_objects.extend(objects)

    def _common_states(self) -> dict[str, Any]:
        """The objects, other than models and optimizers, whose state is the same on all ranks, by file name."""
        states = {numbered("scheduler", index, ".bin"): each for index, each in enumerate(self.prepared.schedulers)}
        return states | {f"custom_checkpoint_{index}.pkl": each for index, each in enumerate(self.custom_objects)}

    @announce("save_state")
    def save(self, output_dir: PathLike | None, safe: bool, options: dict[str, Any]) -> Path:
        target = self._target(output_dir)
        if not GradientState().sync_gradients:
            warn(
                "save_state was called between two optimizer steps. The gradients accumulated so far are not saved, so "
                "a resumed run will differ. Save when accelerator.sync_gradients is true."
            )
        with self._drafting(target) as draft:
            models = self.prepared.models
            weights = [model.state_dict() for model in models] if self.strategy.holds_whole_weights else []
            before_hooks = seeds.all_states(self.strategy.state.device) if self.save_hooks else None
            for hook in self.save_hooks.values():
                hook(list(models), weights, str(draft.path))
            if draft.is_mine:
                draft.hook_files.note_written()
            self.strategy.save(draft, self.prepared, weights, safe, options)
            self._write_small_states(draft, before_hooks)
        if self.project.automatic_checkpoint_naming:  # Rank 0 may have counted saves that the others did not call.
            target = target.with_name(draft.target.name)
            self.project.iteration = int(target.name.removeprefix("checkpoint_"))
        self.project.iteration += 1
        self._prune(draft)
        return target

    def _drafting(self, target: Path) -> AbstractContextManager[Draft]:
        state, project, has_hooks = self.strategy.state, self.project, bool(self.save_hooks)
        automatic = project.automatic_checkpoint_naming
        several_writers = project.save_on_each_node and state.local_num_processes < state.num_processes
        if several_writers or not self.strategy.holds_whole_weights or not state.use_distributed:
            return coordination.drafting(target.absolute(), project.save_on_each_node, automatic, has_hooks)
        state.check_group()
        steps = [optimizer.steps_taken for optimizer in self.prepared.optimizers]
        call = main_rank.Call.here(target.parent if automatic else target, steps)
        if state.is_main_process:
            return main_rank.leading(target.absolute(), call, automatic, has_hooks)
        return main_rank.following(target.absolute(), call, automatic)

    def _write_small_states(self, draft: Draft, before_hooks: dict[str, Any] | None) -> None:
        state, scaler = self.strategy.state, self.strategy.precision.scaler
        # Taken on every rank and outside `writing`, since a script's own state_dict may hold a collective.
        common = {name: each.state_dict() for name, each in self._common_states().items()}
        common |= {"scaler.pt": scaler.state_dict()} if scaler else {}
        random = {"step": self.prepared.step, "save_id": draft.save_id, **seeds.all_states(state.device)}
        if before_hooks and draft.is_mine:  # A hook may draw random numbers, which ranks that do not call skip.
            random["before_hooks"] = before_hooks
        own = {
            f"loaders_{state.process_index}.pkl": [loader.state_dict() for loader in self.prepared.loaders],
            f"random_states_{state.process_index}.pkl": random,
        }
        if draft.save_id is None:
            return
        with draft.writing():
            for name, value in (own | common if draft.is_mine else own).items():
                if draft.path == draft.target:
                    export.write_whole(value, draft.path / name)
                else:
                    torch.save(value, draft.path / name)

    def _target(self, output_dir: PathLike | None) -> Path:
        if not self.project.automatic_checkpoint_naming:
            if output_dir is None:
                raise ValueError(
                    "save_state needs a folder, or ProjectConfiguration(automatic_checkpoint_naming=True)."
                )
            if self.project.total_limit is not None:
                warn("total_limit has no effect without automatic_checkpoint_naming=True.")
            return Path(output_dir).expanduser()
        if output_dir is not None:
            warn(f"save_state does not use {output_dir}, because automatic_checkpoint_naming is on.")
        return self._series() / f"checkpoint_{self.project.iteration}"

    def _series(self) -> Path:
        if self.project.project_dir is None:
            raise ValueError("automatic_checkpoint_naming needs a project_dir. Give the ProjectConfiguration one.")
        return Path(self.project.project_dir).expanduser() / "checkpoints"

    def _numbers(self) -> list[int]:
        matches = (re.fullmatch(r"checkpoint_(0|[1-9]\d*)", path.name) for path in self._series().glob("checkpoint_*"))
        return sorted(int(match[1]) for match in matches if match)

    def _prune(self, draft: Draft) -> None:
        """Only now that the new checkpoint is whole on every node may old ones go."""
        limit = self.project.total_limit
        if limit is None or not self.project.automatic_checkpoint_naming:
            return
        with draft.failing(f"{draft.target} is saved, but an older checkpoint could not be removed."):
            if not draft.is_mine:
                return
            series = self._series()
            others = [number for number in self._numbers() if number != self.project.iteration - 1]
            for number in others[: max(0, len(others) + 1 - limit)]:
                # Renamed first, so that a kill leaves no half of it under a name that load_state would pick.
                (series / f"checkpoint_{number}").rename(series / f".removed-{number}-{draft.path.name}")
            for removed in series.glob(".removed-*"):
                shutil.rmtree(removed)

    @announce("load_state")
    def load(self, input_dir: PathLike | None, load_options: dict[str, Any], options: dict[str, Any]) -> None:
        source = self._source(input_dir)
        if options.pop("map_location", "cpu") not in ("cpu", "on_device", None):
            raise ValueError("map_location must be 'cpu' or 'on_device'. Either way, states end on their own device.")
        coordination.recover(source)
        headline = f"Loading {source} failed."
        with together(headline):
            if not source.is_dir():
                raise CheckpointError("There is no such folder. A save that was cut short leaves none.")
            saved = Saved(source, load_options)
            self._check_custom_objects(saved)
        left = list(self.prepared.models) if self.strategy.holds_whole_weights else []
        for hook in self.load_hooks.values():
            hook(left, str(source))
        self.strategy.load(saved, self.prepared, left, options)
        self._read_common_states(saved)
        # Taken before any is restored: it shows whether the script seeds all ranks alike.
        on_rank_0 = broadcast_object_list([seeds.host_states()])[0]
        with together(headline):
            self._read_own_states(saved, seeds.used_since(on_rank_0))

    def _source(self, input_dir: PathLike | None) -> Path:
        automatic = self.project.automatic_checkpoint_naming
        if input_dir is None and not automatic:
            raise ValueError("load_state needs a folder, or ProjectConfiguration(automatic_checkpoint_naming=True).")
        newest = max(coordination.meet("load_state", max(self._numbers(), default=-1) if automatic else -1))
        self.project.iteration = max(self.project.iteration, newest + 1)
        if input_dir is not None:
            return Path(input_dir).expanduser()
        if newest < 0:
            raise CheckpointError(f"There is no checkpoint in {self._series()} yet.")
        return self._series() / f"checkpoint_{newest}"

    def _check_custom_objects(self, saved: Saved) -> None:
        names = saved.manifest.get("files") or atomic.files_in(saved.path)
        count = sum(bool(re.fullmatch(r"custom_checkpoint_\d+\.pkl", name)) for name in names)
        if count != len(self.custom_objects):
            raise CheckpointError(
                f"It holds {count} registered objects, and this run has {len(self.custom_objects)}. "
                "Call register_for_checkpointing as the run that saved it did, before load_state."
            )

    def _read_common_states(self, saved: Saved) -> None:
        by_accelerate_under_deepspeed = not saved.manifest and saved.has("pytorch_model")
        for name, each in self._common_states().items():
            is_scheduler = name.startswith("scheduler")
            if is_scheduler and by_accelerate_under_deepspeed and not saved.has(name):
                continue  # Accelerate leaves a scheduler of the DeepSpeed config to the engine's files.
            # A registered object's state may be any object, as under Accelerate.
            each.load_state_dict(saved.read(name, weights_only=is_scheduler))
        if scaler := self.strategy.precision.scaler:
            if saved.has("scaler.pt"):
                scaler.load_state_dict(saved.read("scaler.pt"))
            else:
                warn(f"{saved.path} was not saved under fp16, so the loss scale starts afresh.")

    def _read_own_states(self, saved: Saved, unlike_rank_0: list[str]) -> None:
        """A rank that took no part in the save is at the same step as the others, so it takes their positions."""
        state = self.strategy.state
        resized = saved.world_size not in (None, state.num_processes)
        if resized:
            warn(
                f"{saved.path} was saved by {saved.world_size} ranks and this job has {state.num_processes}. Loaders "
                "and schedulers go on as if a step took the same number of samples; random numbers will differ."
            )
        own = saved.rank_states(state.process_index)
        others = filter(None, map(saved.rank_states, range(saved.world_size or 1)))
        random_states, positions = own or next(others, ({}, None))
        self.prepared.step = random_states.get("step", 0)
        if own is None:
            # A generator that differs between the ranks must stay so, or all would draw the same noise.
            random_states = seeds.without(random_states.get("before_hooks", random_states), unlike_rank_0)
            if "torch_manual_seed" not in random_states and not resized:
                warn(
                    f"{saved.path} has no random state of rank {state.process_index}, so its random numbers will "
                    "differ from an unbroken run's. Call save_state on every rank to keep them.",
                    every_rank=True,
                )
        seeds.restore_all_states(random_states, state.device)
        positions = positions or self._positions_from_accelerate(saved)
        for loader, position in zip(self.prepared.loaders, positions, strict=False):
            if position:
                loader.load_state_dict(position)

    def _positions_from_accelerate(self, saved: Saved) -> list[Any]:
        names = (numbered("dl_state_dict", index, ".bin") for index in range(len(self.prepared.loaders)))
        return [saved.read(name) if saved.has(name) else None for name in names]
