"""What a scheduler's variables say about this launcher's place. One file for each scheduler."""

from collections.abc import Mapping

from rankcall.config.schedulers import host_lists, indexed_job, kubeflow, mpirun, node_rank, skypilot, slurm
from rankcall.config.schedulers.allocation import Allocation

# Innermost first: mpirun or SkyPilot may run inside a Slurm job, and any of them inside a pod.
_READERS = (
    mpirun.read,
    skypilot.read,
    slurm.read,
    host_lists.read_pbs,
    host_lists.read_lsf,
    kubeflow.read,
    indexed_job.read,
    node_rank.read,
)


def find_allocation(environ: Mapping[str, str]) -> Allocation | None:
    if "TORCHELASTIC_RUN_ID" in environ or "CROSS_RANK" in environ:
        return None  # A rank started this launcher, and the scheduler's variables belong to the outer job.
    return next(filter(None, (read(environ) for read in _READERS)), None)
