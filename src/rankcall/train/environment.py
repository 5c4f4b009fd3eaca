"""Reads what a launcher tells a rank through its environment."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rankcall.train.errors import warn

_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n", "off"), False
)

# Each row: the variables for the rank, the world size, the local rank and the local size.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def text(name: str) -> str | None:
    """A variable's value. Accelerate's launcher writes `None` for an option that was not given."""
    value = os.environ.get(name, "").strip()
    return None if value.lower() in ("", "none") else value


def as_bool(value: str) -> bool | None:
    """None if the text is not a way to write yes or no."""
    return _BOOLEANS.get(value.lower())


def parse_flag_from_env(key: str, default: bool = False) -> bool:
    """A yes-or-no variable."""
    value = text(key)
    if value is None:
        return default
    flag = as_bool(value)
    if flag is None:
        raise ValueError(f"{key}={value} is neither true nor false. Set it to one of them, or unset it.")
    return flag


def integer(name: str, default: int) -> int:
    """A whole-number variable."""
    value = text(name)
    try:
        return default if value is None else int(value)
    except ValueError:
        raise ValueError(f"{name}={value} is not a whole number. Correct it, or unset it.") from None


@contextmanager
def patch_environment(**variables: object) -> Iterator[None]:
    """Set variables, with their names in capitals, until the block ends."""
    before = {name.upper(): os.environ.get(name.upper()) for name in variables}
    os.environ.update({name.upper(): str(value) for name, value in variables.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@dataclass(frozen=True)
class Seat:
    """Where a launcher has put this process."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int


def find_seat() -> Seat | None:
    """This process's place in the job, or None if no launcher started it."""
    for rank, size, local_rank, local_size in _LAUNCHERS:
        world_size = integer(size, 0)
        if world_size > 1 and not 0 <= integer(rank, -1) < world_size:
            raise RuntimeError(
                f"{size}={world_size} says that this process is one of several, but {rank} is {text(rank) or 'unset'}. "
                f"Start the script with `rankcall launch`, or unset {size} to train in one process."
            )
        if world_size > 1 or (world_size == 1 and text(local_rank) and text("MASTER_PORT")):
            # The deepspeed launcher calls the local size LOCAL_SIZE.
            ranks_here = integer(local_size, integer("LOCAL_SIZE", 1))
            return Seat(integer(rank, 0), world_size, max(integer(local_rank, 0), 0), ranks_here)
    return None


def warn_if_one_of_many() -> None:
    """For a process that is about to train alone. It may be meant, as in a sweep, so this is no error."""
    signs = [name for name in ("RANK", "LOCAL_RANK") if integer(name, 0) > 0]
    # A batch script sees SLURM_NTASKS but runs once; only srun sets SLURM_STEP_NUM_TASKS.
    signs += ["SLURM_STEP_NUM_TASKS"] if integer("SLURM_STEP_NUM_TASKS", 1) > 1 else []
    if signs and text("WORLD_SIZE") is None:
        warn(
            f"{signs[0]}={text(signs[0])} suggests that this process is one of several, but WORLD_SIZE is unset, so "
            "each will train alone on all the data. To train together, start the script with `rankcall launch`.",
            every_rank=True,
        )
