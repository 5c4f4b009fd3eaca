"""A Kubernetes Indexed Job. It gives each pod its index and the host name `<job>-<index>`, but no count."""

import re
import socket
from collections.abc import Mapping

from rankcall.config import values
from rankcall.config.schedulers.allocation import Allocation, size_unknown
from rankcall.config.settings import derived, from_variable
from rankcall.model.setting import Setting

HOSTS_FILE = "/etc/hosts"


def read(environ: Mapping[str, str]) -> Allocation | None:
    if not (index := from_variable(environ, values.node_rank, "JOB_COMPLETION_INDEX")):
        return None
    return Allocation(
        scheduler="the Indexed Job",
        launchers=None,
        node_rank=index,
        main_address=lambda: from_variable(environ, values.address, "MASTER_ADDR") or _first_pod(environ, index.value),
        main_port=from_variable(environ, values.port, "MASTER_PORT"),
        left_out=size_unknown("the Indexed Job") if index.value else None,
    )


def _first_pod(environ: Mapping[str, str], index: int) -> Setting[str] | None:
    """For a pod with a subdomain, the kubelet writes `<host name>.<subdomain>.<namespace>.svc...` into /etc/hosts."""
    name = environ.get("HOSTNAME") or socket.gethostname()
    try:
        with open(HOSTS_FILE, errors="replace") as file:
            found = re.search(rf"\s{re.escape(name)}(\.\S+)", file.read())
    except OSError:
        return None
    if not found or not name.endswith(f"-{index}"):
        return None
    return derived(f"{name.removesuffix(str(index))}0{found[1]}", "the name of the Indexed Job's first pod")
