"""mpirun."""

from collections.abc import Mapping

from rankcall.config.schedulers.allocation import Allocation


def read(environ: Mapping[str, str]) -> Allocation | None:
    return None
