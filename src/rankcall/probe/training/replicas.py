"""For `weights-diverged`: fingerprints of the parameters that other ranks have copies of, and of what may part them."""

from __future__ import annotations

import collections
import struct
import sys
import time
import zlib
from types import FrameType
from typing import Any, Callable, NamedTuple, Sequence

from . import script
from .device import Device, spread
from .outbox import Outbox, digest, stack_of
from .run import Run
from .traffic import Recorded, Traffic, traffic_since
from .wrappers import Layout, Placement, Wrappers

BUCKETS = 32  # Fingerprints in one sample. With more parameters than this, neighbours share one.
_PRIME = 65521  # A fingerprint is the remainder of its checksums' sum, which changes with any one bit.
MAX_PARTS = 32
MAX_RATES = 8
FEW = 64  # Elements. A collective on no more than this, and on less than the largest parameter, carries metrics.
# Steps for which nothing may have crossed that could keep unreduced parameters equal.
FIRST_LOOK, WAIT, LONG_WAIT, LOOK_EVERY = 4, 60, 2048, 512
MIN_TURNS = 8  # An optimizer that lives for one batch, as in an adversarial attack, trains no part of the model.
MIN_SPLIT_BATCHES = 4
# The most that may cross while parameters of these kinds still count as forgotten. DDP's own traffic is expected.
_ALLOWED = {
    **dict.fromkeys(["unfrozen", "added", "outside", "apart"], Traffic.REPLICATION),
    **dict.fromkeys(["unwrapped", "wrapped"], Traffic.METRICS),
}


class Load(NamedTuple):
    """A call of `load_state_dict`."""

    number: int
    what: str
    parameters: frozenset[int]
    stack: list[dict[str, Any]]


class Replicas:
    """What the parts of one process share."""

    def __init__(
        self, device: Device, wrappers: Wrappers, outbox: Outbox, recorded: Recorded, hide: Callable[[Any], None]
    ) -> None:
        self.device, self.wrappers, self.outbox, self.recorded, self.hide = device, wrappers, outbox, recorded, hide
        self.parts: dict[Run, list[Part]] = {}
        self.lives: collections.Counter[str] = collections.Counter()  # How many parts have had each signature.
        self.loads: collections.deque[Load] = collections.deque(maxlen=16)
        self.load_count = 0

    def loading(self, target: Any) -> None:
        self.load_count += 1
        if isinstance(target, self.device.torch.nn.Module):
            what, parameters = "weights", list(target.parameters())
        else:
            what, parameters = "optimizer", [each for group in target.param_groups for each in group["params"]]
        self.loads.append(Load(self.load_count, what, frozenset(map(id, parameters)), stack_of()))

    def scheduling(self, run: Run) -> None:
        for part in self.parts.get(run, ()):
            self.outbox.put("site", key=part.key, what="scheduler", step=run.step, stack=stack_of())

    def arrange(self, run: Run, parameters: Sequence[Any], layout: Layout) -> None:
        """Sorts an optimizer's parameters into parts: at its first step, and whenever they have changed."""
        indices: dict[Placement, list[int]] = {}
        for index, placement in enumerate(layout.placements):
            if placement is not None and len(placement.group.members) > 1:
                indices.setdefault(placement, []).append(index)
        earlier = {part.signature: part for part in self.parts.get(run, ())}
        self.parts[run] = []
        for placement, every in indices.items():
            chosen = spread(every)
            names = [layout.names[index] for index in chosen]
            shapes, wrapper = [parameters[index].shape for index in chosen], placement.ddp and placement.ddp.number
            signature = digest([placement.kind, placement.group, wrapper, names, shapes])
            part = earlier.get(signature)
            if part is None and sum(self.lives.values()) < MAX_PARTS:
                self.lives[signature] += 1
                part = Part(self, run, placement, signature, f"{signature}.{self.lives[signature]}")
                part.declare(names, max(parameters[index].numel() for index in chosen))
            if part is not None:
                part.indices = chosen
                self.parts[run].append(part)

    def before_step(self, run: Run, parameters: Sequence[Any]) -> None:
        for part in self.parts.get(run, ()):
            part.before_step(parameters)

    def sample(self, run: Run, parameters: Sequence[Any]) -> None:
        for part in self.parts.get(run, ()):
            part.sample(parameters)

    def finish(self) -> None:
        for parts in self.parts.values():
            for part in parts:
                if part.active and part.unreduced_from:
                    part.look_at_traffic(last=True)


