"""Tells the launcher's probe which call of the API this rank is in, so that a finding can name it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PROBE = "_rankcall_probe"
_announced = ContextVar("announced", default=False)


def is_watched() -> bool:
    return _PROBE in sys.modules


@contextmanager
def announce(name: str) -> Iterator[None]:
    """A context manager or decorator. Only the outermost call is named: that is the one in the user's script."""
    probe = sys.modules.get(_PROBE)
    if probe is None or _announced.get():
        yield
        return
    token = _announced.set(True)
    try:
        with probe.annotate(name):
            yield
    finally:
        _announced.reset(token)
