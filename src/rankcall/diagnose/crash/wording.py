"""What every finding about failed ranks says: who failed, what they have in common, and their error in full."""

from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.locations import locations
from rankcall.model import backends, words
from rankcall.model.failures import Raised
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK, JobSnapshot, RankView

LONGEST_HEADLINE = 200
# Of a long message. torch's advice comes first, and a loader worker's own error comes last.
FIRST_LINES, LAST_LINES = 10, 6


def who(views: Sequence[RankView]) -> str:
    hosts = _hosts(views)
    return words.ranks(view.rank for view in views) + (f" on {words.listing(hosts, 3)}" if hosts else "")


def blaming(finding: Finding, views: Sequence[RankView], snapshot: JobSnapshot) -> Finding:
    """The finding with these ranks at fault, at the lines where they failed."""
    return structs.replace(
        finding,
        ranks=sorted(view.rank for view in views if view.rank != UNKNOWN_RANK),
        nodes=_hosts(views),
        locations=locations((view, view.raised.stack if view.raised else view.stack) for view in views),
        evidence=[*finding.evidence, *_in_common(views, snapshot)],
    )


def headline(raised: Raised) -> str:
    first = f"{raised.type}: {raised.message.strip()}".partition("\n")[0].rstrip(": ")
    return first if len(first) <= LONGEST_HEADLINE else f"{first[:LONGEST_HEADLINE].rpartition(' ')[0]} ..."


def quoted(view: RankView, after_headline: bool = False) -> list[str]:
    """A rank's own words. With `after_headline`, a first line that the summary has shown whole is left out."""
    lines = []
    if raised := view.raised:
        lines = [line.rstrip() for line in str(raised).strip().splitlines() if line.strip()]
        if after_headline and len(lines[0]) <= LONGEST_HEADLINE:
            del lines[0]
        if len(lines) > FIRST_LINES + LAST_LINES + 1:
            lines[FIRST_LINES:-LAST_LINES] = ["..."]
        lines += [f"Caused by {cause}" for cause in raised.causes]
    lines += view.last_words
    if abort := view.abort:
        waited = f", after a call had waited {words.duration(abort.timeout)}" if abort.timeout else ""
        lines.append(f"{backends.of(abort.backend).title}'s thread {abort.thread} aborted the process{waited}.")
        lines += [line for line in abort.reason.splitlines()[:FIRST_LINES] if line.strip()]
    return lines


def _hosts(views: Sequence[RankView]) -> list[str]:
    return list(dict.fromkeys(view.host for view in views if view.host))


def _in_common(views: Sequence[RankView], snapshot: JobSnapshot) -> list[str]:
    failed = {view.rank for view in views}
    if len(failed) < 2 or UNKNOWN_RANK in failed:
        return []
    if len(failed) == snapshot.world:
        return ["That is every rank, so the cause is in what they share: the script, the data or the settings."]
    hosts, first = set(_hosts(views)), next((view.host for view in snapshot.ranks if view.rank == 0), "")
    spared = set(_hosts(snapshot.ranks)) - hosts
    if spared and all(view.host for view in views):
        if len(hosts) == 1:
            return [f"They are all on {min(hosts)}. No rank of another node has failed so."]
        if spared == {first}:
            return [f"They are on every node but the first, {first}."]
    return ["That is every rank but rank 0."] if len(failed) == snapshot.world - 1 and 0 not in failed else []
