"""What rankcall tells its user, in the shape of `report.json`."""

from collections.abc import Container, Sequence
from datetime import datetime
from enum import Enum
from typing import Literal

from msgspec import Struct, field, structs

from rankcall.model.codes import Code

# What is wrong in a job that may well end with status 0.
TRAINING_CODES = {Code.WEIGHTS_DIVERGED, Code.NOT_FINITE, Code.DATA_DUPLICATED, Code.DATA_NOT_RESHUFFLED}


class Severity(str, Enum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Certainty(str, Enum):
    PROVEN = "proven"
    LIKELY = "likely"


class Location(Struct, frozen=True, omit_defaults=True):
    """A line of the user's code. Ranks at the same line share one Location: `rank` is the first of `ranks`."""

    rank: int
    file: str
    line: int
    text: str = ""
    node: str = ""
    ranks: Sequence[int] = ()
    role: str = ""  # Set when the line is not the rank's own, such as "loader worker 2".


class PathEnd(Struct, frozen=True):
    first_rank: int
    last_rank: int
    setting: str  # The node's GLOO_ or NCCL_SOCKET_IFNAME variable when the path was tried; empty if unset.


class BrokenPath(Struct, frozen=True):
    """A path that a backend needs, as long as the nodes at its ends keep these settings."""

    backend: str
    ends: Sequence[PathEnd]


class Finding(Struct, frozen=True, kw_only=True):
    """One cause or risk. `nodes` and `ranks` are those at fault, not those who suffer.

    A later finding with the same `key` replaces an earlier one, so what changes (a time waited) belongs in
    `evidence` and not in `summary`.
    """

    code: Code
    severity: Severity = Severity.ERROR
    certainty: Certainty = Certainty.PROVEN
    summary: str
    nodes: Sequence[str] = ()
    ranks: Sequence[int] = ()
    locations: Sequence[Location] = ()
    evidence: Sequence[str] = ()
    fix: str
    paths: Sequence[BrokenPath] = ()  # Only on preflight's findings about the network.
    subject: str = ""  # Equal for findings about one thing that differ only in the nodes that have it.

    @property
    def is_error(self) -> bool:
        return self.severity is Severity.ERROR

    @property
    def key(self) -> tuple[object, ...]:
        return self.code, self.summary, *self.nodes

    def at(self, severity: Severity) -> "Finding":
        """The same finding at another severity."""
        return structs.replace(self, severity=severity)

    def escalated(self) -> "Finding":
        """A warning as the error that `stop_on` makes of it."""
        return self.at(Severity.ERROR).noting(f"This stops the job because stop_on names {self.code}.")

    def is_warning_among(self, codes: Container[Code]) -> bool:
        return self.severity is Severity.WARNING and self.code in codes

    def noting(self, *evidence: str) -> "Finding":
        """The same finding with more evidence."""
        return structs.replace(self, evidence=[*self.evidence, *evidence])


class Check(Struct, frozen=True):
    """A row of the preflight table. A check that could not run is "not checked", never "passed"."""

    name: str
    node: str
    result: Literal["passed", "warning", "failed", "not checked"]
    detail: str = ""


class Attempt(Struct, frozen=True):
    """A start of the ranks that failed and was followed by a restart."""

    number: int
    cause: Finding


Outcome = Literal["running", "ok", "failed"]


class Report(Struct, kw_only=True):
    """In a failed run the first finding is the root cause, and an error. A healthy run has no error."""

    format: int = 1
    outcome: Outcome = "running"
    findings: list[Finding] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    # A report that was made from logs, by a replay, or by release 0.1 lacks these.
    command: Sequence[str] = ()
    program: str = ""  # The script or tool.
    folder: str = ""  # In which the command ran.
    job_id: str = ""
    started: datetime | None = None
    ended: datetime | None = None
    exit_status: int | None = None  # None while it runs, and if the launcher was killed.


class Refusal(Exception):
    """Ends a command before any rank has started, with a finding in place of a traceback."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.summary)
        self.finding = finding

    @property
    def status(self) -> int:
        """The contract's exit status: 2 for bad usage or config, 1 for a failed job."""
        return 2 if self.finding.code in (Code.CONFIG_INVALID, Code.CONFIG_CONFLICT) else 1
