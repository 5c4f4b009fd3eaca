"""Tells which Python processes are ranks, and which numbers they have.

Only the variables that a process was started with can be read from outside, and not those that it has set since.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil

from rankcall.collect.process import processes
from rankcall.collect.process.stacks import spy_numbers
from rankcall.model.attach import SAMPLES_FLAG

SPY_TIMEOUT = 2.0
# The first pair that some process has counts: under `srun torchrun` the launcher has Slurm's, and the ranks torch's.
VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))
_SPAWN = "torch/multiprocessing/spawn.py"
_BACKEND_THREAD = re.compile(r"gloo|nccl", re.IGNORECASE)


class Python(NamedTuple):
    pid: int
    parent: int
    environ: Mapping[str, str]
    arguments: Sequence[str]
    folder: str

    def number(self, variable: str) -> int | None:
        text = self.environ.get(variable, "")
        return int(text) if text.isdecimal() else None


class Rank(NamedTuple):
    number: int
    world: int
    process: Python
    job: str  # A name that is the same on all of the job's hosts.
    starter: int = 0  # The pid of the script that started it, if no launcher did.
    numbered_here: bool = False  # `number` and `world` count only this host's ranks.


def pythons(pids: Sequence[int], slurm_job: str) -> dict[int, Python]:
    """This user's; root's are everyone's."""
    found = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if os.geteuid() in (0, process.uids().real) and "python" in os.path.basename(process.exe()):
                environ, arguments = process.environ(), process.cmdline()
                is_sampler = pid == os.getpid() or SAMPLES_FLAG in arguments  # Under srun it has a task's variables.
                if not is_sampler and slurm_job in ("", environ.get("SLURM_JOB_ID")):
                    found[pid] = Python(pid, process.ppid(), environ, arguments, process.cwd())
    return found


def find_ranks(known: Mapping[int, Python]) -> list[Rank]:
    of_lightning = list(_of_lightning(known))
    known = _apart_from(known, {rank.process.pid for rank in of_lightning})
    spawned = list(_spawned(known))
    # A script that starts ranks may have a scheduler's rank variables itself, and passes its own to what it starts.
    return [*of_lightning, *spawned, *_by_variables(_apart_from(known, {rank.starter for rank in spawned}))]


def _apart_from(known: Mapping[int, Python], roots: set[int]) -> Mapping[int, Python]:
    if not roots:
        return known
    return {pid: each for pid, each in known.items() if roots.isdisjoint([pid, *processes.ancestors(pid)])}


def _name(world: int, process: Python) -> str:
    port, job = process.environ.get("MASTER_PORT"), process.environ.get("SLURM_JOB_ID")
    return ", ".join(filter(None, [f"world size {world}", port and f"port {port}", job and f"Slurm job {job}"]))


def _by_variables(known: Mapping[int, Python]) -> list[Rank]:
    """The outermost Python that has a rank's variables. A shell may wrap it, and its loader workers inherit them."""
    for rank, size in VARIABLES:
        found = {
            pid: Rank(number, world, each, _name(world, each))
            for pid, each in known.items()
            if (number := each.number(rank)) is not None and (world := each.number(size)) and not is_torchrun(each)
        }
        if found:
            return [
                each
                for pid, each in found.items()
                if not any(up in found and found[up].number == each.number for up in processes.ancestors(pid))
            ]
    return []


def is_torchrun(process: Python) -> bool:
    return torchrun_arguments(process) is not None


def torchrun_arguments(process: Python) -> Sequence[str] | None:
    for index, word in enumerate(process.arguments[1:], 2):
        if not word.startswith("-"):
            return (
                process.arguments[index:] if os.path.basename(word) in ("torchrun", "torch.distributed.run") else None
            )
    return None


def _of_lightning(known: Mapping[int, Python]) -> Iterator[Rank]:
    """Lightning's first process is local rank 0. It starts the others with NODE_RANK, LOCAL_RANK and WORLD_SIZE."""
    started: defaultdict[int, dict[int, Python]] = defaultdict(dict)
    for each in known.values():
        local, parent = each.number("LOCAL_RANK"), known.get(each.parent)
        if not (local and parent and each.number("WORLD_SIZE")) or each.number("NODE_RANK") is None:
            continue
        # A launcher would have set RANK too, and a rank's own children have its LOCAL_RANK.
        if each.number("RANK") == parent.number("RANK") and local != parent.number("LOCAL_RANK"):
            started[parent.pid][local] = each
    for starter, others in started.items():
        one = next(iter(others.values()))
        world, first = int(one.environ["WORLD_SIZE"]), int(one.environ["NODE_RANK"]) * (max(others) + 1)
        for local, each in {0: known[starter], **others}.items():
            yield Rank(first + local, world, each, _name(world, one), starter)


def _spawned(known: Mapping[int, Python]) -> Iterator[Rank]:
    """torch.multiprocessing gives each process its index as an argument, so that is read from its stack."""
    children = [each for each in known.values() if _may_be_spawned(each, known.get(each.parent))]
    with ThreadPoolExecutor(16) as pool:
        frames = dict(zip((each.pid for each in children), pool.map(_spawn_locals, children), strict=True))
    # Without a stack, a rank still shows by its backend's threads.
    ranks = {pid for pid, found in frames.items() if (_has_backend(pid) if found is None else "i" in found)}
    started: defaultdict[int, list[Python]] = defaultdict(list)
    for pid in sorted(ranks):  # They are started in the order of their indexes.
        if ranks.isdisjoint(processes.ancestors(pid)):  # A forked loader worker has its rank's frames.
            started[known[pid].parent].append(known[pid])
    for starter, family in started.items():
        numbers = [(frames[each.pid] or {}).get("i", order) for order, each in enumerate(family)]
        count = (_spawn_locals(known[starter]) or {}).get("nprocs", max(numbers) + 1)
        for number, each in zip(numbers, family, strict=True):
            yield Rank(number, count, each, f"{count} spawned processes on each host", starter, numbered_here=True)


def _may_be_spawned(process: Python, parent: Python | None) -> bool:
    if parent is None or {"RANK", "LOCAL_RANK"} <= parent.environ.keys():  # That parent is a launcher's rank.
        return False
    by_multiprocessing = "--multiprocessing-fork" in process.arguments or process.arguments == parent.arguments
    return by_multiprocessing and processes.has_loaded(process.pid, "libtorch_python")


def _spawn_locals(process: Python) -> Mapping[str, int] | None:
    return spy_numbers(process.pid, SPY_TIMEOUT, _SPAWN)


def _has_backend(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return any(
            _BACKEND_THREAD.search(processes.name(int(task.name))) for task in Path(f"/proc/{pid}/task").iterdir()
        )
    return False
