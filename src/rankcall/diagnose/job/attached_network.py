"""For `rankcall attach`: ranks that all wait because a host, or the path to it, does not answer."""

from collections.abc import Sequence

from rankcall.diagnose.hang import call_names
from rankcall.diagnose.locations import locations
from rankcall.model import words
from rankcall.model.attach import SampledJob, Search
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Severity
from rankcall.model.ranks import RankView

USUAL_MTU = 1500
FIRST_FREE_PORT = 1024  # Backends listen above it. Below are services such as a tracker's HTTPS, which may be blocked.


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
    places = locations((view, view.stack) for view in waiting)[:4]
    waits = call_names.verb([view.rank for view in waiting], "waits", "wait")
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
    if first.mtu > USUAL_MTU and first.backlog > USUAL_MTU and (first.address in names or search.stalled):
        code, summary = Code.MTU_MISMATCH, f"{waits}, and large packets from {host} do not seem to reach {peer}"
        evidence.append(f"The interface's MTU is {first.mtu}, and ssh, whose first packets are small, could connect.")
        fix = (
            f"Try `ping -M do -s {first.mtu - 48} {first.address}` on {host}. If it fails, set the MTU to {USUAL_MTU}."
        )
    else:
        code, summary = Code.DATA_PATH_BLOCKED, f"{waits}, and packets from {host} to {peer} get no answer"
        fix = "See whether that host is up. Ranks use ports that the kernel picks, so open all TCP ports between nodes."
    return Finding(code=code, summary=summary, locations=places, evidence=evidence, fix=fix)
