"""Slurm, inside a step of srun or in a bare batch script."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice, product

from rankcall.config import values
from rankcall.config.errors import ignored
from rankcall.config.schedulers.allocation import Allocation
from rankcall.config.settings import from_variable
from rankcall.config.sources import terminal
from rankcall.model.finding import Finding
from rankcall.model.request import Share, UnderSrun
from rankcall.model.setting import Origin, Setting

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch, extern and interactive steps from here up.
_LONGEST_NAME = 253  # As in DNS.
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")
_PATTERN = re.compile(r"(?:[\w.-]|\[[\d,-]+\])+")


def read(environ: Mapping[str, str]) -> Allocation | None:
    if not (job := environ.get("SLURM_JOB_ID") or environ.get("SLURM_JOBID")):
        return None
    step = environ.get("SLURM_STEP_ID", "0")
    in_step = "SLURM_STEP_NODELIST" in environ and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    if in_step and not _is_typed_in_a_shell(environ) and not _is_in_batch_script(environ):
        return _step(environ, f"{job}.{step}")
    return Allocation(
        scheduler="Slurm",
        launchers=_count(environ, "SLURM_JOB_NODELIST", "SLURM_JOB_NUM_NODES", "SLURM_NNODES"),
        node_rank=None,
        main_address=lambda: first_of_job(environ),
        job_id=Setting(job, Origin("scheduler", "SLURM_JOB_ID")),
        start=lambda nodes: _srun(environ, nodes),
        starter="srun",
        left_out=_other_components(environ),
    )


def _is_typed_in_a_shell(environ: Mapping[str, str]) -> bool:
    """Under `srun --pty bash`, a typed command runs in the first task only.

    The steps that it starts inherit SLURM_PTY_PORT, but not the terminal.
    """
    is_the_task = environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in environ and not is_the_task and terminal.foreground_group() is not None


def _is_in_batch_script(environ: Mapping[str, str]) -> bool:
    """A job that was submitted from a step inherits that step's variables. slurmd runs a copy of its script."""
    try:
        with open(f"/proc/{environ.get('SLURM_TASK_PID')}/cmdline", "rb") as command:
            return b"/slurm_script\0" in command.read()
    except OSError:
        return False


