"""Readies a RankView for the wire: each frame gets its line of source, and all text is redacted."""

import functools
import linecache
from collections.abc import Mapping
from typing import Any

import msgspec

from rankcall.model import secrets
from rankcall.model.ranks import RankView

LONGEST_SOURCE_LINE = 200
# What the rules compare between nodes, whose secrets differ. None of it is the user's text.
_COMPARED = frozenset(["host", "op", "backend", "backends", "life", "dtype", "activity", "inside", "inputs", "outputs"])


class Redactor:
    def __init__(self) -> None:
        self.hidden: dict[str, str] = {}
        self.redact = functools.lru_cache(maxsize=4096)(lambda text: secrets.redact(text, self.hidden))

    def hide(self, environ: Mapping[str, str]) -> None:
        known = set(self.hidden.values())
        for name, value in environ.items():
            if value not in known and secrets.is_secret(name):
                self.hidden[f"{len(self.hidden)}_{name}"] = value  # One name may have a value for each rank.
                self.redact.cache_clear()

    def prepare(self, view: RankView, with_source: bool) -> RankView:
        return msgspec.convert(self._walk(msgspec.to_builtins(view), with_source), RankView)

    def _walk(self, value: Any, with_source: bool) -> Any:
        if isinstance(value, str):
            return self.redact(value)
        if isinstance(value, list | tuple):
            return [self._walk(item, with_source) for item in value]
        if not isinstance(value, dict):
            return value
        if with_source and "line" in value:
            value["text"] = self.redact(linecache.getline(value["file"], value["line"]).strip())[:LONGEST_SOURCE_LINE]
        kept = _COMPARED | {"name"} if "backend" in value else _COMPARED
        return {key: item if key in kept else self._walk(item, with_source) for key, item in value.items()}