class Part:
    """The parameters of one optimizer that are replicated in one way, over one group."""

    def __init__(self, shared: Replicas, run: Run, placement: Placement, signature: str, key: str) -> None:
        self.shared, self.run, self.signature, self.key = shared, run, signature, key
        self.kind, self.group, self.ddp = placement
        self.indices: Sequence[int] = ()
        self.active = True  # Until the job turns out to keep these parameters apart on purpose.
        self.few = FEW
        self.patient = False
        self.loads = self.ddp.loads if self.ddp else shared.load_count
        self.forwards = self.synced_forwards = 0
        self.lapse: tuple[str, int, int] | None = None  # The latest steps in a row that DDP did not reduce, and why.
        self.searched = False
        self.checksums: list[Any] = []
        # While nothing reduces these parameters: the first such step, and the latest look at the traffic.
        self.unreduced_from = run.step if self.kind in _ALLOWED and self.kind != "wrapped" else 0
        self.looked_ns, self.look_at = time.time_ns(), FIRST_LOOK

    def declare(self, names: Sequence[str], largest: int) -> None:
        self.few = min(FEW, largest - 1)
        self.patient = self.kind in ("wrapped", "unwrapped") and script.may_exchange_weights()
        buckets = [[bucket[0], bucket[-1], len(bucket)] for bucket in _buckets(names)]
        stack = self.ddp.stack if self.ddp and self.kind in ("unfrozen", "added") else self.run.stack
        facts = {"key": self.key, "signature": self.signature, "kind": self.kind, "size": len(self.group.members)}
        self.shared.outbox.put("part", buckets=buckets, stack=stack, **facts)

    def before_step(self, parameters: Sequence[Any]) -> None:
        """Replicas that part in mid-step, as under a sharded optimizer, have met again by now."""
        if self.kind == "mesh" and self.shared.wrappers.fsdp_holds_back():
            self.active = False
        if self.ddp is not None and not self.ddp.promises_equal_weights():
            self.active = False
        if self.active:
            self.checksums = self.shared.device.checksums([parameters[index] for index in self.indices])

    def sample(self, parameters: Sequence[Any]) -> None:
        checksums, self.checksums = self.checksums, []
        if not (self.active and checksums):
            return
        own = [parameters[index] for index in self.indices]
        calls = self.shared.wrappers.calls(self.group, own[0])
        if calls is None:
            return
        self._tell_loads(own)
        rates = [group.get("lr") for group in getattr(self.run.optimizer(), "param_groups", ())[:MAX_RATES]]
        facts = {"key": self.key, "step": self.run.step, "next": self.run.next, "calls": calls, "lapse": self.lapse}
        facts["rates"] = [float(rate) for rate in rates if isinstance(rate, (int, float)) and abs(rate) < 1e300]

        def send(weights: list[Any], gradients: list[Any]) -> None:
            sums = weights if len(weights) <= BUCKETS else [sum(filter(None, each)) for each in _buckets(weights)]
            prints = struct.pack(f">{len(sums)}H", *[(each or 0) % _PRIME for each in sums]).hex()
            known = [total for total in gradients if total is not None]
            checksum = f"{zlib.crc32(struct.pack(f'>{len(known)}d', *known)):08x}" if known else ""
            self.shared.outbox.put("print", weights=prints, gradients=checksum, **facts)

        gradients = [each.grad for each in own] if self.run.reads_gradients else []
        self.shared.device.read([checksums, self.shared.device.totals(gradients)], send)
        if self.unreduced_from and self.run.next - self.unreduced_from > self.look_at:
            self.look_at_traffic(last=self.look_at >= (LONG_WAIT if self.patient else WAIT))

    def note_reduction(self) -> None:
        """After every step, since the forward and backward passes may have run inside it, in a closure."""
        ddp = self.ddp
        if ddp is None or not self.active:
            return
        if ddp.synced and ddp.forwards != self.forwards and not self.unreduced_from:
            self.forwards, self.synced_forwards = ddp.forwards, ddp.synced_forwards
            return
        step = self.run.step
        unsynced = "no_sync" if ddp.synced_forwards == self.synced_forwards else "synced_early"
        why = "bypassed" if ddp.forwards == self.forwards else "" if ddp.synced else unsynced
        self.forwards, self.synced_forwards = ddp.forwards, ddp.synced_forwards
        if self.lapse and self.lapse[0] == why and self.lapse[2] == step - 1:
            self.lapse = (why, self.lapse[1], step)
            return
        if self.unreduced_from and self.patient and step - self.unreduced_from > 1:
            self.active = False  # Several local steps and then a common one: a round of local SGD.
        self.unreduced_from = step if why == "no_sync" else 0
        if why:
            self.lapse, self.looked_ns, self.look_at = (why, step, step), time.time_ns(), FIRST_LOOK
            self._find_line(why)

    def _find_line(self, why: str) -> None:
        def tell(frame: FrameType | None = None) -> None:
            self.shared.outbox.put("site", key=self.key, what="forward", step=self.run.step, stack=stack_of(frame))

        if self.searched or self.ddp is None:
            return
        self.searched = True
        if why != "bypassed":
            self.ddp.on_unsynced = tell
        elif self.ddp.module() is not None:
            script.find_forward(self.shared.device.torch, self.ddp.module(), self.shared.hide, tell)

    def _tell_loads(self, parameters: Sequence[Any]) -> None:
        if self.loads != self.shared.load_count:
            new = [load for load in self.shared.loads if load.number > self.loads]
            ours = {load.what: load for load in new if not load.parameters.isdisjoint(map(id, parameters))}
            for load in ours.values():
                self.shared.outbox.put("site", key=self.key, what=load.what, step=self.run.step, stack=load.stack)
            self.loads = self.shared.load_count

    def look_at_traffic(self, last: bool) -> None:
        """Drops the part if the job moves more than it would have to, and at last says that it has not."""
        since, self.looked_ns = self.looked_ns, time.time_ns()
        if traffic_since(self.shared.recorded, since, self.few) > _ALLOWED[self.kind]:
            self.active = False
        elif not last:
            self.look_at = WAIT if self.look_at < WAIT else min(self.look_at + LOOK_EVERY, LONG_WAIT)
        else:
            self.look_at = sys.maxsize  # Only once more, at the end.
            shares_data = self.kind == "unwrapped" and self.run.split_batches < MIN_SPLIT_BATCHES
            if shares_data or (self.kind == "apart" and self.run.turns < MIN_TURNS):
                self.active = False
            else:
                self.shared.outbox.put("isolated", key=self.key, step=self.run.step)


def _buckets(items: Sequence[Any]) -> list[Sequence[Any]]:
    count = min(BUCKETS, len(items))
    return [items[index * len(items) // count : (index + 1) * len(items) // count] for index in range(count)]
