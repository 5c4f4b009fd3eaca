"""What the coordinator's state machines ask their driver to do."""

from typing import NamedTuple

from rankcall.wire.messages import Message

EVERYONE = None
MAIN = 0  # The main node's own agent: its link number in the roll call, and its node rank after.


class Send(NamedTuple):
    to: int | None
    message: Message | None  # None closes the link.
