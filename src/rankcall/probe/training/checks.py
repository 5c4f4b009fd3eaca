"""Hands what happens in a rank to the checks that are on. An exception ends its check, and never reaches the job."""

from __future__ import annotations

import collections
import contextlib
import os
from types import FrameType
from typing import Any, Callable, Sequence

from .. import stacks
from .data import Duplicates, Order
from .device import Device
from .finite import Scale, Weights
from .loaders import Loaders
from .outbox import Outbox
from .replicas import Part, Replicas
from .run import Run
from .tally import Tally, nobody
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
        self.sampling = False  # In the step under way.
        self.reduced: list[Part] = []  # The parts that DDP should reduce at each step.
        self.scheduled = False  # Whether the line that steps its scheduler is known.


class Checks:
    def __init__(self, torch: Any, tally: Tally, recorded: Recorded, hide: Callable[[Any], None]) -> None:
        self.tally, self.recorded = tally, recorded
        self.graph_task = torch._C._current_graph_task_id
        self.on = set(CODES) - set(os.environ.get("RANKCALL_PROBE_IGNORE", "").split(","))
        self.outbox, self.device, self.wrappers = Outbox(), Device(torch), Wrappers(torch)
        self.loaders = Loaders(torch, tally, reads=DUPLICATED in self.on)
        self.replicas = Replicas(self.device, self.wrappers, self.outbox, recorded, hide)
        self.watches: dict[int, Watch] = {}  # By the optimizer's id.
        self.ended: list[Watch] = []  # Of optimizers whose id another has taken.
        self.scales: dict[int, Scale] = {}
        # Since the last step, or else those that led to it.
        self.losses: collections.deque[Any] = collections.deque(maxlen=MAX_LOSSES)
        self.losses_used = False
        self.stepped: set[int] = set()  # The optimizers that have had their turn in this step.
        self.stepping = 0  # The id of the frame of the outermost step under way.
        self.nests = False  # Whether one step has run inside another.
        self.current: Watch | None = None
        self.previous: Watch | None = None
        self.tallied: Part | None = None  # The part whose reductions the tally follows.

    def _run(self, code: str, action: Callable[..., None], *arguments: Any) -> None:
        if code in self.on:
            try:
                action(*arguments)
            except Exception as error:
                self.end([code], error)

    def end(self, codes: Sequence[str], error: Exception) -> None:
        ended = [code for code in codes if code in self.on]
        self.on.difference_update(ended)
        if ended:
            self.outbox.put("trouble", checks=ended, error=stacks.headline(error)[:300])

    # Events.

    def wrapping(self, arguments: Any, caller: FrameType) -> None:
        if self.on:
            self.wrappers.wrapping(arguments[0], arguments[1], self.replicas.load_count)
            for watch in self.watches.values():
                watch.arranged = None

    def forward(self, arguments: Any, keywords: Any) -> None:
        ddp = self.wrappers.ddps.get(id(arguments[0]))
        if ddp is not None and self.on:
            if self.tallied and self.tallied.ddp is ddp:
                self._catch_up()
                self.tally.awaits_forward = True
            ddp.forward(arguments[0].require_backward_grad_sync)
            if self.loaders.fresh:
                self.loaders.forward((arguments[1:], keywords))

    def backward(self, arguments: Any, caller: FrameType) -> None:
        # `autograd.grad` comes this way too, and so do the backward passes that checkpointing runs inside another.
        if not self.on or caller.f_code.co_name != "backward" or self.graph_task() != -1:
            return
        self._catch_up()
        outputs, is_wanted = arguments[0], NOT_FINITE in self.on or self.loaders.fresh
        loss = self.device.scalar(outputs[0]) if is_wanted and len(outputs) == 1 else None
        self._note_loss(loss)
        self.loaders.backward(loss)
        self._collect()  # A whole step may take minutes.

    def loading(self, arguments: Any, caller: FrameType) -> None:
        if arguments:
            self._run(DIVERGED, self.replicas.loading, arguments[0])
            if id(arguments[0]) in self.watches:  # A job that goes back to a checkpoint repeats an epoch on purpose.
                self.watches[id(arguments[0])].order.earlier.clear()

    def scheduling(self, arguments: Any, caller: FrameType) -> None:
        watch = self.watches.get(id(getattr(arguments[0], "optimizer", None)))
        if watch is not None and not watch.scheduled and caller.f_code.co_name != "_initial_step":
            watch.scheduled = True
            self._catch_up()
            self._run(DIVERGED, self.replicas.scheduling, watch.run)

    def scaling(self, arguments: Any, caller: FrameType) -> None:
        scaler = arguments[0]
        if NOT_FINITE in self.on and scaler.is_enabled():
            self._catch_up()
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

    def exhausted(self, iterator: Any, _: None) -> None:
        if NOT_RESHUFFLED in self.on:
            self.loaders.exhausted(iterator)

    def before_step(self, optimizer: Any, frame: FrameType) -> None:
        # An optimizer may wrap another. After an exception in a step, `stepping` is stale.
        if self.stepping and any(outer.f_code is frame.f_code for outer in stacks.chain(frame.f_back)):
            self.nests = True
            return
        self._take_from_tally()
        self.stepping, self.current = id(frame), None
        watch = self._watch(optimizer, frame)
        if watch is not None and not watch.run.advance():
            return
        if id(optimizer) in self.stepped or not self.tally.steps or len(self.stepped) > 1 << 16:
            self.tally.steps += 1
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
        self._note_step(watch)
        self._examine(watch)
        if len(self.stepped) == 1 and not self.nests and watch.run.engine() is None:
            self._hand_to_tally(watch)

    def lone_step(self, *_: None) -> None:
        """Stands for `before_step` and `after_step` at a step between two samples that the tally has declined."""
        self._take_from_tally()
        watch = self.previous
        assert watch is not None
        watch.run.step += 1
        self.tally.steps += 1
        self._note_step(watch)
        if self.loaders.feeds or self.device.reads:
            self._examine(watch)
        self._hand_to_tally(watch)

    def _hand_to_tally(self, watch: Watch) -> None:
        """Lets the tally count the steps up to the next sample."""
        tally, left = self.tally, watch.run.next - watch.run.step - 1
        if left <= 0:
            return
        tally.optimizer = watch.run.optimizer
        parts = [part for part in watch.reduced if part.active]
        if len(parts) > 1 or (parts and parts[0].unreduced_from) or self.device.reads or self.loaders.latest:
            return
        tally.left, tally.loss_type = left, self.device.torch.Tensor if NOT_FINITE in self.on and self.losses else None
        if parts and parts[0].ddp:
            self.tallied, tally.wrapper = parts[0], parts[0].ddp.wrapper
            tally.has_wrapper = tally.awaits_forward = True

    def _take_from_tally(self) -> None:
        self._catch_up()
        tally, self.tallied = self.tally, None
        tally.pause()
        tally.optimizer, tally.has_wrapper, tally.awaits_forward = nobody, False, False

    def _catch_up(self) -> None:
        tally, watch, part = self.tally, self.previous, self.tallied
        if watch is None:
            return
        entries, tally.entries, step = tally.entries, [], watch.run.step
        for loss in entries:
            if loss is None:
                watch.run.step += 1
                self._use_losses(watch)
            else:
                self._note_loss(loss)
        # A part only asks whether DDP has run since its last step, so one forward pass can stand for any number.
        if part and part.ddp and watch.run.step > step:
            part.ddp.forward(synced=True)
            part.note_reduction()
        if part and part.ddp and not tally.awaits_forward:
            part.ddp.forward(synced=True)

    def _note_loss(self, loss: Any) -> None:
        if self.losses_used:
            self.losses.clear()
            self.losses_used = False
        if loss is not None:
            self.losses.append(loss)

    def _use_losses(self, watch: Watch) -> None:
        self.losses_used = True
        for loss in self.losses:
            watch.weights.losses.append((watch.run.step, loss))

    def _note_step(self, watch: Watch) -> None:
        self._use_losses(watch)
        try:
            for part in watch.reduced:
                part.note_reduction()
        except Exception as error:
            watch.reduced = []
            self.end([DIVERGED], error)

    def _examine(self, watch: Watch) -> None:
        run, feeds = watch.run, self.loaders.stepped()
        run.split_batches += sum(feed.epoch.splits for feed in feeds)
        parameters, watch.sampling = run.parameters() if watch.sampling else None, False
        if parameters and watch.arranged == list(map(id, parameters)):  # Unless a closure has frozen some.
            self._run(DIVERGED, self.replicas.sample, run, parameters)
            if run.reads_weights:
                self._run(NOT_FINITE, watch.weights.sample, parameters)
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
            self._catch_up()
            for watch in [] if failed else [*self.ended, *self.watches.values()]:
                self._run(NOT_FINITE, watch.weights.finish, bool(self.scales))
                self._run(DUPLICATED, watch.duplicates.send)
            self.device.drain(0 if failed else EXIT_TIMEOUT)
            if not failed:
                self._run(DIVERGED, self.replicas.finish)
                for scale in self.scales.values():
                    self._run(NOT_FINITE, scale.finish, self.tally.steps)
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
        if len(self.watches) + len(self.ended) >= MAX_RUNS or self.graph_task() != -1:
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
        watch.reduced = [part for part in self.replicas.parts.get(watch.run, ()) if part.kind == "wrapped"]
        self._run(NOT_FINITE, watch.weights.arrange, parameters, layout.names)
