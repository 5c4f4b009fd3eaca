"""What a rank has asked of torch.distributed, as its Flight Recorder and its probe tell it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, TypeVar, cast

from msgspec import Struct, structs

T = TypeVar("T")

Shapes = tuple[tuple[int, ...], ...]
Members = tuple[tuple[int, int, int], ...]  # Arguments of `range`: a list per rank would be quadratic in the job.
ANY_TYPE = "elements"  # The `dtype` of a call in a log, where the watchdog counts elements and names no type.
FIRST_FORM = 0x100  # As in the probe.
MAX_UNFINISHED = 8  # The probe shows no more unfinished calls of one group.
CHANNELS = 61  # Tags are counted in so many classes, since a script may use a new tag at each step. As in the probe.


class Frame(Struct, frozen=True, omit_defaults=True):
    """A line of a Python stack. Stacks list the innermost frame first."""

    file: str
    line: int
    function: str = ""
    text: str = ""


class Call(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A collective, a send, a recv, or the making of a group."""

    op: str  # The recorder's name without its backend: "all_reduce", "_all_gather_base", "send".
    number: int = 0  # `collective_seq_id`, which agrees across ranks; 0 for what is no collective.
    done: bool = False  # On Gloo a collective that failed may be done too.
    inputs: Shapes = ()
    outputs: Shapes = ()
    dtype: str = ""  # The recorder's name: "Float", "Long".
    peer: int | None = None  # The global rank at the other end of a send or recv; None for any source.
    tag: int = 0
    stack: Sequence[Frame] = ()  # Where it was issued.
    background: bool = False  # A thread other than the main one issued it.
    started: bool = False  # The GPU has begun it. torch tells that only under TORCH_NCCL_ENABLE_TIMING.


class Form(Struct, frozen=True, array_like=True):
    """What many of a rank's collectives have in common."""

    op: str
    inputs: Shapes
    outputs: Shapes
    dtype: str
    site: int | None  # An index into the History's stacks.


class History(Struct, frozen=True):
    """A rank's collectives in one group, as far back as the recorder keeps them."""

    first: int  # The number of the oldest.
    order: str  # A character for each: FIRST_FORM plus the index of its form, or a space where that is unknown.
    forms: Sequence[Form]
    stacks: Sequence[Sequence[Frame]]

    def call(self, number: int) -> Call | None:
        index = ord(self.order[number - self.first]) - FIRST_FORM if 0 <= number - self.first < len(self.order) else -1
        if not 0 <= index < len(self.forms):
            return None
        op, inputs, outputs, dtype, site = structs.astuple(self.forms[index])
        stack = self.stacks[site] if site is not None and 0 <= site < len(self.stacks) else ()
        return Call(op=op, number=number, done=True, inputs=inputs, outputs=outputs, dtype=dtype, stack=stack)


class Traffic(Struct, frozen=True, array_like=True):
    """How many sends to one peer, and recvs from it, a rank has seen to their end."""

    peer: int | None
    channel: int  # The tag, modulo CHANNELS.
    sent: int
    received: int


class GroupView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One rank's side of one backend of a process group."""

    name: str  # torch's name, "0" for the default group. An unnamed group proves nothing.
    backend: str  # "gloo", "nccl", ...
    life: str = ""  # Tells apart groups that were made again under one name.
    purpose: str = ""  # The `group_desc` that its maker gave.
    members: Members = ()  # Global ranks. If empty, the members are the ranks that report the group.
    issued: int | None = None  # The number of this rank's latest collective; 0 for none, None if unknown.
    calls: Sequence[Call] = ()  # Oldest first: the last few that are done, and those that are not.
    traffic: Sequence[Traffic] = ()
    traffic_known: bool = False  # On a GPU: the recorder still holds every send and recv, so `traffic` is complete.
    history: History | None = None
    timeout: float = 0  # In seconds, if it is shorter than torch's default.
    forming: bool = False  # The rank is still making the group.
    closing: bool = False  # On a GPU: the rank is inside destroy_process_group, which may wait for the others.
    closed: bool = False  # The rank has destroyed it.

    @property
    def key(self) -> tuple[str, str, str]:
        return self.name, self.backend, self.life

    def ranks(self) -> Iterator[int]:
        return chain.from_iterable(range(*run) for run in self.members)


class ThreadView(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A thread that communicates, or may yet."""

    name: str
    stack: Sequence[Frame] = ()
    inside: str = ""  # The function of torch.distributed that it stands in, or "backward"; empty if it is free.
    blocked: bool = False  # It is known to wait there. Without this it may be computing, as in a backward pass.
    transfer: tuple[int, int] | None = None  # The send or recv that it awaits: indexes of the group and of the call.
    timed: bool = False  # It waits with a timeout of its own.
    catches: bool = False  # The script would catch an error of torch.distributed that was raised there.


class ModelShape(Struct, frozen=True):
    """The model that a rank is wrapping in DistributedDataParallel."""

    tensors: int
    elements: int
    digest: int  # Of the shapes and types of its parameters and buffers.


def with_source(value: T, source: Callable[[str, int], str]) -> T:
    """A copy of some evidence in which each frame has the text that `source` gives for its file and line."""

    def copy(part: Any) -> Any:
        if isinstance(part, Frame):
            return structs.replace(part, text=source(part.file, part.line))
        if isinstance(part, Struct) and not isinstance(part, Form):
            return structs.replace(part, **{name: copy(getattr(part, name)) for name in part.__struct_fields__})
        return type(part)(map(copy, part)) if isinstance(part, list | tuple) else part

    return cast(T, copy(value))
