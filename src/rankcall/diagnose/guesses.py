"""Short ways to write a finding that rests on quoted messages, as proof or as a guess among several causes."""

from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.candidates import Candidate
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding


def proven(code: Code, summary: str, *evidence: object, fix: str, nodes: Sequence[str] = ()) -> Finding:
    """Each piece of `evidence` is turned into text, and empty ones are left out."""
    lines = list(dict.fromkeys(str(line) for line in evidence if line))
    return Finding(code=code, summary=summary, nodes=list(filter(None, nodes)), evidence=lines, fix=fix)


def likely(
    code: Code, summary: str, *evidence: object, causes: Sequence[Candidate], fix: str, nodes: Sequence[str] = ()
) -> Finding:
    """For what the evidence cannot decide. The first cause's fix leads, and `fix` adds the command that decides."""
    first = causes[0].fix if causes else ""
    return guessed(proven(code, summary, *evidence, fix=f"{first} {fix}".strip(), nodes=nodes), causes)


def guessed(found: Finding, causes: Sequence[Candidate] = (), fixed: int = 1) -> Finding:
    """The finding as a guess. `causes` are the candidates, the likeliest first.

    The finding's own fix is for the first `fixed` of them. Each of the rest is listed with its fix.
    """
    heading = ["Likely causes, in order:"] if causes else []
    return structs.replace(found, certainty=Certainty.LIKELY).noting(*heading, *numbered(causes, fixed))


def numbered(causes: Sequence[Candidate], fixed: int = 0) -> list[str]:
    """A line for each cause. All but the first `fixed` come with their fix."""
    return [
        f"{number}. {code}: {why}" + (f".\nFix: {fix}" if fix and number > fixed else "")
        for number, (code, why, fix) in enumerate(causes, 1)
    ]
