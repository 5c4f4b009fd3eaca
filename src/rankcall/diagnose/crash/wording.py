"""What every finding about failed ranks says: who failed, what they have in common, and their error in full."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.locations import locations
from rankcall.model import backends, words
from rankcall.model.calls import Frame
from rankcall.model.failures import Raised
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK, JobSnapshot, RankView
from rankcall.model.stacks import library, short_path, user_frame

LONGEST_HEADLINE = 200
# Of a long message. torch's advice comes first, and a loader worker's own error comes last.
FIRST_LINES, LAST_LINES = 10, 6

_PASSES_THE_CALL_ON = re.compile(r"return [\w.]+\(\*args, .*\*\*kw\w*\)")
_BELOW_EVERY_MODEL = (
    "",
    "torch",
    "accelerate",
    "rankcall",
)  # Python, and libraries whose lines say nothing of the program.


def who(views: Sequence[RankView]) -> str:
    hosts = _hosts(views)
    return words.ranks(view.rank for view in views) + (f" on {words.listing(hosts, 3)}" if hosts else "")


def blaming(finding: Finding, views: Sequence[RankView], snapshot: JobSnapshot) -> Finding:
    """The finding with these ranks at fault, at the lines where they failed."""
    return structs.replace(
        finding,
        ranks=sorted(view.rank for view in views if view.rank != UNKNOWN_RANK),
        nodes=_hosts(views),
        locations=locations((view, _past_wrappers(view.raised.stack) if view.raised else view.stack) for view in views),
        evidence=[*finding.evidence, *_in_common(views, snapshot)],
    )


def _past_wrappers(stack: Sequence[Frame]) -> Sequence[Frame]:
    """The stack without the lines of wrappers that only pass their arguments on, if another line is the user's."""
    rest = [frame for frame in stack if not _PASSES_THE_CALL_ON.match(frame.text)]
    return rest if len(rest) < len(stack) and user_frame(rest) else stack


def raised_at(raised: Raised) -> list[str]:
    """The library's line that raised an exception, where the finding shows the user's line that called it."""
    stack = _past_wrappers(raised.stack)
    shown = user_frame(stack)
    inner = stack[: stack.index(shown)] if shown else stack
    # Without a message, the line that raised it is all that there is to go on, whoever wrote it.
    telling = [frame for frame in inner if library(frame.file) not in _BELOW_EVERY_MODEL]
    frames = inner[:1] if not raised.message.strip() or not shown else telling[:1]
    return [f"It came from {short_path(frame.file)}:{frame.line}: {frame.text}".rstrip(": ") for frame in frames]


def headline(raised: Raised) -> str:
    return shortened(f"{raised.type}: {raised.message.strip()}".partition("\n")[0].rstrip(": "))


def shortened(line: str) -> str:
    return line if len(line) <= LONGEST_HEADLINE else f"{line[:LONGEST_HEADLINE].rpartition(' ')[0]} ..."


def quoted(view: RankView, after_headline: bool = False) -> list[str]:
    """A rank's own words. With `after_headline`, a first line that the summary has shown whole is left out."""
    lines = []
    if raised := view.raised:
        lines = [line.rstrip() for line in str(raised).strip().splitlines() if line.strip()]
        if after_headline and len(lines[0]) <= LONGEST_HEADLINE:
            del lines[0]
        if len(lines) > FIRST_LINES + LAST_LINES + 1:
            lines[FIRST_LINES:-LAST_LINES] = ["..."]
        lines += [f"Caused by {cause}".rstrip(": ") for cause in dict.fromkeys(raised.causes)]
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
    if (
        len(failed) == snapshot.world
        and not views[0].raised
        and views[0].ending
        and views[0].ending.signal == "SIGKILL"
    ):
        return ["That is every rank."]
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
