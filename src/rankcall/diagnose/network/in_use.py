"""Whether a path that preflight found broken matters to the job as it turned out."""

from collections.abc import Sequence

from rankcall.model import backends
from rankcall.model.codes import Code
from rankcall.model.finding import BrokenPath, Finding, PathEnd, Severity
from rankcall.model.network import Endpoint
from rankcall.model.ranks import RankView

_NO_CONNECTION = frozenset({Code.WRONG_INTERFACE, Code.ADDRESS_TRANSLATED, Code.DATA_PATH_BLOCKED})
CODES = _NO_CONNECTION | {Code.MTU_MISMATCH}


def setting(backend: str, endpoint: Endpoint) -> str:
    """The value that chooses exactly this interface."""
    return f"={endpoint.interface}" if backends.of(backend).interface_is_prefix else endpoint.interface


def is_broken_path(finding: Finding) -> bool:
    """A note under one of these codes tells of a path that was repaired."""
    return (finding.code in CODES or bool(finding.paths)) and finding.severity is not Severity.NOTE


def in_use(suspect: Finding, views: Sequence[RankView], backend: str | None = None) -> bool:
    """Whether the ranks run on a path that `suspect` is about. With `backend`, only its paths count."""
    paths = [path for path in suspect.paths if backend in (None, path.backend)]
    if suspect.code in _NO_CONNECTION:  # A firewall may have opened since, or the trial's packets were merely lost.
        paths = [path for path in paths if not _has_connected(path, views)]
    return any(_runs_on(path, views) for path in paths)


def _has_connected(path: BrokenPath, views: Sequence[RankView]) -> bool:
    """Whether ranks at all of its ends are connected in one group."""
    return bool(set.intersection(*(_connected_groups(path.backend, end, views) for end in path.ends)))


def _connected_groups(backend: str, end: PathEnd, views: Sequence[RankView]) -> set[tuple[str, str, str]]:
    groups = (group for view in views if end.first_rank <= view.rank <= end.last_rank for group in view.groups)
    made = [group for group in groups if group.backend == backend and group.name and not group.forming]
    if not backends.of(backend).connects_all_pairs:  # It connects at the first collective, if not later.
        made = [group for group in made if any(call.done and call.number for call in group.calls)]
    return {group.key for group in made}


def _runs_on(path: BrokenPath, views: Sequence[RankView]) -> bool:
    at_ends = [(view, end) for end in path.ends for view in views if end.first_rank <= view.rank <= end.last_rank]
    users = [(view, end) for view, end in at_ends if path.backend in view.backends]
    if users:  # The script may have chosen another interface for itself.
        variable = backends.of(path.backend).interface_variable
        return all(view.interfaces.get(variable, "") == end.setting for view, end in users)
    return any(not view.backends and path.backend in _complaint(view) for view, _ in at_ends)


def _complaint(view: RankView) -> str:
    """Where no probe has told the backend, a rank's own error names it."""
    return " ".join([view.raised.message if view.raised else "", *view.last_words]).lower()
