"""This user's runs: the folders that rankcall makes under the state folder, and links to those that the user named."""

import contextlib
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path

from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal
from rankcall.model.plan import Plan
from rankcall.record.folder import AGENT, EVENTS, load

KEPT = 200
LAST = "last"
TIME_FORMAT = "%Y%m%d-%H%M%S"
ABANDONED_AFTER = 90 * 24 * 3600  # A run that still says "running" after this long has lost its agent.


def home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rankcall", "runs")


def new_path(environ: Mapping[str, str]) -> Path:
    return home(environ) / f"{time.strftime(TIME_FORMAT, time.gmtime())}-{os.urandom(3).hex()}"


def newest_first(environ: Mapping[str, str]) -> list[Path]:
    return sorted(home(environ).glob(f"{'[0-9]' * 8}-{'[0-9]' * 6}-*"), reverse=True)


def started(path: Path) -> datetime:
    """When the run in one of the folders of `newest_first` began, by its name."""
    return datetime.strptime(path.name[:15], TIME_FORMAT).replace(tzinfo=timezone.utc)


def find(name: str, environ: Mapping[str, str]) -> Path:
    """What a RUN on a command line means: a path that exists, `last`, or a name that `rankcall runs` shows."""
    if os.path.exists(name):
        return Path(name)
    runs = (path for path in newest_first(environ) if name in (LAST, path.name) and (path / "report.json").exists())
    if found := next(runs, None):
        return _of_main_node(found, environ).resolve()
    if name == LAST:
        fix = "Name a run folder. Each user and host keeps its own runs, unless they share a home folder."
        raise Refusal(Finding(code=Code.CONFIG_INVALID, summary=f"no run is recorded in {home(environ)}", fix=fix))
    return Path(name)


def _of_main_node(path: Path, environ: Mapping[str, str]) -> Path:
    """Nodes that share a home folder each make a run folder there, and the main node's holds the most."""
    with contextlib.suppress(Refusal):
        if plan := load(path, "plan.json", Plan):
            recorded = (other for other in [path, *newest_first(environ)] if any(other.glob(f"nodes/*/{EVENTS}")))
            return next((other for other in recorded if load(other, "plan.json", Plan) == plan), path)
    return path


def enter(path: Path, environ: Mapping[str, str]) -> None:
    """Lists a new run, with a link if its folder is elsewhere, and drops the oldest."""
    if path.parent != home(environ):
        with contextlib.suppress(OSError):  # A user may name a folder because the state folder cannot be written.
            home(environ).mkdir(mode=0o700, parents=True, exist_ok=True)
            new_path(environ).symlink_to(path)
    prune(environ)


def prune(environ: Mapping[str, str]) -> None:
    """Removes finished runs beyond the newest KEPT. Of a folder that the user named, only the link goes."""
    runs = newest_first(environ)
    for link in [path for path in runs if path.is_symlink()][KEPT:]:
        with contextlib.suppress(OSError):
            link.unlink()
    for path in [path for path in runs if not path.is_symlink()][KEPT:]:
        try:
            running = any(
                time.time() - file.stat().st_mtime < ABANDONED_AFTER for file in path.glob(f"nodes/*/{AGENT}")
            )
        except OSError:  # Another agent is pruning too.
            continue
        if not running:
            shutil.rmtree(path, ignore_errors=True)


def program_of(command: Sequence[str]) -> str:
    """What to call a job whose command line we have not parsed: its script, or else the command."""
    return os.path.basename(next((word for word in command if word.endswith(".py")), "".join(command[:1])))
