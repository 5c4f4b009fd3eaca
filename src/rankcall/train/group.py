"""Joins the process group."""

import os
from typing import Any

import torch
import torch.distributed as dist

from rankcall.train import environment
from rankcall.train.annotate import announce
from rankcall.train.environment import Seat
from rankcall.train.errors import UnsupportedError, warn


def is_joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def existing_seat() -> Seat:
    """This process's place in a group that the script or another library has made."""
    launched = environment.find_seat()
    rank, size = dist.get_rank(), dist.get_world_size()
    if launched is None:  # As after torch.multiprocessing.spawn, which fills one node.
        return Seat(rank, size, environment.integer("LOCAL_RANK", rank), size)
    return Seat(rank, size, launched.local_rank, launched.local_size)


def join(seat: Seat, device: torch.device, backend: str | None = None, **options: Any) -> None:
    """Make the default group. `options` go to `init_process_group`."""
    if device.type == "mps":
        raise UnsupportedError("torch.distributed cannot use MPS. Run one process without FSDP or ZeRO, or add --cpu.")
    if backend and backend.startswith("nccl") and device.type == "cpu":  # Also nccl2, nccl-lazy and nccl-legacy.
        warn(f"The script asks for the {backend} backend, but the ranks run on the CPU, so they use gloo.")
        backend = None
    if "init_method" not in options and "store" not in options:
        _find_main_node(seat)
    # DeepSpeed and Transformers read these, and mpirun does not set them.
    os.environ.update(RANK=str(seat.rank), WORLD_SIZE=str(seat.world_size), LOCAL_RANK=str(seat.local_rank))
    if device.type == "cpu" and seat.local_size > 1 and not environment.text("OMP_NUM_THREADS"):
        torch.set_num_threads(max(1, torch.get_num_threads() // seat.local_size))
    if device.type == "cuda":
        # From torch 2.15, NCCL takes LOCAL_RANK's GPU whatever device is current, unless it is told. It is told only
        # where that would be wrong, because on older releases `device_id` also makes every group connect at once.
        index = torch.cuda.current_device()
        if index != seat.local_rank % torch.cuda.device_count():
            options = {"device_id": torch.device("cuda", index), **options}
    with announce("Accelerator()"):
        dist.init_process_group(
            backend or dist.get_default_backend_for_device(device),
            **{"rank": seat.rank, "world_size": seat.world_size, **options},
        )


def _find_main_node(seat: Seat) -> None:
    if not environment.text("MASTER_ADDR"):
        if seat.local_size != seat.world_size:
            raise RuntimeError(
                f"This is rank {seat.rank} of {seat.world_size}, but MASTER_ADDR is unset, so it cannot find the "
                "others. Set it to the address of rank 0's node, or start the script with `rankcall launch`."
            )
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ.setdefault("MASTER_PORT", "29500")


def from_all_ranks(value: Any) -> list[Any]:
    """Every rank's value, in rank order."""
    if not is_joined() or dist.get_world_size() == 1:
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
