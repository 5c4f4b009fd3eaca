"""Where a loader is in its data: enough to read the rest of the epoch again in a new process."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any


@dataclass
class Position:
    """A position, and the random states that led to it."""

    epoch: int = 0
    position: int = 0
    """Batches handed out in this epoch."""
    in_loop: bool = False
    """False once the script has left the loop."""
    previous_length: int = 0
    """Batches in the epoch before, if that ran to its end."""
    generators: dict[str, Any] = field(default_factory=dict)
    """The states of the loader's own generators at the save."""
    generators_at_start: dict[str, Any] = field(default_factory=dict)
    """The same as the epoch began."""
    host_at_start: dict[str, Any] = field(default_factory=dict)
    """The global random states as the epoch began. A sampler without a generator shuffles by them."""
    host_at_next: dict[str, Any] = field(default_factory=dict)
    """Those that loading draws from, before the next batch was read ahead."""
    stream_at_next: dict[str, Any] | None = None
    """torchdata's state of an iterable data set, at the same moment."""
    spare_rows: list[Any] | None = None
    """The epoch's first rows, with which a dispatched loader fills up its last batch."""
    workers_seeded: bool = False
    """Persistent workers had their seed before this epoch began."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Position":
        """Read our state, or the torchdata state that Accelerate saves for a stateful loader."""
        if "position" in state:
            # A later version may add a field within one format, if resuming can do without it.
            return cls(**{spec.name: state[spec.name] for spec in fields(cls) if spec.name in state})
        if state.get("_iterator_finished"):
            return cls()
        # With workers, torchdata counts from its last snapshot.
        since_snapshot = state.get("_snapshot", {}).get("_snapshot_step", 0) + state.get("_steps_since_snapshot", 0)
        return cls(position=state.get("_num_yielded", since_snapshot), in_loop=True)


@dataclass
class Progress:
    """Shared by a loader and by what `skip_first_batches` makes of it."""

    now: Position = field(default_factory=Position)
    at_last_batch: bool = False
    restored: bool = False
    """`now` came from a checkpoint, and no loop has begun since."""
    workers_seeded: bool = False
    """Persistent workers have had their seed, in this run or in the one that it resumes."""
