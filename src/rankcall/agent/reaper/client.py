"""The agent's handle on its reaper."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Sequence

import msgspec

from rankcall.agent.reaper import daemon
from rankcall.model.finding import Finding
from rankcall.model.request import Options


class DeathReport(msgspec.Struct, frozen=True, kw_only=True):
    """What it takes to tell the user, and the other nodes, that this agent has died."""

    cause: Finding
    run_dir: str
    node_name: str
    options: Options
    node: int
    nodes: int
    key: str
    main_address: str
    control_port: int
    control_descriptor: int | None  # The main node's listener for Rejoin.


class ReaperClient:
    def __init__(self, death_report: DeathReport, grace: float) -> None:
        """`grace` is how long the ranks may take to end, should this agent die."""
        self._grace = grace
        self._deadline: float | None = None
        self._death_report: DeathReport | None = death_report
        self._descriptors: Sequence[int] = [death_report.control_descriptor] if death_report.control_descriptor else []
        self._ranks: set[int] = set()  # Sessions, by their leader's process id.
        self._stores: set[int] = set()
        self._folders: set[str] = set()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", daemon.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            pass_fds=self._descriptors,
        )
        self._update()

    def watch_rank(self, session: int) -> None:
        self._ranks.add(session)
        self._deadline = None
        self._update()

    def watch_store(self, session: int) -> None:
        self._stores.add(session)
        self._update()

    def grace_began(self) -> None:
        """The ranks have been told to end. If this agent dies now, they get no second signal and no more time."""
        self._deadline = time.monotonic() + self._grace  # That clock is the same in every process.
        self._update()

    def forget(self, sessions: set[int]) -> None:
        """Once a session is empty its number may be given to a stranger, whom we must never signal."""
        if sessions:
            self._ranks -= sessions
            self._stores -= sessions
            self._update()

    def remove_later(self, folder: str) -> None:
        self._folders.add(folder)
        self._update()

    def cancel_death_report(self) -> None:
        """This node's ranks are done: its death would no longer be the job's."""
        self._death_report = None
        self._update()

    def close(self) -> None:
        daemon.kill(self._ranks | self._stores)
        self._write("")
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)

    def _update(self) -> None:
        death_report = json.dumps(msgspec.to_builtins(self._death_report)) if self._death_report else ""
        cleanup = {
            "ranks": list(self._ranks),
            "stores": list(self._stores),
            "grace": self._grace,
            "deadline": self._deadline,
            "folders": list(self._folders),
            "descriptors": self._descriptors,
            "death_report": death_report,
        }
        self._write(json.dumps(cleanup))

    def _write(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # A job is not stopped because someone killed its reaper.
            self._process.stdin.write(f"{line}\n".encode())
