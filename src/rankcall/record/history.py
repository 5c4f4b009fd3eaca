"""The run folders that rankcall makes by itself, under the user's state folder."""

import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from rankcall.record.folder import AGENT

KEPT = 200
ABANDONED_AFTER = 90 * 24 * 3600  # A run that still says "running" after this long has lost its agent.


def home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "rankcall", "runs")


def new_path(environ: Mapping[str, str]) -> Path:
    return home(environ) / f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def newest_first(environ: Mapping[str, str]) -> list[Path]:
    return sorted(home(environ).glob(f"{'[0-9]' * 8}-{'[0-9]' * 6}-*"), reverse=True)


def prune(environ: Mapping[str, str]) -> None:
    """Removes finished runs beyond the newest KEPT. A folder that the user named is never among them."""
    for path in newest_first(environ)[KEPT:]:
        try:
            running = any(
                time.time() - file.stat().st_mtime < ABANDONED_AFTER for file in path.glob(f"nodes/*/{AGENT}")
            )
        except OSError:  # Another agent is pruning too.
            continue
        if not running:
            shutil.rmtree(path, ignore_errors=True)
