"""How preflight and `rankcall test` exchange data with the other nodes, through the main node."""

from collections.abc import Callable, Mapping
from typing import Protocol, TypeVar

from msgspec import Struct

from rankcall.model.finding import Check, Finding
from rankcall.model.plan import Plan

Entry = TypeVar("Entry", bound=Struct)
Answer = TypeVar("Answer", bound=Struct)


class Exchange(Protocol):
    """Every node runs the same code, and so calls `round` the same number of times."""

    @property
    def plan(self) -> Plan: ...

    @property
    def node(self) -> int:
        """This node's rank."""

    @property
    def main_address(self) -> str:
        """The address at which this node reached the main node."""

    async def round(
        self,
        entry: Entry,
        settle: Callable[[Mapping[int, Entry]], Mapping[int, Answer]],
        answer: type[Answer],
        timeout: float,
    ) -> Answer | None:
        """Hands `entry` to the main node and returns this node's answer, or None if there is none in time.

        Only the main node calls `settle`, with the entries by node rank that came within `timeout` seconds.
        Answers must not grow with the job, or its traffic would grow with the square of the nodes.
        """

    def publish(self, *findings: Finding) -> None:
        """Shows and records warnings and notes on every node."""

    def tabulate(self, *checks: Check) -> None:
        """Adds rows to this node's report."""
