"""What the training rules share."""

from collections.abc import Callable, Iterable, Sequence

from rankcall.diagnose.locations import locations
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.ranks import RankView
from rankcall.model.training import Sample, Trouble

HostOf = Callable[[int], str]


def warning(
    code: Code,
    summary: str,
    evidence: Sequence[str],
    fix: str,
    host_of: HostOf,
    *,
    ranks: Iterable[int] = (),
    lines: Iterable[Sample] = (),
    proven: bool = True,
) -> Finding:
    """`ranks` are those at fault, and `lines` the samples whose stacks are shown."""
    ranks = sorted(set(ranks))
    return Finding(
        code=code,
        severity=Severity.WARNING,
        certainty=Certainty.PROVEN if proven else Certainty.LIKELY,
        summary=summary,
        nodes=list(dict.fromkeys(map(host_of, ranks))),
        ranks=ranks,
        locations=locations((RankView(rank=each.rank, host=host_of(each.rank)), each.stack) for each in lines),
        evidence=evidence,
        fix=fix,
    )


def check_ended(trouble: Trouble) -> Finding:
    return Finding(
        code=Code.WATCH_DEGRADED,
        severity=Severity.NOTE,
        summary=f"rankcall has stopped checking this job for {words.listing(trouble.checks)}.",
        evidence=[f"On rank {trouble.rank} the check met {trouble.error}", "The job itself is not affected."],
        fix="Nothing in the job needs to change. Please report this to rankcall.",
    )
