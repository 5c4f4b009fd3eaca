"""Hands what happens in a rank to the checks that are on. An exception ends its check, and never reaches the job."""

from __future__ import annotations

import contextlib
import os
from types import FrameType
from typing import Any, Callable, Sequence

from .. import stacks, state
from .data import Duplicates, Order
from .device import Device
from .finite import Scale, Weights
from .loaders import Loaders
from .outbox import Outbox
from .replicas import Replicas
from .run import Run
from .traffic import Recorded
from .wrappers import Wrappers

DIVERGED, NOT_FINITE, DUPLICATED, NOT_RESHUFFLED = CODES = (
    "weights-diverged",
    "not-finite",
    "data-duplicated",
    "data-not-reshuffled",
)
MAX_RUNS = 32  # Optimizers in the life of a process. Some scripts make one for each parameter, or for each batch.
MAX_LOSSES = 256  # Of one step.
EXIT_TIMEOUT = 1.0  # Seconds that the end of the script may wait for a GPU to finish our last reads.


class Watch:
    """One optimizer, and the checks that follow it."""

    def __init__(self, run: Run, checks: Checks) -> None:
        self.run = run
        self.weights = Weights(run, checks.device, checks.outbox)
        self.duplicates = Duplicates(run, checks.device, checks.outbox, checks.recorded)
        self.order = Order(run, checks.outbox)
        self.arranged: list[int] | None = None  # The ids of the parameters that the checks know.
        self.sampling = False
        self.scheduled = False  # Whether the line that steps its scheduler is known.


