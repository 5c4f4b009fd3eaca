"""What the ranks tell of their training. It holds fingerprints, names and counts: never weights, losses or data.

Steps are those of one optimizer in one process, and the first is 1.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from rankcall.model.calls import Frame

Kind = Literal[
    "wrapped",  # DDP reduces their gradients.
    "mesh",  # DTensors, replicated along a dimension of their mesh.
    "deepspeed",
    "unfrozen",  # Inside DDP's module, but frozen when it was wrapped.
    "added",  # Put into DDP's module after it was wrapped.
    "outside",  # In no wrapper, while DDP holds others of the same optimizer.
    "apart",  # In no wrapper, while DDP holds those of another optimizer.
    "unwrapped",  # The process has no wrapper at all.
]


class _Sample(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="sample", tag=str.lower):
    rank: int = 0  # Filled in by the agent.
    stack: Sequence[Frame] = ()  # The agent keeps only the user's own line.


class Bucket(NamedTuple):
    """Neighbouring parameters that share one fingerprint."""

    first: str
    last: str
    size: int


class Lapse(NamedTuple):
    """Steps in a row whose gradients DDP did not reduce."""

    # The step had no forward pass through DDP; all of them ran under `no_sync`; or the last did, and not all.
    why: Literal["bypassed", "no_sync", "synced_early"]
    first: int
    last: int


class Part(_Sample, frozen=True, kw_only=True):
    """Parameters of one optimizer that `size` ranks should hold alike. Those ranks, and no others, share its `key`."""

    key: str
    signature: str  # The same for each optimizer that trains these parameters.
    kind: Kind
    size: int
    buckets: Sequence[Bucket]


class Print(_Sample, frozen=True, kw_only=True):
    """A part's fingerprints at one step."""

    key: str
    step: int
    next: int  # The step of the next sample.
    calls: int  # Collectives so far in the part's group. Where ranks differ in it, their steps are not the same one.
    weights: str  # Before the step: four hex digits for each bucket.
    gradients: str = ""  # Empty if there were none.
    rates: Sequence[float] = ()  # The learning rates.
    lapse: Lapse | None = None  # The latest.


class Site(_Sample, frozen=True, kw_only=True):
    """The line of a forward pass that DDP did not reduce, of a scheduler's step, or of a `load_state_dict`.

    A load took place between `step` and the sample before it.
    """

    key: str
    what: Literal["forward", "scheduler", "weights", "optimizer"]
    step: int


class Isolated(_Sample, frozen=True, kw_only=True):
    """For long enough, nothing has crossed between the ranks that could have made a part equal again."""

    key: str
    step: int


class Spoilt(_Sample, frozen=True, kw_only=True):
    """Weights that were finite after step `after` are not after `step`."""

    after: int
    step: int
    has_loss: bool = True  # An early stage of a pipeline has none.
    loss_from: int | None = None  # From this step to `step`, the rank's own loss was not finite.
    gradients: bool = False  # Those of `step` were not finite. It is known only if `step` follows `after`.
    first: str = ""  # The first such parameter. Empty if the script had freed its weights, and only losses were read.
    count: int = 0
    of: int = 0


class Skipping(_Sample, frozen=True, kw_only=True):
    """The loss scaler has skipped the last `skips` of `step` steps."""

    step: int
    skips: int
    scale: float
    loss: bool  # The rank's own loss was not finite.


class Batches(_Sample, frozen=True, kw_only=True):
    """Fingerprints of the first `count` batches that a rank trained on, and of their losses."""

    group: str  # Shared by the `size` ranks that should each have batches of their own.
    size: int
    step: int
    count: int
    batches: str
    losses: str  # Empty if they hardly vary.
    whole: bool = False  # DDP was given the batches as the loader made them.
    split: bool = False  # The sampler was told the number of ranks.
    streams: bool = False  # The dataset is an IterableDataset.


class Workers(_Sample, frozen=True, kw_only=True):
    """Each of a loader's `count` workers has made the same batches."""

    step: int
    count: int
    streams: bool


class Order(_Sample, frozen=True, kw_only=True):
    """A shuffling sampler has begun an epoch in the order of the one before."""

    step: int
    sampler: str
    has_epochs: bool  # It has `set_epoch`.


class Trouble(_Sample, frozen=True, kw_only=True):
    """An exception has ended these checks in a rank."""

    checks: Sequence[str]
    error: str


Sample = Part | Print | Site | Isolated | Spoilt | Skipping | Batches | Workers | Order | Trouble
