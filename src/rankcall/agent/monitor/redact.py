"""Where evidence about a rank enters the agent: each frame gets its line of source, and all text is redacted.

Nothing later has to redact again, so what other nodes hear and what is recorded holds no secret of this node.
"""

import functools
import linecache
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct, structs

from rankcall.model import secrets
from rankcall.model.calls import Frame, GroupView
from rankcall.model.ranks import RankView

LONGEST_SOURCE_LINE = 200
# What the rules compare between nodes, whose secrets differ. None of it is the user's text.
_COMPARED = frozenset(["host", "op", "backend", "backends", "life", "dtype", "inside", "inputs", "outputs", "members"])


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
        return secrets.map_texts(self._with_source(view) if with_source else view, self.redact, _is_compared)

    def _with_source(self, value: Any) -> Any:
        if isinstance(value, Frame):
            line = self.redact(linecache.getline(value.file, value.line).strip())  # Before it is cut.
            return structs.replace(value, text=line[:LONGEST_SOURCE_LINE])
        if isinstance(value, Struct):
            return structs.replace(value, **{name: self._with_source(getattr(value, name)) for name in _fields(value)})
        if isinstance(value, list | tuple):
            return type(value)(map(self._with_source, value))
        return value


def _fields(struct: Struct) -> list[str]:
    return [name for name in struct.__struct_fields__ if name not in _COMPARED]


def _is_compared(struct: Struct, field: str) -> bool:
    return field in _COMPARED or (field == "name" and isinstance(struct, GroupView))
