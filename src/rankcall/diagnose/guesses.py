"""Short ways to write a finding that rests on quoted messages, as proof or as a guess among several causes."""

from collections.abc import Sequence

from msgspec import structs

from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding

Candidate = tuple[Code, str]

STUCK = (Code.RANK_STUCK, "a rank waited for data, a lock or a file system, and never made the call")
MISMATCH = (Code.COLLECTIVE_MISMATCH, "the ranks took different branches, or their batches differ in number or shape")
LEFT = (Code.RANK_LEFT_EARLY, "a rank ran out of data, or stopped by itself")


def proven(code: Code, summary: str, *evidence: object, fix: str, nodes: Sequence[str] = ()) -> Finding:
    """Each piece of `evidence` is turned into text, and empty ones are left out."""
    lines = list(dict.fromkeys(str(line) for line in evidence if line))
    return Finding(code=code, summary=summary, nodes=list(filter(None, nodes)), evidence=lines, fix=fix)


def likely(
    code: Code, summary: str, *evidence: object, causes: Sequence[Candidate], fix: str, nodes: Sequence[str] = ()
) -> Finding:
    """For what the evidence cannot decide. `fix` should hold the command that does."""
    return guessed(proven(code, summary, *evidence, fix=fix, nodes=nodes), causes)


def guessed(found: Finding, causes: Sequence[Candidate] = ()) -> Finding:
    """The finding as a guess. `causes` are the candidates, the likeliest first."""
    listed = [f"{number}. {cause}: {why}" for number, (cause, why) in enumerate(causes, 1)]
    heading = ["Likely causes, in order:"] if listed else []
    return structs.replace(found, certainty=Certainty.LIKELY).noting(*heading, *listed)
