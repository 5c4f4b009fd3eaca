"""For `rankcall attach`: ranks that all wait because a host, or the path to it, does not answer."""

from collections.abc import Sequence

from rankcall.diagnose.hang import call_names
from rankcall.diagnose.locations import locations
from rankcall.model import words
from rankcall.model.attach import SampledJob, Search
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Location, Severity
from rankcall.model.ranks import RankView

USUAL_MTU = 1500
HEADERS = 48  # Bytes that ping adds over IPv6. Over IPv4 it adds 28.
FIRST_FREE_PORT = 1024  # Backends listen above it. Below are services such as a tracker's HTTPS, which may be blocked.
_LOWER_MTU = "If that fails, find the largest size that gets through, and on every node set the MTU to it plus 28."


def broken_path(
    parts: Sequence[SampledJob], waiting: Sequence[RankView], unseen: Sequence[int], search: Search
) -> Finding | None:
    names = {address: host.host for host in search.hosts for address in host.addresses}
    stuck = [
        (rank, part.host, each)
        for part in parts
        for rank, each in part.unanswered
        if each.port >= FIRST_FREE_PORT and (unseen or each.address in names)
    ]
    evidence = [
        f"Rank {rank} on {host} gets no answer from {words.endpoint(each.address, each.port)}"
        + (" as it connects." if each.connecting else f", with {words.size(each.backlog)} to send.")
        for rank, host, each in stuck[:4]
    ]
    waits, places = _waits(waiting)
    if unseen and search.silent:
        return Finding(
            code=Code.NODE_LOST,
            severity=Severity.ERROR if stuck else Severity.WARNING,
            summary=f"{waits}, and {words.listing(search.silent)} cannot be reached",
            nodes=search.silent,
            locations=places,
            evidence=evidence or ["Only ssh was tried, and a firewall may block that alone."],
            fix="See whether that host is up, and look at its cable, its switch and its firewall.",
        )
    if not stuck:
        return None
    _, host, first = max(stuck, key=lambda each: each[2].backlog)
    peer = names.get(first.address, first.address)
    # A small packet goes unanswered too, if its answer travels with large ones.
    narrow = [each for each in _behind_small_packets(search) if each in (host, peer) and not first.connecting]
    is_jumbo = min(first.mtu, first.backlog) > USUAL_MTU and (first.address in names or bool(search.stalled))
    if narrow or is_jumbo:
        code, summary = Code.MTU_MISMATCH, f"{waits}, and large packets do not seem to cross between {host} and {peer}"
        evidence.append(_ssh_needed(narrow, search) if narrow else "ssh, whose first packets are small, could connect.")
        size = (first.mtu or USUAL_MTU) - HEADERS
        fix = f"Try `ping -M do -s {size} {first.address}` on {host}. {_LOWER_MTU}"
    else:
        code, summary = Code.DATA_PATH_BLOCKED, f"{waits}, and packets from {host} to {peer} get no answer"
        fix = "See whether that host is up. Ranks use ports that the kernel picks, so open all TCP ports between nodes."
    return Finding(code=code, summary=summary, locations=places, evidence=evidence, fix=fix)


def narrow_path(waiting: Sequence[RankView], search: Search) -> Finding | None:
    """Only ssh shows the fault: the ranks' own connection may have timed out by now."""
    if not (narrow := _behind_small_packets(search)):
        return None
    waits, places = _waits(waiting)
    return Finding(
        code=Code.MTU_MISMATCH,
        severity=Severity.WARNING,
        summary=f"{waits}, and large packets do not seem to cross between {search.origin} and {words.listing(narrow)}",
        locations=places,
        evidence=[_ssh_needed(narrow, search), "The ranks may use another network than ssh does."],
        fix=f"On {search.origin}, try `ping -M do -s SIZE` to that host, with its MTU less {HEADERS}. {_LOWER_MTU}",
    )


def _waits(waiting: Sequence[RankView]) -> tuple[str, Sequence[Location]]:
    """The words that a summary begins with, and the ranks' lines."""
    places = locations((view, view.stack) for view in waiting)[:4]
    return call_names.verb([view.rank for view in waiting], "waits", "wait"), places


def _behind_small_packets(search: Search) -> Sequence[str]:
    """The path from a machine that is none of the job's, such as a laptop behind a VPN, says nothing about the job."""
    return search.small_packets if any(host.host == search.origin for host in search.hosts) else ()


def _ssh_needed(hosts: Sequence[str], search: Search) -> str:
    return f"ssh from {search.origin} to {words.listing(hosts)} got an answer only when it kept to small packets."
