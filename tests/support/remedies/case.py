"""A fault, and the ways in which a remedy changes a job: its script, its variables or its files."""

import os
import subprocess
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch_releases

from rankcall.diagnose.remedies import Remedy


@dataclass
class Job:
    folder: Path
    script: str
    env: dict[str, str]
    world: int = 2


Change = Callable[[Job], None]


@dataclass
class Case:
    remedy: Remedy
    script: str  # It has the names of prelude.py, and must come to `train` or `training` on every rank.
    fixes: Mapping[str, Change]  # By the remedy's own words for each. Each is applied alone to the failed job.
    name: str = ""  # Tells apart the cases of one remedy.
    code: str = "rank-crashed"  # Of a live job.
    says: str = ""  # What the evidence must name.
    before: Sequence[Change] = ()
    resumed_on: int = 0  # The job first trains on two ranks, and then fails on this many.
    joined: bool = True  # The default group is made before the script.
    # `fork` is fastest. `rankcall` starts new interpreters. `torchrun` leaves only a log, for `rankcall explain`.
    start: Literal["fork", "rankcall", "torchrun"] = "fork"
    imports: tuple[str, ...] = ()  # Slow modules, for `fork`.
    policy: Mapping[str, float] = field(default_factory=dict)  # For the run that fails.
    marks: Sequence = ()


def edit(*texts):
    """Takes pairs of the old text and the new. The further lines of a new text get the old one's indentation."""

    def change(job):
        for old, new in zip(texts[::2], texts[1::2], strict=True):
            assert job.script.count(old) == 1, f"the script has {old!r} {job.script.count(old)} times"
            start = job.script.partition(old)[0].rpartition("\n")[2]
            indent = start[: len(start) - len(start.lstrip())]
            job.script = job.script.replace(old, new.replace("\n", "\n" + indent))

    return change


def variables(**values):
    """`{folder}` stands for the job's folder."""
    return lambda job: job.env.update({name: value.format(folder=job.folder) for name, value in values.items()})


def on_torch(release):
    return lambda job: job.env.update(RANKCALL_PYTHON=str(torch_releases.environment(release, torch_releases.CACHE)[0]))


def ranks(count):
    return lambda job: setattr(job, "world", count)


def write(name, text=""):
    def change(job):
        (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / name).write_text(textwrap.dedent(text))

    return change


def shell(command):
    return lambda job: subprocess.run(command, shell=True, cwd=job.folder, env=os.environ | job.env, check=True)


def together(*changes):
    def change(job):
        for each in changes:
            each(job)

    return change
