"""What the nodes have agreed on. A Plan holds numbers, names and addresses: never commands or paths."""

from collections.abc import Sequence

from msgspec import Struct

from rankcall.model.request import Policy


class Member(Struct, frozen=True):
    host: str
    first_rank: int
    count: int
    address: str = ""  # Where the coordinator saw it dial from; empty for the main node.

    @property
    def ranks(self) -> range:
        return range(self.first_rank, self.first_rank + self.count)


class Plan(Struct, frozen=True, kw_only=True):
    run_id: str
    members: Sequence[Member]  # By node rank; 0 is the main node.
    main_port: int
    control_port: int = 0  # Where a node dials again after losing its link.
    policy: Policy = Policy()

    @property
    def world(self) -> int:
        return self.members[-1].ranks.stop


class Seat(Struct, frozen=True, kw_only=True):
    """One rank's place in one attempt."""

    node: int
    local_rank: int
    main_address: str  # How this node reaches the store.
    attempt: int = 0
    error_file: str = ""  # Where torchelastic's @record writes.
