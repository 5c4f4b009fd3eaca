"""When a waiting node prints a notice: soon, again when the reason changes, and otherwise at doubling intervals."""

from msgspec import structs

from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity

FIRST_NOTICE = 3.0
SHORTEST_GAP = 5.0
FIRST_REPEAT = 30.0


class Reminders:
    def __init__(self, began: float, join_timeout: float) -> None:
        self._began, self._join_timeout = began, join_timeout
        self._said: Finding | None = None
        self._said_at = began + FIRST_NOTICE - SHORTEST_GAP
        self._repeat_after = FIRST_REPEAT

    def due(self, reason: Finding, now: float) -> Finding | None:
        """The notice to show now, if any."""
        if reason == self._said:
            if now - self._said_at < self._repeat_after:
                return None
            self._repeat_after *= 2
        elif now - self._said_at < SHORTEST_GAP and not self._is_news(reason):
            return None
        self._said, self._said_at = reason, now
        waited = (
            f"Waiting for {words.duration(now - self._began)} now, of at most {words.duration(self._join_timeout)}."
        )
        if reason.code is Code.PORT_MISMATCH:  # Two look-alike jobs may each be waiting for a late node.
            reason = structs.replace(reason, certainty=Certainty.LIKELY)
        # Nodes that start minutes apart are normal, so one that has not come yet is no warning.
        return reason.at(Severity.NOTE if reason.code is Code.NODE_MISSING else Severity.WARNING).noting(waited)

    def _is_news(self, reason: Finding) -> bool:
        return reason.code is Code.PORT_MISMATCH and not (self._said and self._said.code is reason.code)
