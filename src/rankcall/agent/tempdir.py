"""A temporary folder that only this user can enter, with a path short enough for Unix sockets."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

LONGEST_PARENT = 70  # With our own names, a socket's path must fit in 104 bytes (108 on Linux).


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Removed on exit, with all that is in it. Raises OSError if none can be made."""
    folder = _make()
    try:
        yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _make() -> str:
    with contextlib.suppress(OSError):
        usual = tempfile.gettempdir()
        fits = len(os.fsencode(usual)) <= LONGEST_PARENT
        return tempfile.mkdtemp(prefix="rankcall-", dir=usual if fits else "/tmp")
    return tempfile.mkdtemp(prefix="rankcall-", dir="/dev/shm")  # Writable even in a read-only container.
