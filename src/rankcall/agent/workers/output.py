"""Where a rank's output goes: straight to the launcher's own streams, unless logs were asked for."""

import contextlib
import os
import re
import select
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rankcall.model.request import Logs, Stream
from rankcall.wire.descriptors import write_all

DESCRIPTORS: dict[Stream, int] = {"stdout": 1, "stderr": 2}
REST_OF_LINE = 0.05  # An unbuffered print writes its newline apart; a prompt has none coming.
_LINE_START = re.compile(rb"(\r\n|\n|\r)(?=[^\r\n])")


class Output:
    """The logs of one attempt, in the layout of the original launcher."""

    def __init__(self, logs: Logs, folder: Path, attempt: int) -> None:
        self._logs, self._folder, self._attempt = logs, folder, attempt
        self._stamp = time.strftime("%Y%m%d%H%M%S")
        self._copiers: list[threading.Thread] = []

    @contextlib.contextmanager
    def streams(self, local_rank: int, rank: int) -> Iterator[dict[Stream, int]]:
        """Descriptors for the streams that the rank does not inherit. Raises OSError if a log cannot be made."""
        logs, chosen = self._logs, {}
        shown = logs.shown is None or local_rank in logs.shown
        with contextlib.ExitStack() as ours:
            for stream, screen in DESCRIPTORS.items():
                teed = stream in logs.teed.get(local_rank, ())
                if teed or stream in logs.redirected.get(local_rank, ()):
                    log = self._open(local_rank, rank, stream)
                    chosen[stream] = self._tee(log, screen, f"[{logs.role}{local_rank}]:") if teed and shown else log
                    ours.callback(os.close, chosen[stream])
                elif not shown:
                    chosen[stream] = subprocess.DEVNULL
            yield chosen

    def drain(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for copier in self._copiers:
            copier.join(max(0, deadline - time.monotonic()))

    def _open(self, local_rank: int, rank: int, stream: Stream) -> int:
        if self._logs.layout == "deepspeed":
            path = self._folder / f"{self._stamp}_rank{rank}.log"
        else:
            path = self._folder / f"attempt_{self._attempt}" / str(local_rank) / f"{stream}.log"
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)

    def _tee(self, log: int, screen: int, label: str) -> int:
        source, sink = os.pipe()
        copier = threading.Thread(target=_copy, args=(source, log, screen, os.fsencode(label)), daemon=True)
        copier.start()
        self._copiers.append(copier)
        return sink


def _copy(source: int, log: int, screen: int, label: bytes) -> None:
    """A full disk or a closed screen loses that copy, and never reaches the rank."""
    previous = b"\n"
    more = select.poll()
    more.register(source, select.POLLIN)
    while chunk := os.read(source, 1 << 16):
        if not chunk.endswith(b"\n") and more.poll(REST_OF_LINE * 1000):
            chunk += os.read(source, 1 << 16)
        labelled = _LINE_START.sub(lambda match: match[1] + label, previous + chunk)[1:]
        previous = chunk[-1:]
        for target, data in ((log, chunk), (screen, labelled)):
            with contextlib.suppress(OSError):
                write_all(target, data)
    os.close(source)
    os.close(log)
