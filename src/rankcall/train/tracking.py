"""Experiment trackers. They run on rank 0, and each imports its package only when it starts."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rankcall.train import environment
from rankcall.train.availability import is_installed, require
from rankcall.train.borrowed import INSTALL, from_accelerate
from rankcall.train.errors import warn
from rankcall.train.settings.enums import LoggerType
from rankcall.train.settings.options import PathLike
from rankcall.train.state import PartialState

Values = Mapping[str, Any]


def on_main_process(method: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a tracker's method so that it runs on rank 0 only, unless `main_process_only` is off."""

    @wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        skipped = getattr(self, "main_process_only", False) and not PartialState().is_main_process
        return None if skipped else method(self, *args, **kwargs)

    return guarded


class GeneralTracker:
    """Subclass this for another service. As it stands it discards everything; other ranks than 0 get one."""

    name: Any = ""
    requires_logging_directory: Any = False
    main_process_only = True
    tracker: Any = None
    """The service's own object, such as its run or writer."""

    def start(self) -> None:
        """Called by `init_trackers`."""

    def store_init_configuration(self, values: Values) -> None:
        """Record the hyperparameters."""

    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        """Record one step's values."""

    def finish(self) -> None:
        """Called by `end_training`."""


def _plain(value: Any) -> Any:
    """A number in place of a tensor or array with one element."""
    is_array = isinstance(value, (torch.Tensor, np.ndarray, np.generic))
    return value.item() if is_array and np.prod(value.shape) == 1 else value


