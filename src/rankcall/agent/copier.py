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
# Waits until the pipe on its standard error closes, and then appends its input to a file. It must outlast the signals
# that a scheduler sends to every process of a job.
_STANDBY = "trap '' HUP INT QUIT TERM USR1 USR2; read _ <&2; exec cat >>\"$0\" 2>/dev/null"


class Copier:
    """Gives `write`, on a thread, all that is written to `sink`. The caller closes `sink` once the child has it."""

    def __init__(self, write: Callable[[bytes], None], log: os.PathLike[str]) -> None:
        """`log` gets what is written after we have gone, as by a rank that is saving or by a background upload."""
        self._source, self.sink = os.pipe()
        self._write, self._deadline = write, float("inf")
        self._standby: subprocess.Popen[bytes] | None = None
        lifeline, self._lifeline = os.pipe()
        with contextlib.suppress(OSError):  # An image may have no shell.
            self._standby = subprocess.Popen(
                ["/bin/sh", "-c", _STANDBY, log],
                stdin=self._source,
                stdout=subprocess.DEVNULL,
                stderr=lifeline,
                start_new_session=True,
            )
        os.close(lifeline)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def child_ended(self) -> None:
        self._deadline = time.monotonic() + LAST_WRITES

    def join(self, timeout: float | None) -> None:
        self._thread.join(timeout)

    def _run(self) -> None:
        if self._copy_to_the_end() and self._standby:
            self._standby.kill()
            self._standby.wait()
        os.close(self._source)
        os.close(self._lifeline)

    def _copy_to_the_end(self) -> bool:
        """False if some process still holds the pipe open at the deadline."""
        readable, is_last = select.poll(), False
        readable.register(self._source, select.POLLIN)
        while not is_last:
            is_last = time.monotonic() > self._deadline  # One more read empties the pipe.
            if not readable.poll(POLL * 1000):
                continue
            if not (chunk := os.read(self._source, CHUNK)):
                return True
            if not chunk.endswith(b"\n") and readable.poll(REST_OF_LINE * 1000):
                chunk += os.read(self._source, CHUNK)
            self._write(chunk)
        return any(events == select.POLLHUP for _, events in readable.poll(0))
