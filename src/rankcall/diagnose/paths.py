"""Whether a path that preflight found broken matters to the job as it turned out."""

from collections.abc import Sequence

from rankcall.model.codes import Code
from rankcall.model.finding import BrokenPath, Finding, Severity
from rankcall.model.ranks import RankView

CODES = frozenset({Code.WRONG_INTERFACE, Code.ADDRESS_TRANSLATED, Code.DATA_PATH_BLOCKED, Code.MTU_MISMATCH})
VARIABLES = {"gloo": "GLOO_SOCKET_IFNAME", "nccl": "NCCL_SOCKET_IFNAME"}


def is_broken_path(finding: Finding) -> bool:
    """A note under one of these codes tells of a path that was repaired."""
    return (finding.code in CODES or bool(finding.paths)) and finding.severity is not Severity.NOTE


def in_use(suspect: Finding, views: Sequence[RankView], backend: str | None = None) -> bool:
    """Whether the ranks run on a path that `suspect` is about. With `backend`, only its paths count."""
    return any(_runs_on(path, views) for path in suspect.paths if backend in (None, path.backend))


def _runs_on(path: BrokenPath, views: Sequence[RankView]) -> bool:
    at_ends = [(view, end) for end in path.ends for view in views if end.first_rank <= view.rank <= end.last_rank]
    users = [(view, end) for view, end in at_ends if path.backend in view.backends]
    if users:  # The script may have chosen another interface for itself.
        return all(view.interfaces.get(VARIABLES[path.backend], "") == end.setting for view, end in users)
    return any(not view.backends and path.backend in _complaint(view) for view, _ in at_ends)


def _complaint(view: RankView) -> str:
    """Where no probe has told the backend, a rank's own error names it."""
    return " ".join([view.raised.message if view.raised else "", *view.last_words]).lower()
