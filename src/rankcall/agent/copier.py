"""A pipe for a child's output that never breaks: not when its reader's screen closes, nor when the reader exits."""

import contextlib
import os
import select
import subprocess
import threading
import time
from collections.abc import Callable

REST_OF_LINE = 0.05  # An unbuffered print writes its newline apart; a prompt has none coming.
LAST_WRITES = 1.0  # Once the child has ended, how long its own children's output still goes to `write`.
POLL = 0.25
CHUNK = 1 << 16


class Copier:
    """Gives `write`, on a thread, all that is written to `sink`. The caller closes `sink` once the child has it."""

    def __init__(self, write: Callable[[bytes], None], log: os.PathLike[str]) -> None:
        """`log` gets what a process that outlives us, such as a background upload, goes on to write."""
        self._source, self.sink = os.pipe()
        self._write, self._log = write, log
        self._deadline = float("inf")
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def child_ended(self) -> None:
        self._deadline = time.monotonic() + LAST_WRITES

    def join(self, timeout: float | None) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        readable, is_last = select.poll(), False
        readable.register(self._source, select.POLLIN)
        with open(self._source, "rb", buffering=0) as source:
            while not is_last:
                is_last = time.monotonic() > self._deadline  # One more read empties the pipe.
                if not readable.poll(POLL * 1000):
                    continue
                if not (chunk := source.read(CHUNK)):
                    return
                if not chunk.endswith(b"\n") and readable.poll(REST_OF_LINE * 1000):
                    chunk += source.read(CHUNK)
                self._write(chunk)
            with contextlib.suppress(OSError), open(self._log, "ab") as log:
                subprocess.Popen(["cat"], stdin=source, stdout=log, stderr=subprocess.DEVNULL, start_new_session=True)
