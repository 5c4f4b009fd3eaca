"""Where a rank's output goes: straight to the launcher's own streams, unless logs were asked for."""

import contextlib
import os
import re
import socket
import subprocess
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from string import Template

from rankcall.agent.copier import Copier
from rankcall.model.request import Logs, Stream
from rankcall.wire.descriptors import write_or_drop

DESCRIPTORS: dict[Stream, int] = {"stdout": 1, "stderr": 2}
_LINE_START = re.compile(rb"(\r\n|\n|\r)(?=[^\r\n])")


class Output:
    """The logs of one attempt, in the layout of the original launcher."""

    def __init__(self, logs: Logs, folder: Path, attempt: int) -> None:
        self._logs, self._folder, self._attempt = logs, folder, attempt
        self._stamp = time.strftime("%Y%m%d%H%M%S")
        self._copiers: list[Copier] = []

    @contextlib.contextmanager
    def streams(self, local_rank: int, rank: int) -> Iterator[dict[Stream, int]]:
        """Descriptors for the streams that the rank does not inherit. Raises OSError if a log cannot be made."""
        logs, chosen = self._logs, {}
        shown = logs.shown is None or local_rank in logs.shown
        with contextlib.ExitStack() as ours:
            for stream, screen in DESCRIPTORS.items():
                teed = stream in logs.teed.get(local_rank, ())
                if teed or stream in logs.redirected.get(local_rank, ()):
                    path = self._log_path(local_rank, rank, stream)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    if teed and shown:
                        self._copiers.append(Copier(_Tee(path, screen, self._prefix(local_rank, rank)), path))
                    chosen[stream] = self._copiers[-1].sink if teed and shown else _open_log(path)
                    ours.callback(os.close, chosen[stream])
                elif not shown:
                    chosen[stream] = subprocess.DEVNULL
            yield chosen

    def error_file(self, local_rank: int) -> Path | None:
        """Under --log_dir, torchrun keeps what `@record` writes beside the rank's logs."""
        if self._logs.folder is None or self._logs.layout != "torchrun":
            return None
        try:
            self._rank_folder(local_rank).mkdir(parents=True, exist_ok=True)
        except OSError:
            return None
        return self._rank_folder(local_rank).absolute() / "error.json"

    def drain(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for copier in self._copiers:
            copier.child_ended()
        for copier in self._copiers:
            copier.join(max(0, deadline - time.monotonic()))

    def _rank_folder(self, local_rank: int) -> Path:
        return self._folder / f"attempt_{self._attempt}" / str(local_rank)

    def _log_path(self, local_rank: int, rank: int, stream: Stream) -> Path:
        if self._logs.layout == "deepspeed":
            return self._folder / f"{self._stamp}_rank{rank}.log"
        return self._rank_folder(local_rank) / f"{stream}.log"

    def _prefix(self, local_rank: int, rank: int) -> bytes:
        names = {"role_name": self._logs.role, "local_rank": local_rank, "rank": rank, "hostname": socket.gethostname()}
        return os.fsencode(Template(self._logs.prefix).safe_substitute(names))


class _Tee:
    """Writes to a log, and to the screen with a prefix on each line. A full disk or a closed screen loses that copy."""

    def __init__(self, log: Path, screen: int, prefix: bytes) -> None:
        self._log, self._screen, self._prefix = _open_log(log), screen, prefix
        self._previous = b"\n"
        weakref.finalize(self, os.close, self._log)

    def __call__(self, chunk: bytes) -> None:
        labelled = _LINE_START.sub(lambda match: match[1] + self._prefix, self._previous + chunk)[1:]
        self._previous = chunk[-1:]
        write_or_drop(self._log, chunk)
        write_or_drop(self._screen, labelled)


def _open_log(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
