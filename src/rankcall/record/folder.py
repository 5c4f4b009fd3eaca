"""The files of one run.

report.json, plan.json, scene.json    the latest from any node that shares the folder
nodes/NAME/                           the same files as one node wrote them, and agent.json while it runs
nodes/NAME/events/                    what the coordinator heard, on the node that hosted it
"""

import os
import re
import shutil
import socket
from pathlib import Path
from typing import TypeVar

import msgspec

from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal
from rankcall.model.plan import Plan

T = TypeVar("T")

AGENT = "agent.json"
EVENTS = "events"
REFUSED = "refused"  # The role of a launch whose settings could not be read, and which so has no node rank.


def node_role(node_rank: int | None) -> str:
    """The role of an agent. Under c10d its node rank is not known until the roll call is over."""
    return f"pid{os.getpid()}" if node_rank is None else f"node{node_rank}"


class Presence(msgspec.Struct, frozen=True):
    """Where `rankcall status` finds a running agent."""

    host: str
    pid: int
    socket: str  # Empty until the roll call is over.


class RunFolder:
    """One node's handle on a run folder. Its methods raise OSError where the folder cannot be written."""

    def __init__(self, path: Path, node: str) -> None:
        self.path = path
        self.own = path / "nodes" / re.sub(r"[^\w.-]", "_", node)

    @classmethod
    def on_this_host(cls, path: Path, role: str) -> "RunFolder":
        """`role` tells the subfolder from that of another launcher on the same host."""
        return cls(path, f"{socket.gethostname()}-{role}")

    def create(self) -> None:
        """Makes the folders, private to this user, and drops what an earlier run left under our names."""
        self._make()
        shutil.rmtree(self.own / EVENTS, ignore_errors=True)
        for folder in (self.path, self.own):
            for name in ("plan.json", "scene.json", "measurements.json", "steps.json"):
                (folder / name).unlink(missing_ok=True)

    def write(self, name: str, content: bytes) -> None:
        self._make()
        for folder in (self.own, self.path):
            self._replace(folder / name, content)

    def announce(self, presence: Presence | None) -> None:
        if presence:
            self._replace(self.own / AGENT, msgspec.json.encode(presence))
        else:
            (self.own / AGENT).unlink(missing_ok=True)

    def _make(self) -> None:
        for folder in (self.path, self.own.parent, self.own):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _replace(self, target: Path, content: bytes) -> None:
        draft = self.own / f".{target.name}.{os.getpid()}"
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def load(path: Path, name: str, kind: type[T]) -> T | None:
    """A file of the run folder at `path`, or None if the run did not write it."""
    try:
        return msgspec.json.decode((path / name).read_bytes(), type=kind)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError) as error:
        summary = f"{path / name} cannot be read: {error}"
        fix = "Name a run folder that rankcall wrote. If a newer rankcall wrote it, upgrade."
        raise Refusal(Finding(code=Code.CONFIG_INVALID, summary=summary, fix=fix)) from None


def node_folders(path: Path) -> list[Path]:
    """The subfolders of the latest run. A folder that was used before still has those of earlier runs."""
    plan = load(path, "plan.json", Plan)
    written = [report.parent for report in sorted(path.glob("nodes/*/report.json"))]
    return [own for own in written if load(own, "plan.json", Plan) == plan]


def presences(path: Path) -> list[Presence]:
    """The agents that have announced themselves in a run folder and not yet ended."""
    found = (load(file.parent, AGENT, Presence) for file in sorted(path.glob(f"nodes/*/{AGENT}")))
    return [presence for presence in found if presence]
