"""Where every rank is, for a job in which nothing works and for one that a signal ends."""

import re
from collections.abc import Mapping, Sequence

from msgspec import structs

from rankcall.diagnose import remedies
from rankcall.diagnose.hang import call_names
from rankcall.diagnose.job import status
from rankcall.diagnose.locations import locations
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Location, Severity
from rankcall.model.ranks import JobSnapshot, RankView

MAX_PLACES = 8
# What a process waits for, by the Linux function that it sleeps in (/proc/PID/wchan). The first match counts.
_AWAITED = {
    r"nfs|rpc_wait|fuse|request_wait_answer|ptlrpc|lustre|osc_|ceph|cifs|smb|gpfs|cxi": "a network file system",
    r"folio_wait|wait_on_page|io_schedule|jbd2|balance_dirty": "a disk or a file server",
    r"pipe|fifo|wait_for_partner": "the other end of a pipe",
    r"flock|locks_|setlk": "a file lock",
    r"futex": "a lock, a queue or another thread",
    r"nanosleep": "a sleep to end",
    r"do_wait": "a child process",
    r"tty": "input from the terminal",
    r"sk_wait|tcp_|inet_|unix_stream|skb_": "a socket",
    r"poll|select|wait_woken": "a socket, a pipe or a terminal",
}


def awaited(channel: str) -> str:
    return next((what for pattern, what in _AWAITED.items() if re.search(pattern, channel)), "")


def job_stalled(views: Sequence[RankView], channels: Mapping[int, str]) -> Finding:
    """`views` are the ranks that have not ended. None of them waits for another."""
    by_awaited: dict[str, list[int]] = {}
    for view in views:
        by_awaited.setdefault(awaited(channels.get(view.rank, "")), []).append(view.rank)
    waits = [f"{call_names.verb(ranks, 'waits', 'wait')} for {what}." for what, ranks in by_awaited.items() if what]
    finding = Finding(
        code=Code.JOB_STALLED,
        severity=Severity.WARNING,
        certainty=Certainty.LIKELY,
        summary="the job has stalled: " + ("every rank is idle" if len(views) > 1 else f"rank {views[0].rank} is idle"),
        locations=places(views),
        evidence=[*(line[0].upper() + line[1:] for line in waits), *call_names.remarks(views)],
        fix="See what that line waits for, such as a file server, a loader worker or a lock. If it is only slow, the "
        "job goes on by itself. With --hang_timeout and --max_restarts, such a stall starts the job again.",
    )
    return remedies.advised(finding, remedies.for_stall(views))


def with_places(cause: Finding, snapshot: JobSnapshot, idle: float) -> Finding:
    """Adds to a signal's finding where it found the ranks. `idle` is how long no rank had done any work."""
    views = [view for view in snapshot.ranks if view.stack and not view.ending]
    rows = status.rows(structs.replace(snapshot, ranks=views, absent=()))
    states: dict[str, list[int]] = {}
    for row in rows:
        states.setdefault(row.state, []).extend(row.ranks)
    lines = [f"At the signal, {call_names.verb(ranks, 'was', 'were')} {state}." for state, ranks in states.items()]
    still = min((view.still for view in views), default=0)
    if idle >= 5:
        lines.append(f"No rank had done any work for {words.duration(idle)}.")
    elif still >= 5 and any(view.groups for view in views):
        lines.append(f"No collective had moved for {words.duration(still)}.")
    return structs.replace(cause, locations=places(views)).noting(*lines[-MAX_PLACES:])


def places(views: Sequence[RankView]) -> list[Location]:
    """The ranks' own lines, and then those of processes that they started."""
    children = locations(((view, helper.stack) for view in views for helper in view.helpers), "child process")
    return [*locations((view, view.stack) for view in views)[:MAX_PLACES], *children[:2]]
