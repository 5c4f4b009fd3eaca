"""Whether the current batch ends an optimizer step."""

from typing import Any, ClassVar, Protocol

from rankcall.train.forwarding import Forwarded
from rankcall.train.settings.options import GradientAccumulationPlugin


class RunningLoader(Protocol):
    """What a prepared loader says about the batch that it last handed out."""

    end_of_dataloader: bool
    remainder: int


class GradientState:
    """Shared by all instances: the loaders write to it, and the optimizers and schedulers read it."""

    _shared_state: ClassVar[dict[str, Any]] = {}

    sync_gradients: bool
    plugin: GradientAccumulationPlugin
    running_loaders: list[RunningLoader]

    num_steps = Forwarded[int]("plugin")
    adjust_scheduler = Forwarded[bool]("plugin")
    sync_with_dataloader = Forwarded[bool]("plugin")

    def __init__(self, gradient_accumulation_plugin: GradientAccumulationPlugin | None = None) -> None:
        self.__dict__ = self._shared_state
        if not self._shared_state:
            self._reset_state()
        if gradient_accumulation_plugin is not None:
            self.plugin = gradient_accumulation_plugin

    @property
    def active_dataloader(self) -> RunningLoader | None:
        """The loader of the innermost loop."""
        return self.running_loaders[-1] if self.running_loaders else None

    @property
    def in_dataloader(self) -> bool:
        return bool(self.running_loaders)

    @property
    def end_of_dataloader(self) -> bool:
        return bool(self.running_loaders) and self.running_loaders[-1].end_of_dataloader

    @property
    def remainder(self) -> int:
        """If positive, how many samples of the current batch, over all ranks, are not padding."""
        return self.running_loaders[-1].remainder if self.running_loaders else -1

    def advance(self, step: int) -> int:
        """Begin the batch after `step` others, and return the new count. A loader's last batch always ends a step."""
        if self.end_of_dataloader and self.plugin.sync_with_dataloader:
            self.sync_gradients = True
            return 0
        self.sync_gradients = (step + 1) % self.plugin.num_steps == 0
        return step + 1

    @staticmethod
    def _reset_state() -> None:
        GradientState._shared_state.update(sync_gradients=True, plugin=GradientAccumulationPlugin(), running_loaders=[])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()
