"""What each backend of torch.distributed is like. Rules ask this table, and never compare a backend's name."""

import re

from msgspec import Struct


class Backend(Struct, frozen=True, kw_only=True):
    """The defaults describe a backend that we do not know, and are the ones that lead to no proof."""

    name: str  # As evidence and stored runs have it.
    title: str  # As findings write it.
    interface_variable: str = ""
    interface_is_prefix: bool = False  # A bare name in that variable also selects every longer one.
    on_gpus: bool = False
    connects_all_pairs: bool = False  # As a group is made. Otherwise it connects some ranks, when a call needs them.
    cpu_runs_ahead: bool = True  # A call only queues work on the device, and the CPU spins later, at a synchronisation.
    failed_call_counts_as_done: bool = False  # In the Flight Recorder.
    barrier_is_all_reduce: bool = False  # Of one float32, so the two calls pair with each other.
    gives_proofs: bool = False  # The rules have been checked against its real ranks.


GLOO = Backend(
    name="gloo",
    title="Gloo",
    interface_variable="GLOO_SOCKET_IFNAME",
    connects_all_pairs=True,
    cpu_runs_ahead=False,
    failed_call_counts_as_done=True,
    gives_proofs=True,
)
NCCL = Backend(
    name="nccl",
    title="NCCL",
    interface_variable="NCCL_SOCKET_IFNAME",
    interface_is_prefix=True,
    on_gpus=True,
    barrier_is_all_reduce=True,
    gives_proofs=True,
)
ALL = (GLOO, NCCL)

_BY_NAME = {backend.name: backend for backend in ALL} | dict.fromkeys(["nccl2", "nccl-lazy", "nccl-legacy"], NCCL)


def of(name: str) -> Backend:
    """The row for any of torch's names of a backend."""
    return _BY_NAME.get(name) or Backend(name=name, title=name)


def selects(setting: str, name: str, port: int | None = None) -> bool:
    """Whether NCCL_SOCKET_IFNAME or NCCL_IB_HCA, a list of `prefix[:port]`, selects a device.

    A leading `^` excludes the list, and `=` asks for whole names.
    """
    excludes = setting.startswith("^")
    exact = setting.removeprefix("^").startswith("=")
    wanted = [entry.split(":") for entry in setting.removeprefix("^").removeprefix("=").split(",")]
    matches = [
        (name == prefix if exact else name.startswith(prefix)) and (port is None or _port(rest) in (None, port))
        for prefix, *rest in wanted
        if prefix
    ]
    return (any(matches) or not matches) != excludes


def _port(fields: list[str]) -> int | None:
    if not fields or not fields[0]:
        return None
    digits = re.match(r"[0-9]{1,9}", fields[0])
    return int(digits[0]) if digits else 0  # NCCL reads it with atoi.
