"""Logging and progress bars that do not repeat themselves on every rank."""

import logging
from typing import TYPE_CHECKING, Any

from rankcall.train import environment
from rankcall.train.availability import require
from rankcall.train.state import PartialState

_Adapter = logging.LoggerAdapter[logging.Logger] if TYPE_CHECKING else logging.LoggerAdapter


def _rank() -> int:
    """Logging before the `Accelerator` exists must not join the process group without its settings."""
    if PartialState._shared_state:
        return PartialState().process_index
    seat = environment.find_seat()
    return seat.rank if seat else 0


class MultiProcessAdapter(_Adapter):  # type: ignore[misc, valid-type]
    """Logs on rank 0. `main_process_only=False` logs on all ranks, and `in_order=True` on one after another."""

    def __init__(self, logger: logging.Logger, extra: Any = None) -> None:
        super().__init__(logger, extra)
        self._said: set[str] = set()

    def process(self, msg: Any, kwargs: Any) -> tuple[str, Any]:
        return f"[RANK {_rank()}] {msg}", kwargs

    def log(
        self, level: int, msg: object, *args: Any, main_process_only: bool = True, in_order: bool = False, **kwargs: Any
    ) -> None:
        rank = _rank()
        kwargs.setdefault("stacklevel", 2)  # As under Accelerate, a given level counts this method too.
        # Every rank takes its turn even if its level is off, since scripts often lower it on all ranks but 0.
        for turn in range(PartialState().num_processes) if in_order else [0 if main_process_only else rank]:
            if turn == rank:
                self.logger.log(level, self.process(msg, kwargs)[0], *args, **kwargs)
            if in_order:
                PartialState().wait_for_everyone()

    def warning_once(self, msg: object, *args: Any, **kwargs: Any) -> None:
        if (key := repr((msg, args))) not in self._said:
            self._said.add(key)
            self.log(logging.WARNING, msg, *args, **{"stacklevel": 3, **kwargs})


def get_logger(name: str, log_level: str | None = None) -> MultiProcessAdapter:
    """The level defaults to `ACCELERATE_LOG_LEVEL`. If there is one, the root logger gets it too."""
    logger = logging.getLogger(name)
    if level := log_level or environment.text("ACCELERATE_LOG_LEVEL"):
        logger.setLevel(level.upper())
        logger.root.setLevel(level.upper())
    return MultiProcessAdapter(logger)


def tqdm(*args: Any, main_process_only: bool = True, disable: bool = False, **kwargs: Any) -> Any:
    """A tqdm bar on the first rank of each node."""
    hidden = disable or (main_process_only and not PartialState().is_local_main_process)
    return require("tqdm.auto", "A progress bar").tqdm(*args, disable=hidden, **kwargs)
