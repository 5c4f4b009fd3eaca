"""The finding for ranks that set the whole job's pace."""

from collections.abc import Mapping

from rankcall.diagnose.hang.call_names import verb
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity


def slow_ranks(shares: Mapping[int, float], typical: float, hosts: Mapping[int, str]) -> Finding:
    """`shares` and `typical` are the parts of the time spent waiting for others, by the slow ranks and by the rest."""
    ranks = list(shares)
    return Finding(
        code=Code.RANK_SLOW,
        severity=Severity.WARNING,
        certainty=Certainty.LIKELY,
        summary=f"{verb(ranks, 'is', 'are')} steadily slower than the rest",
        nodes=list(dict.fromkeys(hosts[rank] for rank in ranks if rank in hosts)),
        ranks=ranks,
        evidence=[
            f"A typical rank spends {typical:.0%} of its time waiting for others.",
            f"For {words.ranks(ranks)} it is {max(shares.values()):.0%}.",
        ],
        fix="See what it does that the others do not, with `rankcall status`: longer samples, logging, a slow disk, a "
        "throttled GPU, or another program on its host.",
    )
