"""Platforms that run one command on each node, and describe the job in NODE_RANK, MASTER_ADDR and a size."""

from collections.abc import Mapping

from rankcall.config import values
from rankcall.config.schedulers.allocation import Allocation, size_unknown
from rankcall.config.settings import derived, from_variable


def read(environ: Mapping[str, str]) -> Allocation | None:
    # With LOCAL_RANK, the platform or a script has started one process for each GPU.
    if "LOCAL_RANK" in environ or not environ.get("MASTER_ADDR") or not environ.get("NODE_RANK", "").isdecimal():
        return None
    nodes = from_variable(environ, values.node_count, "NNODES", "NUM_NODES", "NODE_COUNT")
    world = from_variable(environ, values.count, "WORLD_SIZE")
    local = from_variable(environ, values.rank_count, "LOCAL_WORLD_SIZE")
    if not nodes and world and local and world.value % local.value == 0:
        nodes = derived(world.value // local.value, "WORLD_SIZE divided by LOCAL_WORLD_SIZE")
    return Allocation(
        scheduler="the platform",
        launchers=nodes,
        node_rank=from_variable(environ, values.node_rank, "NODE_RANK"),
        main_address=lambda: from_variable(environ, values.address, "MASTER_ADDR"),
        main_port=from_variable(environ, values.port, "MASTER_PORT"),
        nodes_or_ranks=None if nodes else world,
        left_out=None if nodes or world or environ["NODE_RANK"] == "0" else size_unknown("variable NODE_RANK"),
    )
