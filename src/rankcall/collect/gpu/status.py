"""Reads the GPUs' status while a job runs, through a child process, since a faulty driver can block its caller."""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Mapping

import msgspec

from rankcall.model.gpus import GpuReading

PROGRAM = os.path.join(os.path.dirname(__file__), "nvml_status.py")


class GpuReader:
    """There is only ever one child, so a driver that hangs does not collect blocked processes."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            [sys.executable, PROGRAM],
            bufsize=0,
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.DEVNULL,
            env=environ,
            start_new_session=True,
        )
        self._received = b""
        self.asked_at: float | None = None  # Of the question that is still unanswered.

    def read(self, timeout: float) -> list[GpuReading] | None:
        """None if the driver has not answered in time, or the child has ended. A late answer goes to the next call."""
        assert self._child.stdin and self._child.stdout
        deadline = time.monotonic() + timeout
        try:
            if self.asked_at is None:
                self._child.stdin.write(b"\n")
                self.asked_at = time.monotonic()
            waiting = select.poll()
            waiting.register(self._child.stdout, select.POLLIN)
            while not self._received.endswith(b"\n"):
                if not waiting.poll(max(0, deadline - time.monotonic()) * 1000):
                    return None
                if not (chunk := self._child.stdout.read(1 << 16)):
                    raise BrokenPipeError
                self._received += chunk
            return self._take_answer()
        except (OSError, msgspec.DecodeError):
            self.asked_at = None
            return None

    def _take_answer(self) -> list[GpuReading]:
        answer, self._received, self.asked_at = self._received, b"", None
        return msgspec.json.decode(answer, type=list[GpuReading])

    def close(self) -> None:
        self._child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # No signal reaches a process that is stuck in a driver.
            self._child.wait(0.2)
