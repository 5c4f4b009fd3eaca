"""Finds the ranks of a job that was started without rankcall, and samples their stacks. It only reads."""

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
from msgspec import structs

from rankcall.agent.idle_meter import IdleMeter
from rankcall.agent.monitor.redact import Redactor
from rankcall.collect.process import nccl_ras, processes
from rankcall.collect.process.stacks import spy
from rankcall.model.calls import Frame
from rankcall.model.ranks import Helper, RankView
from rankcall.model.status import SampledJob

SAMPLES_FLAG = "--print_attach_samples"  # With it, `rankcall attach` only samples this host, for another.
SAMPLES = 3
GAP = 1.0  # Seconds between two samples.
SPY_TIMEOUT = 2.0
MAX_HELPERS = 4  # Of one rank.
# The first pair that some process has counts: under `srun torchrun` the launcher has Slurm's, and the ranks torch's.
VARIABLES = (("RANK", "WORLD_SIZE"), ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"))


class _Rank(NamedTuple):
    number: int
    world: int
    pid: int
    parent: int
    environ: Mapping[str, str]
    arguments: Sequence[str]
    folder: str


def sample_jobs(below: int | None, slurm_job: str = "") -> list[SampledJob]:
    """The jobs that have ranks below a process, or else all of this user's; root's are everyone's."""
    children = processes.children_by_parent()
    pids = [below, *processes.descendants(below, children)] if below else psutil.pids()
    jobs: dict[str, list[_Rank]] = {}
    for rank in _find_ranks(pids, slurm_job):
        jobs.setdefault(_job_name(rank), []).append(rank)
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda name: _sample_job(name, jobs[name], children), jobs))


def _find_ranks(pids: Sequence[int], slurm_job: str) -> list[_Rank]:
    """The outermost Python that has a rank's variables. A shell may wrap it, and its loader workers inherit them."""
    pythons = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if os.geteuid() in (0, process.uids().real) and "python" in os.path.basename(process.exe()):
                environ, arguments = process.environ(), process.cmdline()
                is_sampler = pid == os.getpid() or SAMPLES_FLAG in arguments  # Under srun it has a task's variables.
                if not is_sampler and slurm_job in ("", environ.get("SLURM_JOB_ID")):
                    pythons.append((pid, process.ppid(), environ, arguments, process.cwd()))
    for rank, world in VARIABLES:
        found = {
            pid: _Rank(int(environ[rank]), int(environ[world]), pid, parent, environ, arguments, folder)
            for pid, parent, environ, arguments, folder in pythons
            if environ.get(rank, "").isdecimal() and environ.get(world, "").isdecimal()
        }
        if found:
            return [
                each
                for each in found.values()
                if not any(up in found and found[up].number == each.number for up in processes.ancestors(each.pid))
            ]
    return []


def _job_name(rank: _Rank) -> str:
    """It is the same on all of a job's nodes."""
    port, job = rank.environ.get("MASTER_PORT"), rank.environ.get("SLURM_JOB_ID")
    return ", ".join(filter(None, [f"world size {rank.world}", port and f"port {port}", job and f"Slurm job {job}"]))


def _sample_job(name: str, ranks: Sequence[_Rank], children: Mapping[int, Sequence[int]]) -> SampledJob:
    host, meter, redactor = socket.gethostname(), IdleMeter(), Redactor()
    pids, began = {rank.number: rank.pid for rank in ranks}, time.monotonic()
    families = {rank.pid: processes.descendants(rank.pid, children)[:MAX_HELPERS] for rank in ranks}
    before = {pid: processes.usage(pid, began) for root, family in families.items() for pid in [root, *family]}
    meter.sample(pids, began)
    with ThreadPoolExecutor(2 * len(ranks) + 1) as pool:
        ras = pool.submit(nccl_ras.complaints, set(pids.values()), ranks[0].environ)
        of_helpers = {pid: pool.submit(spy, pid, SPY_TIMEOUT) for family in families.values() for pid in family}
        samples = list(pool.map(_stacks, ranks))
        now = time.monotonic()
        meter.sample(pids, now)
        doing = {pid: processes.activity(old, new) for pid, old in before.items() if (new := processes.usage(pid, now))}
    views = []
    for rank, stacks in zip(ranks, samples, strict=True):
        helpers = [
            Helper(pid=pid, name=processes.name(pid), activity=doing[pid], stack=of_helpers[pid].result())
            for pid in families[rank.pid]
            if pid in doing
        ]
        view = RankView(
            rank=rank.number,
            host=host,
            pid=rank.pid,
            stack=stacks[-1] if stacks else (),
            still=now - began if len(stacks) > 1 and all(stack == stacks[0] for stack in stacks) else 0,
            activity=doing.get(rank.pid, "unknown"),
            helpers=helpers,
            notes=[f"NCCL's RAS reports {line}" for line in ras.result()],
        )
        redactor.hide(rank.environ, rank.arguments)
        views.append(redactor.prepare(view, with_source=True))
    has_spy = shutil.which("py-spy") is not None
    return SampledJob(name, ranks[0].world, host, ranks[0].parent, views, meter.idleness, has_spy)


def _stacks(rank: _Rank) -> list[list[Frame]]:
    """The samples that could be read. py-spy does not pause the rank, so it may catch a stack as it changes."""
    stacks = []
    for sample in range(SAMPLES):
        time.sleep(GAP if sample else 0)
        if stack := spy(rank.pid, SPY_TIMEOUT):
            stacks.append([_in_folder(frame, rank.folder) for frame in stack])
    return stacks


def _in_folder(frame: Frame, folder: str) -> Frame:
    return frame if frame.file.startswith("<") else structs.replace(frame, file=os.path.join(folder, frame.file))
