"""What a scheduler's variables say about this launcher's place. One file for each scheduler."""

from collections.abc import Mapping

from rankcall.config.schedulers import indexed_job, kubeflow, mpirun, slurm
from rankcall.config.schedulers.allocation import Allocation

# Innermost first: mpirun may run inside a Slurm job, and either inside a pod.
_READERS = (mpirun.read, slurm.read, kubeflow.read, indexed_job.read)


def find_allocation(environ: Mapping[str, str]) -> Allocation | None:
    if "TORCHELASTIC_RUN_ID" in environ or "CROSS_RANK" in environ:
        return None  # A rank started this launcher, and the scheduler's variables belong to the outer job.
    return next(filter(None, (read(environ) for read in _READERS)), None)