class TensorBoardTracker(GeneralTracker):
    """Writes to `<logging_dir>/<run_name>`. `kwargs` go to `SummaryWriter`."""

    name = "tensorboard"
    requires_logging_directory = True

    def __init__(self, run_name: str, logging_dir: PathLike, **kwargs: Any) -> None:
        self.logging_dir = Path(logging_dir) / run_name
        self.options = kwargs

    def start(self) -> None:
        require("tensorboard", "Logging to TensorBoard")
        from torch.utils.tensorboard.writer import SummaryWriter

        self.tracker = self.writer = SummaryWriter(str(self.logging_dir), **self.options)

    def store_init_configuration(self, values: Values) -> None:
        shown = {key: value if isinstance(value, (int, float, str)) else str(value) for key, value in values.items()}
        self.tracker.add_hparams(shown, {})

    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        writers = {(int, float): "add_scalar", str: "add_text", dict: "add_scalars"}
        for key, value in values.items():
            method = next((name for kinds, name in writers.items() if isinstance(_plain(value), kinds)), None)  # type: ignore[arg-type]
            if method is None:
                warn(f"TensorBoard did not get {key!r}: it takes numbers, text and dictionaries of numbers.")
            else:
                getattr(self.tracker, method)(key, _plain(value), global_step=step, **kwargs)
        self.tracker.flush()

    def log_images(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        for key, images in values.items():
            self.tracker.add_images(key, images, global_step=step, **kwargs)

    def finish(self) -> None:
        self.tracker.close()


class WandBTracker(GeneralTracker):
    """Weights & Biases. `run_name` is its project; `kwargs` go to `wandb.init`."""

    name = "wandb"

    def __init__(self, run_name: str, **kwargs: Any) -> None:
        self.options = {"project": run_name, **kwargs}

    def start(self) -> None:
        self.wandb = require("wandb", "Logging to Weights & Biases")
        self.tracker = self.run = self.wandb.init(**self.options)

    def store_init_configuration(self, values: Values) -> None:
        self.tracker.config.update(dict(values), allow_val_change=True)

    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        self.tracker.log(dict(values), step=step, **kwargs)

    def log_images(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        self.log({key: [self.wandb.Image(image) for image in images] for key, images in values.items()}, step, **kwargs)

    def log_table(
        self,
        table_name: str,
        columns: Any = None,
        data: Any = None,
        dataframe: Any = None,
        step: int | None = None,
        **kwargs: Any,
    ) -> None:
        self.log({table_name: self.wandb.Table(columns=columns, data=data, dataframe=dataframe)}, step, **kwargs)

    def finish(self) -> None:
        self.tracker.finish()


class MLflowTracker(GeneralTracker):
    """MLflow, at its own tracking URI. As under Accelerate, the `MLFLOW_*` variables beat the arguments."""

    name = "mlflow"

    def __init__(
        self,
        experiment_name: str | None = None,
        logging_dir: PathLike | None = None,
        run_id: str | None = None,
        tags: Values | str | None = None,
        nested_run: bool = False,
        run_name: str | None = None,
        description: str | None = None,
    ) -> None:
        self.experiment_name = environment.text("MLFLOW_EXPERIMENT_NAME") or experiment_name or "Default"
        self.artifacts = None if logging_dir is None else str(logging_dir)
        tags = environment.text("MLFLOW_TAGS") or tags
        self.nested_run = environment.parse_flag_from_env("MLFLOW_NESTED_RUN", nested_run)
        self.options = {
            "run_id": environment.text("MLFLOW_RUN_ID") or run_id,
            "tags": json.loads(tags) if isinstance(tags, str) else tags,
            "nested": self.nested_run,
            "run_name": run_name,
            "description": description,
        }

    def start(self) -> None:
        self.mlflow = require("mlflow", "Logging to MLflow")
        if self.mlflow.get_experiment_by_name(self.experiment_name) is None:
            self.mlflow.create_experiment(self.experiment_name, self.artifacts, self.options["tags"])
        self.mlflow.set_experiment(self.experiment_name)
        self.tracker = self.active_run = self.mlflow.start_run(**self.options)

    def store_init_configuration(self, values: Values) -> None:
        limit = self.mlflow.utils.validation.MAX_PARAM_VAL_LENGTH
        short = {key: value for key, value in values.items() if len(str(value)) <= limit}
        for key in values.keys() - short.keys():
            warn(f"MLflow did not get {key!r}: its parameters have at most {limit} characters.")
        self.mlflow.log_params(short)

    def log(self, values: Values, step: int | None = None, **kwargs: Any) -> None:
        numbers = {key: _plain(value) for key, value in values.items() if isinstance(_plain(value), (int, float))}
        for key in values.keys() - numbers.keys():
            warn(f"MLflow did not get {key!r}: its metrics are numbers.")
        self.mlflow.log_metrics(numbers, step=step, **kwargs)

    def log_figure(self, figure: Any, artifact_file: str, **save_kwargs: Any) -> None:
        self.mlflow.log_figure(figure, artifact_file, **save_kwargs)

    def log_artifact(self, local_path: str, artifact_path: str | None = None) -> None:
        self.mlflow.log_artifact(local_path, artifact_path)

    def log_artifacts(self, local_dir: str, artifact_path: str | None = None) -> None:
        self.mlflow.log_artifacts(local_dir, artifact_path)

    def finish(self) -> None:
        self.mlflow.end_run()


LOGGER_TYPE_TO_CLASS: dict[str, Any] = {kind.name: kind for kind in (TensorBoardTracker, WandBTracker, MLflowTracker)}
"""The trackers that `log_with` can name. The others of `LoggerType` come from the installed Accelerate."""


def register_tracker_class(tracker_class: Any) -> None:
    """Let `log_with` name a subclass of `GeneralTracker`."""
    if not isinstance(tracker_class, type) or not _is_tracker(tracker_class) or not getattr(tracker_class, "name", ""):
        raise ValueError(f"{tracker_class!r} cannot be registered. Subclass GeneralTracker, and give it a `name`.")
    kind: Any = tracker_class
    if kind.name in LOGGER_TYPE_TO_CLASS:
        warn(f"{kind.__name__} replaces the tracker that was named {kind.name!r}.")
    LOGGER_TYPE_TO_CLASS[kind.name] = kind


def _is_tracker(value: object) -> bool:
    """One of ours, or one of Accelerate's."""
    return hasattr(value, "store_init_configuration")


def _kind(name: str) -> Any:
    if name in LOGGER_TYPE_TO_CLASS:
        return LOGGER_TYPE_TO_CLASS[name]
    return from_accelerate("accelerate.tracking", f"Logging to {name}").LOGGER_TYPE_TO_CLASS[name]


def _how_to_install(name: str) -> str | None:
    """None if the tracker can run."""
    if name in list(LoggerType) and not is_installed(name):
        return f"its package is not installed. Run `pip install {name}`."
    if name not in LOGGER_TYPE_TO_CLASS and not is_installed("accelerate"):
        return f"that tracker comes from Accelerate. {INSTALL}"
    return None


class Trackers:
    """The trackers that `log_with` names, and those of them that have started."""

    def __init__(self, log_with: Any, logging_dir: PathLike | None) -> None:
        self.logging_dir = logging_dir
        self.started: list[GeneralTracker] = []
        self.chosen: list[Any] = []
        for entry in log_with if isinstance(log_with, Sequence) and not isinstance(log_with, str) else [log_with]:
            self.chosen += [choice for choice in self._resolve(entry) if choice not in self.chosen]

    def _resolve(self, entry: Any) -> list[Any]:
        if _is_tracker(entry):
            return [entry]
        name = str(entry) if str(entry) in LOGGER_TYPE_TO_CLASS else str(entry).lower()
        known = [kind.value for kind in LoggerType if kind is not LoggerType.ALL]
        if name == "none":
            return []
        if name == "all":
            names = [each for each in known if _how_to_install(each) is None]
            if not names:
                warn("log_with='all' logs nothing, because no tracker is installed. Run `pip install tensorboard`.")
        elif name not in known and name not in LOGGER_TYPE_TO_CLASS:
            raise ValueError(f"log_with is {name!r}. Choose from {', '.join(known)}, or pass your own GeneralTracker.")
        elif reason := _how_to_install(name):
            warn(f"log_with={name!r} logs nothing: {reason}")
            return []
        else:
            names = [name]
        for each in names:
            if self.logging_dir is None and _kind(each).requires_logging_directory:
                raise ValueError(f"Logging to {each} needs a folder. Give the Accelerator a project_dir.")
        return names

    def start(self, project_name: str, config: Values | None, options: Mapping[str, Values]) -> None:
        for tracker in self.chosen if PartialState().is_main_process else ():
            if isinstance(tracker, str):
                kind = _kind(tracker)
                folder = [self.logging_dir] if kind.requires_logging_directory else []
                tracker = kind(project_name, *folder, **options.get(tracker, {}))
            tracker.start()
            self.started.append(tracker)
            if config is not None:
                tracker.store_init_configuration(config)

    def log(self, values: Values, step: int | None, options: Mapping[str, Values]) -> None:
        if self.chosen and not self.started and PartialState().is_main_process:
            warn("`log` has nowhere to write: call init_trackers first.")
        for tracker in self.started:
            tracker.log(values, step=step, **options.get(tracker.name, {}))

    def find(self, name: str, unwrap: bool) -> Any:
        if not self.started:
            return GeneralTracker()
        for tracker in self.started:
            if tracker.name == name:
                return tracker.tracker if unwrap else tracker
        raise ValueError(f"No tracker is named {name!r}. There are: {', '.join(each.name for each in self.started)}.")

    def finish(self) -> None:
        while self.started:
            self.started.pop().finish()
