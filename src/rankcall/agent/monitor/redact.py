"""Where evidence about a rank enters the agent: each frame gets its line of source, and all text is redacted.

Nothing later has to redact again, so what other nodes hear and what is recorded holds no secret of this node.
"""

import functools
import linecache
import sys
from collections.abc import Mapping, Sequence

from msgspec import Struct

from rankcall.model import calls, secrets
from rankcall.model.calls import GroupView
from rankcall.model.ranks import RankView

LONGEST_SOURCE_LINE = 200
# What the rules compare between nodes, whose secrets differ. None of it is the user's text.
_COMPARED = frozenset(
    ["host", "op", "backend", "backends", "life", "dtype", "inside", "inputs", "outputs", "members", "order", "forms"]
)


class Redactor:
    def __init__(self) -> None:
        self._secrets: frozenset[str] = frozenset()  # Replaced and never changed: `prepare` runs on another thread.
        self._redact = functools.lru_cache(maxsize=4096)(secrets.hide)
        self.hide({}, sys.argv)  # The launcher's command line holds the script's.

    def hide(self, environ: Mapping[str, str], arguments: Sequence[str] = ()) -> None:
        """From now on, hides the secrets of this environment and command line too."""
        self._secrets |= secrets.secrets_of({**environ, **secrets.secret_arguments(arguments)})

    def redact(self, text: str) -> str:
        return self._redact(text, self._secrets)

    def prepare(self, view: RankView, with_source: bool) -> RankView:
        return secrets.map_texts(
            calls.with_source(view, self._source) if with_source else view, self.redact, _is_compared
        )

    def _source(self, file: str, line: int) -> str:
        return self.redact(linecache.getline(file, line).strip())[:LONGEST_SOURCE_LINE]  # Redacted before it is cut.


def _is_compared(struct: Struct, field: str) -> bool:
    return field in _COMPARED or (field == "name" and isinstance(struct, GroupView))
