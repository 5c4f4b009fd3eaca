"""The probe's end of the socket to its agent: JSON lines, and never a wait without a deadline."""

from __future__ import annotations

import _thread
import json
import select
import socket
import time

TIMEOUT = 1.0  # Seconds that a rank waits for an agent that does not read.

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class Link:
    def __init__(self, path: str) -> None:
        self.socket = socket.socket(socket.AF_UNIX)
        self.lock = _thread.allocate_lock()
        self.outbox = bytearray()
        self.open = True
        try:
            self.socket.settimeout(TIMEOUT)
            self.socket.connect(path)
            self.socket.setblocking(False)
        except OSError:
            self.close()

    def send(self, kind: str, optional: bool = False, **fields: object) -> None:
        """An `optional` message waits for nothing, and is dropped while an earlier one is still unsent."""
        if not self.open or not self.lock.acquire(timeout=TIMEOUT):
            return
        try:
            if not (optional and self.outbox):
                # Half of a surrogate pair, as in the name of a file that is not UTF-8, is not valid in JSON.
                self.outbox += _encode({"kind": kind, **fields}).encode("utf-8", "replace") + b"\n"
            self._flush(time.monotonic() + (0 if optional else TIMEOUT))
        except OSError:
            self.open = False
        finally:
            self.lock.release()

    def receive(self, seconds: float) -> int | None:
        """The number of the agent's latest request for a snapshot, if one comes in time."""
        if not self._ready(select.POLLIN, seconds):
            return None
        try:
            requests = self.socket.recv(4096).split()
        except OSError:
            requests = []
        self.open = self.open and bool(requests)
        return int(requests[-1]) if requests else None

    def close(self) -> None:
        self.open = False
        self.socket.close()

    def _flush(self, deadline: float) -> None:
        while self.outbox:
            try:
                # The script may have put SIGPIPE back to its default, which ends the process.
                del self.outbox[: self.socket.send(self.outbox, getattr(socket, "MSG_NOSIGNAL", 0))]
            except BlockingIOError:
                if not self._ready(select.POLLOUT, deadline - time.monotonic()):
                    return

    def _ready(self, event: int, seconds: float) -> bool:
        poll = select.poll()  # select() fails on a descriptor above 1023.
        poll.register(self.socket, event)
        return bool(poll.poll(max(0.0, seconds) * 1000))
