"""SkyPilot, which runs a task's `run` commands on each of its nodes."""

from collections.abc import Mapping

from rankcall.config import values
from rankcall.config.schedulers.allocation import Allocation
from rankcall.config.settings import from_variable


def read(environ: Mapping[str, str]) -> Allocation | None:
    node_rank = from_variable(environ, values.node_rank, "SKYPILOT_NODE_RANK")
    addresses = from_variable(environ, str.split, "SKYPILOT_NODE_IPS")  # One on each line, by node rank.
    if not (node_rank and addresses and addresses.value):
        return None
    return Allocation(
        scheduler="SkyPilot",
        launchers=from_variable(environ, lambda text: len(text.split()), "SKYPILOT_NODE_IPS"),
        node_rank=node_rank,
        main_address=lambda: from_variable(environ, lambda text: values.address(text.split()[0]), "SKYPILOT_NODE_IPS"),
        main_port=from_variable(environ, values.port, "MASTER_PORT"),
        job_id=from_variable(environ, values.text, "SKYPILOT_TASK_ID"),
    )
