"""Leaves out the errors that came after a job had failed or been stopped, and only followed from that."""

import re
from collections.abc import Iterable, Sequence

from msgspec import structs

from rankcall.logs.model import Kind, Match, ParsedLog, Place, Trace
from rankcall.logs.reconstruct.raised import is_launchers

# What launchers and ranks print when they try to meet. After the end it is about a node that has already left.
_MEETING = (
    Kind.RENDEZVOUS_LOST,
    Kind.RENDEZVOUS_TIMEOUT,
    Kind.DIAL_FAILED,
    Kind.NAME_UNKNOWN,
    Kind.CLIENTS_MISSING,
    Kind.PORT_TAKEN,
    Kind.SSH_FAILED,
)
# A job's script goes on to its next command, which may lack what the job should have made.
_NEXT_COMMAND = (Kind.BAD_SETTING, Kind.NO_PROGRAM, Kind.SHELL_ERROR)
_AFTER_A_STOP = (Kind.NCCL_DIAL_FAILED, Kind.GLOO_DIAL_FAILED, Kind.RDMA_FAILED, Kind.SHELL_SAW_SIGNAL)
_THE_STOP_ITSELF = re.compile(r"SignalException|KeyboardInterrupt")
# What a rank raises when its launcher's SIGTERM reaches its loader's workers first.
_TORN_DOWN = re.compile(
    r"killed by signal: Terminated|\) exited unexpectedly|^(?:BrokenPipe|ConnectionReset|ConnectionRefused|EOF)Error"
)
_STRUCK_DEAD = (-9, -11, -7)  # SIGKILL, SIGSEGV and SIGBUS give a rank no time to print anything.


def without_aftermath(parsed: ParsedLog) -> ParsedLog:
    stops = first_places(one for one in parsed.all(Kind.SIGNALLED, Kind.CANCELLED) if "FAILURE" not in one["why"])
    timeouts = first_places(one for one in parsed.all(Kind.WORK) if "timeout" in one["what"])
    matches = dict(parsed.matches)
    for kind in (*_MEETING, *_NEXT_COMMAND, *_AFTER_A_STOP):
        ends = [stops] if kind in _AFTER_A_STOP else [stops, timeouts]
        matches[kind] = [one for one in parsed.all(kind) if not any(_is_after(one.place, end) for end in ends)]
    if _left_after_its_report(parsed):
        matches[Kind.RENDEZVOUS_LOST] = []
    shutdowns = _shutdowns(parsed)

    def follows_the_end(trace: Trace) -> bool:
        if not trace.raised or _THE_STOP_ITSELF.search(trace.raised.type):
            return False
        if is_launchers(trace):
            return _is_after(trace.place, stops)
        return any(_is_of_the_shutdown(trace, *shutdown) for shutdown in shutdowns.get(trace.place.source, [])[:64])

    return structs.replace(parsed, matches=matches, traces=[one for one in parsed.traces if not follows_the_end(one)])


def first_places(matches: Iterable[Match]) -> dict[str, Place]:
    """The first place in each file."""
    return {one.place.file: one.place for one in sorted(matches, key=lambda one: -one.place.line)}


def _is_after(place: Place, firsts: dict[str, Place]) -> bool:
    return place.file in firsts and place.follows(firsts[place.file])


def _left_after_its_report(parsed: ParsedLog) -> bool:
    """Whether a launcher reported its rank's failure while all was still connected.

    It then exits, and the rendezvous that it hosts goes with it.
    """
    lost = first_places(parsed.all(Kind.RENDEZVOUS_LOST, Kind.PEER_GONE))
    return any(not _is_after(one.place, lost) for one in parsed.all(Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED))


def _shutdowns(parsed: ParsedLog) -> dict[str, Sequence[tuple[Place, Match]]]:
    """By source, where each launcher began to stop its ranks, and its report of the failure that made it do so."""
    begun = {(one.place.source, one.place.pid): one.place for one in reversed(parsed.all(Kind.STOPPING, Kind.KILLING))}
    found: dict[str, list[tuple[Place, Match]]] = {}
    for report in parsed.all(Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED):
        if start := begun.get((report.place.source, report.place.pid)):
            found.setdefault(start.source, []).append((start, report))
    return dict(found)


def _is_of_the_shutdown(trace: Trace, start: Place, report: Match) -> bool:
    during = trace.place.file == start.file and start.line < (trace.start or trace.place.line) < report.place.line
    return during and (report.number("status") in _STRUCK_DEAD or bool(_TORN_DOWN.search(str(trace.raised))))
