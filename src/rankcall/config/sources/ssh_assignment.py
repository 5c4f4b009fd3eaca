"""What an ssh start tells each agent, which then reads the user's own command line again."""

from collections.abc import Mapping, Sequence

import msgspec

from rankcall.config.errors import invalid
from rankcall.model.request import Host
from rankcall.model.setting import Setting

VARIABLE = "RANKCALL_ASSIGNMENT"


class Assignment(msgspec.Struct, frozen=True, kw_only=True):
    host: Host
    node_rank: int
    nodes: Setting[int]
    main_address: Setting[str]
    main_port: Setting[int]
    config: tuple[str, str] | None = None
    said: Sequence[str] = ()  # The warnings that the starting command has shown already, by summary.

    def as_variable(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}


def prints_results(environ: Mapping[str, str]) -> bool:
    """Hosts that were started over ssh share one screen and have the same results, so only the first prints them."""
    assignment = find_assignment(environ)
    return assignment is None or assignment.node_rank == 0


def find_assignment(environ: Mapping[str, str]) -> Assignment | None:
    try:
        return msgspec.json.decode(environ[VARIABLE], type=Assignment) if environ.get(VARIABLE) else None
    except msgspec.DecodeError as error:
        fix = "Install the same version of rankcall on every host, and do not set this variable yourself."
        raise invalid(f"variable {VARIABLE} cannot be read: {error}", fix) from None
