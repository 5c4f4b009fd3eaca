"""The agent's handle on its reaper."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Sequence

import msgspec

from rankcall.agent.reaper import daemon
from rankcall.model.finding import Finding


class DeathReport(msgspec.Struct, frozen=True, kw_only=True):
    """What it takes to tell the user, and the other nodes, that this agent has died."""

    cause: Finding
    run_dir: str
    node_name: str
    on_finding: str | None
    node: int
    nodes: int
    key: str
    main_address: str
    control_port: int
    control_descriptor: int | None  # The main node's listener for Rejoin.


class ReaperClient:
    def __init__(self, death_report: DeathReport) -> None:
        self._death_report: DeathReport | None = death_report
        self._descriptors: Sequence[int] = [death_report.control_descriptor] if death_report.control_descriptor else []
        self._sessions: set[int] = set()
        self._folders: set[str] = set()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", daemon.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            pass_fds=self._descriptors,
        )
        self._brief()

    def watch(self, session: int) -> None:
        self._sessions.add(session)
        self._brief()

    def forget(self, sessions: set[int]) -> None:
        """Once a session is empty its number may be given to a stranger, whom we must never signal."""
        if sessions:
            self._sessions -= sessions
            self._brief()

    def remove_later(self, folder: str) -> None:
        self._folders.add(folder)
        self._brief()

    def cancel_death_report(self) -> None:
        """This node's ranks are done: its death would no longer be the job's."""
        self._death_report = None
        self._brief()

    def close(self) -> None:
        daemon.kill(self._sessions)
        self._write("")
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)

    def _brief(self) -> None:
        death_report = json.dumps(msgspec.to_builtins(self._death_report)) if self._death_report else ""
        charge = {"sessions": list(self._sessions), "folders": list(self._folders), "descriptors": self._descriptors}
        self._write(json.dumps({**charge, "death_report": death_report}))

    def _write(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # A job is not stopped because someone killed its reaper.
            self._process.stdin.write(f"{line}\n".encode())
