"""mpirun: Open MPI, MVAPICH, the Hydra of MPICH and Intel MPI, and PALS. None names rank 0's host in a variable."""

import os
import sys
from collections.abc import Mapping

from rankcall.config import values
from rankcall.config.schedulers import host_lists, slurm
from rankcall.config.schedulers.allocation import Allocation
from rankcall.config.settings import derived, from_variable
from rankcall.model.request import Share
from rankcall.model.setting import Setting

PMIX_TIMEOUT = 10
# Rank, size, local rank and local size.
_NAMES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)


def read(environ: Mapping[str, str]) -> Allocation | None:
    for rank_name, size_name, index_name, here_name in _NAMES:
        rank = from_variable(environ, values.node_rank, rank_name)
        size = from_variable(environ, values.node_count, size_name)
        index = from_variable(environ, values.node_rank, index_name)
        here = from_variable(environ, values.node_count, here_name)
        if rank and size and index and here:
            return _allocation(environ, rank, size, Share(index.value, here.value))
    return _under_pals(environ)


def _under_pals(environ: Mapping[str, str]) -> Allocation | None:
    """HPE Cray's mpiexec. It gives the number of processes only with PMI."""
    rank = from_variable(environ, values.node_rank, "PALS_RANKID")
    index = from_variable(environ, values.node_rank, "PALS_LOCAL_RANKID")
    here = from_variable(environ, values.node_count, "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE")
    if not (rank and index and here):
        return None
    size = from_variable(environ, values.node_count, "PMI_SIZE", "PALS_WORLD_SIZE")
    if not size and here.value == 1 and (job := host_lists.read_pbs(environ)):
        return host_lists.as_task(job, rank)  # It may be one of several jobs, each on a host of its own.
    if not size and (hosts := host_lists.hosts_of_job(environ)):
        size = derived(len(hosts.value) * here.value, f"{here.origin} on each host of {hosts.origin}")
    return _allocation(environ, rank, size, Share(index.value, here.value)) if size else None


def _allocation(environ: Mapping[str, str], rank: Setting[int], size: Setting[int], share: Share) -> Allocation:
    def main_address() -> Setting[str] | None:
        if stated := from_variable(environ, values.address, "MASTER_ADDR"):
            return stated
        if share.count == size.value:
            return derived("127.0.0.1", "all of mpirun's processes are on this host")
        return _ask_pmix(environ) or slurm.first_of_job(environ) or host_lists.first_of_job(environ)

    return Allocation(
        scheduler="mpirun",
        is_mpi=True,
        launchers=size,
        node_rank=rank,
        main_address=main_address,
        main_port=from_variable(environ, values.port, "MASTER_PORT"),
        job_id=from_variable(environ, values.text, "PMIX_NAMESPACE"),
        hosts=derived(size.value // share.count, "mpirun's hosts") if share.count > 1 else None,
        host_rank=derived(rank.value // share.count, "mpirun's order of hosts"),
        share=share if share.count > 1 else None,
    )


def _ask_pmix(environ: Mapping[str, str]) -> Setting[str] | None:
    """In a child, since the library may be of another version than mpirun's, and crash."""
    import subprocess

    if "PMIX_NAMESPACE" not in environ:
        return None
    command = [sys.executable, "-I", "-S", os.path.join(os.path.dirname(__file__), "pmix.py")]
    try:
        answer = subprocess.run(
            command, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PMIX_TIMEOUT
        )
        host = values.address(answer.stdout)
    except (OSError, subprocess.TimeoutExpired, values.BadValue):
        return None
    return derived(host, "the host of mpirun's rank 0") if host else None
