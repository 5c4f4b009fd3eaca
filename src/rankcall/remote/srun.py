"""From a bare batch script: becomes `srun`, which runs the same command once on each node."""

import os
from collections.abc import Mapping, Sequence
from typing import NoReturn

from rankcall.config.errors import invalid
from rankcall.model.request import Request, UnderSrun
from rankcall.remote.command import move_secrets_to_variables, rankcall_command

# sbatch hands these on as srun's defaults. They would cut a node's one agent down to the share of one task.
_PER_TASK = (
    "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_GPUS_PER_TASK",
    "SLURM_TRES_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND",
)  # fmt: skip


def become_srun(request: Request, start: UnderSrun, arguments: Sequence[str], environ: Mapping[str, str]) -> NoReturn:
    arguments, secrets = move_secrets_to_variables(request, arguments)
    kept = {name: value for name, value in environ.items() if not name.startswith(_PER_TASK)} | secrets
    try:
        os.execvpe("srun", ["srun", *start.options, *rankcall_command(arguments)], kept)
    except OSError as error:
        raise invalid(
            f"this Slurm job has several nodes, but srun cannot be run here: {error.strerror}",
            "In a container, put srun in front of the container's command. To stay on this node, pass --nnodes 1.",
        ) from None