def _step(environ: Mapping[str, str], job_id: str) -> Allocation:
    hosts = _count(environ, "SLURM_STEP_NODELIST", "SLURM_STEP_NUM_NODES")
    host_rank = from_variable(environ, values.node_rank, "SLURM_NODEID") or Setting(0)
    tasks = from_variable(environ, values.node_count, "SLURM_STEP_NUM_TASKS")
    share = None
    if hosts and tasks and tasks.value > hosts.value:
        index = from_variable(environ, values.node_rank, "SLURM_LOCALID") or Setting(0)
        here = from_variable(environ, lambda text: _tasks_on(host_rank.value, text), "SLURM_STEP_TASKS_PER_NODE")
        share = Share(index.value, here.value if here else tasks.value // hosts.value)
    return Allocation(
        scheduler="Slurm",
        launchers=tasks if share else hosts,
        node_rank=from_variable(environ, values.node_rank, "SLURM_PROCID") if share else host_rank,
        main_address=lambda: _main_address(environ, "SLURM_STEP_NODELIST"),
        main_port=from_variable(environ, values.port, "MASTER_PORT"),
        job_id=Setting(job_id, Origin("scheduler", "SLURM_JOB_ID")),
        hosts=hosts if share else None,
        host_rank=host_rank,
        share=share,
    )


def _srun(environ: Mapping[str, str], nodes: int) -> UnderSrun:
    """One agent on each node, with all that the job holds there, whatever tasks the batch script asked for."""
    options = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL"]
    # --kill-on-bad-exit would end the other agents before they have said why the job failed.
    options += ["--kill-on-bad-exit=0", "--wait=0", "--whole", *_gpu_options(environ, nodes)]
    return UnderSrun([*options, "--overlap"] if "SLURM_PTY_PORT" in environ else options)


def _gpu_options(environ: Mapping[str, str], nodes: int) -> list[str]:
    """A step that asks for no GPUs inherits the job's --gpus-per-task, so our one task asks for those of all tasks."""
    requests = environ.get("SLURM_GPUS_PER_TASK", "").split(",")  # Each is `COUNT` or `TYPE:COUNT`.
    if requests == [""]:  # Slurm 23.11 and later also take --tres-per-task=gres/gpu:COUNT.
        requests = [part for part in environ.get("SLURM_TRES_PER_TASK", "").split(",") if re.match(r"gres.gpu\b", part)]
    each = sum(int(found[1]) for request in requests if (found := re.search(r"(?:^|[:=])(\d{1,4})$", request)))
    tasks = from_variable(environ, _task_counts, "SLURM_TASKS_PER_NODE")
    if not each or not tasks or environ.get("SLURM_GPUS") or environ.get("SLURM_GPUS_PER_NODE"):
        return []
    gpus = [count * each for count in tasks.value[:nodes]]
    return [f"--gpus-per-node={gpus[0]}" if len(set(gpus)) == 1 else f"--gpus={sum(gpus)}"]


def _other_components(environ: Mapping[str, str]) -> Finding | None:
    if environ.get("SLURM_HET_SIZE", "1") == "1":
        return None
    summary = "this is a heterogeneous Slurm job, and rankcall uses only the nodes of its first component"
    return ignored(
        summary, "To use the others, start rankcall on each node with --nnodes, --node_rank and --master_addr."
    )


def _count(environ: Mapping[str, str], node_list: str, *counts: str) -> Setting[int] | None:
    stated = from_variable(environ, values.node_count, *counts)
    return stated or from_variable(environ, lambda text: len(expand(text)), node_list)


def first_of_job(environ: Mapping[str, str]) -> Setting[str] | None:
    return _main_address(environ, "SLURM_JOB_NODELIST")


def _main_address(environ: Mapping[str, str], node_list: str) -> Setting[str] | None:
    return from_variable(environ, lambda text: expand(text)[0], node_list)


def _task_counts(text: str) -> list[int]:
    """The tasks on each node, from a list such as `2(x3),1`."""
    runs = re.findall(r"(\d{1,9})(?:\(x(\d{1,9})\))?", text)
    counts = (int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1)))
    if not (found := list(islice(counts, values.MAX_NODES))):
        raise values.BadValue("is not a list of task counts", "Leave Slurm's variables as srun sets them.")
    return found


def _tasks_on(node: int, text: str) -> int:
    if node >= len(counts := _task_counts(text)):
        raise values.BadValue("does not cover this node", "Leave Slurm's variables as srun sets them.")
    return counts[node]


def expand(node_list: str) -> list[str]:
    """The names in a compressed list such as `login,n[01-03,07]` or `r[1-2]n[1-4]`."""
    patterns = _PATTERN.findall(node_list) if len(node_list) <= 2**20 and _is_balanced(node_list) else []
    if not patterns or ",".join(patterns) != node_list:
        raise _bad("is not a list of nodes")
    names: list[str] = []
    for pattern in patterns:
        # Splitting at the brackets leaves plain text at the even places and ranges at the odd ones.
        parts, size = [], 1
        for place, part in enumerate(re.split(r"[][]", pattern)):
            parts.append(list(_numbers(part)) if place % 2 else [part])
            size *= len(parts[-1])
            if len(names) + size > values.MAX_NODES or len(parts) > 32:
                raise _bad(f"names more than the limit of {values.MAX_NODES:,} nodes")
        if sum(max(map(len, part)) for part in parts) > _LONGEST_NAME:
            raise _bad(f"holds a name of more than {_LONGEST_NAME} characters")
        names += map("".join, product(*parts))
    return names


def _is_balanced(text: str) -> bool:
    return re.fullmatch(r"(?:\[\])*", re.sub(r"[^][]", "", text)) is not None


def _numbers(ranges: str) -> Iterator[str]:
    total = 0
    for written in ranges.split(","):
        if not (found := _RANGE.fullmatch(written)) or int(found[2] or found[1]) < int(found[1]):
            raise _bad("is not a list of nodes")
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1)
        if (total := total + len(numbers)) > values.MAX_NODES:
            raise _bad(f"names more than the limit of {values.MAX_NODES:,} nodes")
        yield from (str(number).zfill(len(found[1])) for number in numbers)


def _bad(problem: str) -> values.BadValue:
    return values.BadValue(problem, "Leave Slurm's variables as srun and sbatch set them, such as n[01-03,07].")