class Checks:
    def __init__(self, torch: Any, recorded: Recorded, hide: Callable[[Any], None]) -> None:
        self.torch, self.recorded = torch, recorded
        self.on = set(CODES) - set(os.environ.get("RANKCALL_PROBE_IGNORE", "").split(","))
        self.outbox, self.device, self.wrappers = Outbox(), Device(torch), Wrappers(torch)
        self.loaders = Loaders(torch, reads=DUPLICATED in self.on)
        self.replicas = Replicas(self.device, self.wrappers, self.outbox, recorded, hide)
        self.watches: dict[int, Watch] = {}  # By the optimizer's id.
        self.ended: list[Watch] = []  # Of optimizers whose id another has taken.
        self.scales: dict[int, Scale] = {}
        self.steps = 0
        self.stepped: set[int] = set()  # The optimizers that have had their turn in this step.
        self.stepping = 0  # The id of the frame of the outermost step under way.
        self.current: Watch | None = None
        self.previous: Watch | None = None
        self.losses: list[Any] = []  # Since the last step, or else those that led to it.
        self.losses_used = False

    def hear(self, event: Callable[..., None], *arguments: Any) -> None:
        try:
            if state.process.rank is not None:
                event(self, *arguments)
        except Exception as error:
            self._end(CODES, error)

    def _run(self, code: str, action: Callable[..., None], *arguments: Any) -> None:
        if code in self.on:
            try:
                action(*arguments)
            except Exception as error:
                self._end([code], error)

    def _end(self, codes: Sequence[str], error: Exception) -> None:
        ended = [code for code in codes if code in self.on]
        self.on.difference_update(ended)
        if ended:
            self.outbox.put("trouble", checks=ended, error=stacks.headline(error)[:300])

    # Events.

    def wrapping(self, arguments: Any, keywords: Any, caller: FrameType) -> None:
        if self.on:
            self.wrappers.wrapping(arguments[0], arguments[1], self.replicas.load_count)
            for watch in self.watches.values():
                watch.arranged = None

    def forward(self, arguments: Any, keywords: Any, caller: FrameType) -> None:
        ddp = self.wrappers.ddps.get(id(arguments[0]))
        if self.on and ddp is not None and self.torch.is_grad_enabled():
            ddp.forward(arguments[0])
            self.loaders.forward((arguments[1:], keywords))

    def backward(self, arguments: Any, keywords: Any, caller: FrameType) -> None:
        # `autograd.grad` comes this way too, and so do the backward passes that checkpointing runs inside another.
        if not self.on or caller.f_code.co_name != "backward" or self.torch._C._current_graph_task_id() != -1:
            return
        if self.losses_used:
            self.losses, self.losses_used = [], False
        outputs, loss = arguments[0], None
        if len(outputs) == 1 and (NOT_FINITE in self.on or self.loaders.fresh) and self.device.is_free():
            loss = self.device.local(outputs[0])
        if loss is not None:
            # A copy: the script may all_reduce its loss in place, and a scalar may be a view of a large buffer.
            loss = loss.clone() if not loss.dim() else loss.reshape(()).clone() if loss.numel() == 1 else None
        if loss is not None:
            self.losses = [*self.losses[-MAX_LOSSES:], loss]
        self.loaders.backward(loss)
        self._collect()

    def loading(self, arguments: Any, keywords: Any, caller: FrameType) -> None:
        if arguments:
            self._run(DIVERGED, self.replicas.loading, arguments[0])
            if id(arguments[0]) in self.watches:  # A job that goes back to a checkpoint repeats an epoch on purpose.
                self.watches[id(arguments[0])].order.earlier.clear()

    def scheduling(self, arguments: Any, keywords: Any, caller: FrameType) -> None:
        watch = self.watches.get(id(getattr(arguments[0], "optimizer", None)))
        if watch is not None and not watch.scheduled and caller.f_code.co_name != "_initial_step":
            watch.scheduled = True
            self._run(DIVERGED, self.replicas.scheduling, watch.run)

    def scaling(self, arguments: Any, keywords: Any, caller: FrameType) -> None:
        scaler = arguments[0]
        if NOT_FINITE in self.on and scaler.is_enabled():
            scale = self.scales.get(id(scaler))
            if (scale is None or scale.scaler() is not scaler) and len(self.scales) < MAX_RUNS:
                scale = self.scales[id(scaler)] = Scale(scaler, self.device, self.outbox)
            if scale is not None:
                self._run(NOT_FINITE, scale.updating, scaler, self.losses[-1] if self.losses else None)
            self.losses_used = True  # Those of a skipped step have led to nothing.
            self._collect()

    def dealt(self, iterator: Any, indices: Any) -> None:
        if self.on:
            self.loaders.dealt(iterator, indices)

    def fetched(self, iterator: Any, batch: Any) -> None:
        if self.on:
            self.loaders.fetched(iterator, batch)

    def exhausted(self, iterator: Any) -> None:
        if NOT_RESHUFFLED in self.on:
            self.loaders.exhausted(iterator)

    def before_step(self, optimizer: Any, frame: FrameType) -> None:
        # An optimizer may wrap another. After an exception in a step, `stepping` is stale.
        if self.stepping and any(outer.f_code is frame.f_code for outer in stacks.chain(frame.f_back)):
            return
        self.stepping, self.current = id(frame), None
        watch = self._watch(optimizer, frame)
        if watch is not None and not watch.run.advance():
            return
        if id(optimizer) in self.stepped or not self.steps or len(self.stepped) > 1 << 16:
            self.steps += 1
            self.stepped.clear()
        self.stepped.add(id(optimizer))
        if watch is None or not self.on:
            return
        self.current, run = watch, watch.run
        run.turns += self.previous is not None and self.previous is not watch
        self.previous = watch
        watch.sampling = run.sampled and self.device.is_free()
        if watch.sampling:
            parameters = run.parameters()
            if watch.arranged != list(map(id, parameters)):
                self._arrange(watch, parameters)
            self._run(DIVERGED, self.replicas.before_step, run, parameters)

    def after_step(self, optimizer: Any, frame: FrameType) -> None:
        if self.stepping != id(frame):
            return
        watch, self.current, self.stepping = self.current, None, 0
        if watch is None or not self.on:
            return
        run, feeds = watch.run, self.loaders.stepped()
        run.losses, self.losses_used = self.losses, True
        run.split_batches += sum(feed.epoch.splits for feed in feeds)
        parameters = run.parameters() if watch.sampling else None
        if parameters is not None and watch.arranged != list(map(id, parameters)):  # A closure has frozen some.
            parameters = None
        self._run(DIVERGED, self.replicas.after_step, run, parameters)
        self._run(NOT_FINITE, watch.weights.after_step, parameters)
        if feeds:
            self._run(NOT_RESHUFFLED, watch.order.after_step, feeds)
            if watch.duplicates.feeds is None or self.device.is_free():
                self._run(DUPLICATED, watch.duplicates.after_step, feeds)
        self._collect()

    def finish(self, failed: bool) -> None:
        """A GPU may be broken by now, and trouble here would only distract from the job's own error."""
        if not self.on:
            return
        with contextlib.suppress(Exception):
            if not self.device.is_free():
                return
            for watch in [] if failed else [*self.ended, *self.watches.values()]:
                self._run(NOT_FINITE, watch.weights.finish, bool(self.scales))
                self._run(DUPLICATED, watch.duplicates.send)
            self.device.drain(0 if failed else EXIT_TIMEOUT)
            if not failed:
                self._run(DIVERGED, self.replicas.finish)
                for scale in self.scales.values():
                    self._run(NOT_FINITE, scale.finish, self.steps)
        self.on.clear()

    def _collect(self) -> None:
        if self.device.reads and self.device.is_free():
            self.device.collect()

    def _watch(self, optimizer: Any, frame: FrameType) -> Watch | None:
        watch = self.watches.get(id(optimizer))
        if watch is not None and watch.run.optimizer() is optimizer:
            return watch
        if watch is not None:
            self.ended.append(self.watches.pop(id(optimizer)))
        # An optimizer that steps inside the backward pass runs in autograd's threads.
        if len(self.watches) + len(self.ended) >= MAX_RUNS or self.torch._C._current_graph_task_id() != -1:
            return None
        inside = [
            each for each in stacks.chain(frame) if each.f_code.co_filename.endswith("deepspeed/runtime/engine.py")
        ]
        engine = inside[0].f_locals.get("self") if inside else None
        watch = self.watches[id(optimizer)] = Watch(Run(optimizer, engine), self)
        return watch

    def _arrange(self, watch: Watch, parameters: Sequence[Any]) -> None:
        watch.arranged = list(map(id, parameters))
        layout = self.wrappers.layout(watch.run, parameters)
        watch.duplicates.members, watch.duplicates.sharded = layout.data_parallel, layout.sharded
        self._run(DIVERGED, self.replicas.arrange, watch.run, parameters, layout)
        self._run(NOT_FINITE, watch.weights.arrange, parameters, layout.names)
