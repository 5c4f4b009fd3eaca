"""Kubeflow's PyTorchJob. Its RANK is the pod's index, and its WORLD_SIZE counted pods until it gained PET_NNODES."""

from collections.abc import Mapping

from rankcall.config import values
from rankcall.config.schedulers.allocation import Allocation
from rankcall.config.settings import from_variable


def is_elastic(environ: Mapping[str, str]) -> bool:
    """An elastic policy describes the job in torchrun's variables alone, with no node rank."""
    return bool(environ.get("PET_NNODES") and environ.get("PET_RDZV_ENDPOINT"))


def read(environ: Mapping[str, str]) -> Allocation | None:
    older = all(environ.get(name) for name in ("KUBERNETES_SERVICE_HOST", "MASTER_ADDR", "RANK", "WORLD_SIZE"))
    if is_elastic(environ) or "LOCAL_RANK" in environ or not (older or environ.get("PET_NNODES", "").isdecimal()):
        return None
    # `auto` is the operator's default, and on a pod without GPUs would mean a rank for each CPU of the machine.
    ranks = environ.get("PET_NPROC_PER_NODE", "").isdecimal()
    return Allocation(
        scheduler="the PyTorchJob",
        launchers=from_variable(environ, values.node_count, "PET_NNODES", "WORLD_SIZE"),
        node_rank=from_variable(environ, values.node_rank, "PET_NODE_RANK", "RANK"),
        main_address=lambda: from_variable(environ, values.address, "PET_MASTER_ADDR", "MASTER_ADDR"),
        main_port=from_variable(environ, values.port, "PET_MASTER_PORT", "MASTER_PORT"),
        ranks=from_variable(environ, values.rank_count, "PET_NPROC_PER_NODE") if ranks else None,
    )
