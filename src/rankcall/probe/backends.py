"""Where each backend of torch.distributed keeps its Flight Recorder. `model/backends.py` has what the rules need."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Callable, NamedTuple

SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # The first that is set counts.
SIZE = "2000"  # torch's own default, from 2.11.

Dump = Callable[[bool, bool, bool], bytes]  # With entries, with their stacks, only the unfinished ones.


class Backend(NamedTuple):
    name: str
    aliases: tuple[str, ...] = ()
    on_gpus: bool = False
    own_recorder: str = ""  # The function that dumps it, where it does not use torch's common hook.
    # Before this release the ranks' numbers for one call could differ. Nothing but the version shows that.
    comparable_from: tuple[int, int] = (0, 0)
    wraps_transfers: bool = False  # Its sends and recvs pair by tag, which no entry has, so the probe follows them.
    aborts_in: str = ""  # The name of the thread that aborts on receiving more than a call has room for.
    aborts_with: str = ""  # Words of the exception that it then throws.
    default_timeout: float = 1800
    interface_variable: str = ""


ALL = (
    Backend(
        "gloo",
        own_recorder="_dump_fr_trace",
        wraps_transfers=True,
        aborts_in="gloo_tcp_loop",
        aborts_with="op.preamble.length <= op.nbytes",
        interface_variable="GLOO_SOCKET_IFNAME",
    ),
    Backend(
        "nccl",
        aliases=("nccl2", "nccl-lazy", "nccl-legacy"),
        on_gpus=True,
        own_recorder="_dump_nccl_trace",
        comparable_from=(2, 6),  # A batch of sends and recvs used to take a collective's number.
        default_timeout=600,
        interface_variable="NCCL_SOCKET_IFNAME",
    ),
)
_BY_NAME = {name: backend for backend in ALL for name in (backend.name, *backend.aliases)}


def of(name: str) -> Backend:
    return _BY_NAME.get(name) or Backend(name)


def named_in(c10d: Any, given: object) -> list[str]:
    """The backends in "gloo" or "cpu:gloo,cuda:nccl2", each under its usual name."""
    text = str(c10d.BackendConfig(given) if given == "undefined" else given)
    return sorted({of(part.rpartition(":")[2]).name for part in text.lower().split(",")})


def version_of(torch: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def recorders(torch: Any, backend: Backend) -> list[tuple[Dump, bool]]:
    """Each recorder that this backend may write to, and whether it is one that torch's common hook writes to."""
    module = torch._C._distributed_c10d
    common, own = getattr(module, "_dump_fr_trace", None), getattr(module, backend.own_recorder, None)
    try:
        hooked = [functools.partial(common, backend=name) for name in (backend.name, *backend.aliases) if common]
        for dump in hooked:
            dump(False, False, False)
    except TypeError:  # This torch has no recorder for each backend.
        hooked = []
    found: list[tuple[Dump, bool]] = [(dump, True) for dump in hooked]
    return found + ([(own, False)] if own is not None and not (hooked and own is common) else [])


def turn_recorder_on(torch: Any) -> None:
    """Up to torch 2.10 it is off by default. Only torch's C++ gets the variable: `os.environ` stays the script's."""
    if not any(name in os.environ for name in SIZE_VARIABLES):
        os.putenv(SIZE_VARIABLES[0 if hasattr(torch._C._distributed_c10d, "_dump_fr_trace") else 1], SIZE)


def sequence_numbers(process_group: Any) -> dict[str, int]:
    """How many calls each backend of a group has counted, with or without a recorder. Some backends do not count."""
    numbers = {}
    for device in process_group._device_types:
        try:
            backend = process_group._get_backend(device)
            numbers[of(backend.name().lower()).name] = int(backend._get_sequence_number_for_group())
        except (RuntimeError, AttributeError):
            continue
    return numbers
