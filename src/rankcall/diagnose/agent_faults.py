"""Findings about the launchers themselves: one was interrupted, has died, or is out of reach."""

import traceback
from collections.abc import Sequence

from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity

_REPORT_IT = "This is a bug in rankcall: please report it, with the output of `rankcall env`."
_USUAL_SENDERS = {
    "SIGINT": ("That is Ctrl-C.", "Nothing is broken. Start the job again when you want it."),
    "SIGHUP": (
        "A terminal or ssh connection sends it when it closes.",
        "Start the job under nohup, tmux or a scheduler.",
    ),
}
_OTHER_SENDER = (
    "Schedulers send it at a time limit, a preemption or a cancellation.",
    "If you did not stop the job, look at the scheduler's record of it.",
)


def interrupted(host: str, signal: str) -> Finding:
    evidence, fix = _USUAL_SENDERS.get(signal, _OTHER_SENDER)
    summary = f"the launcher on {host} received {signal}"
    return Finding(code=Code.INTERRUPTED, summary=summary, nodes=[host], evidence=[evidence], fix=fix)


def died(host: str, ranks: Sequence[int]) -> Finding:
    return Finding(
        code=Code.NODE_LOST,
        summary=f"the launcher on {host} was killed",
        nodes=[host],
        ranks=list(ranks),
        evidence=[f"It ended with no message, as after SIGKILL. rankcall then stopped {words.ranks(ranks)}."],
        fix="Find what killed it: a user, the scheduler or a memory limit. `dmesg -T` shows the kernel's kills.",
    )


def cannot_restart(hosts: Sequence[str]) -> Finding:
    return Finding(
        code=Code.NODE_LOST,
        summary=f"the ranks cannot be started again without {words.listing(hosts)}",
        nodes=list(hosts),
        evidence=["The launcher there has stopped answering."],
        fix="Look at that host, then start the job again on every node.",
    )


def out_of_reach(hosts: Sequence[str]) -> Finding:
    return degraded(
        f"no contact with the launcher on {words.listing(hosts)}; the job goes on",
        "Until contact returns, each side watches only its own ranks.",
        fix="If this lasts, look at that host and at the network between the nodes.",
    )


def back_in_reach(hosts: Sequence[str]) -> Finding:
    return degraded(f"contact with the launcher on {words.listing(hosts)} is back", fix="").at(Severity.NOTE)


def degraded(summary: str, *evidence: str, fix: str) -> Finding:
    """rankcall's own trouble, which never stops a job."""
    return Finding(code=Code.WATCH_DEGRADED, severity=Severity.WARNING, summary=summary, evidence=evidence, fix=fix)


def own_fault(doing: str, error: BaseException) -> Finding:
    return degraded(f"rankcall failed while {doing}; the job goes on", _quote(error), fix=_REPORT_IT)


def own_failure(host: str, error: BaseException) -> Finding:
    summary = f"rankcall itself failed on {host}"
    return Finding(code=Code.CAUSE_UNKNOWN, summary=summary, nodes=[host], evidence=[_quote(error)], fix=_REPORT_IT)


def _quote(error: BaseException) -> str:
    places = [f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
    return f"{type(error).__name__}: {error} (in {' > '.join(places[-4:])})"


def cannot_start(host: str, program: str, reason: str) -> Finding:
    return Finding(
        code=Code.CONFIG_INVALID,
        summary=f"{host} cannot start {program}: {reason}",
        nodes=[host],
        fix="Check that the file is there and can be run. With --no_python, a script needs a #! line.",
    )


def no_store(host: str, python: str, reason: str) -> Finding:
    return Finding(
        code=Code.CONFIG_INVALID,
        summary=f"{host} cannot host torch's store with {python}, and the ranks are waiting for it",
        nodes=[host],
        evidence=[reason],
        fix="Give --python an interpreter that has torch 2.1 or later.",
    )


def watching_alone(host: str, port: int) -> Finding:
    return degraded(
        f"{host} has not met the other nodes' watchdogs, so it watches only its own ranks",
        f"They meet on TCP port {port} of the main node.",
        fix=f"Run `rankcall watch` on every node, and let them through the firewall to port {port}.",
    )


def nothing_watched(program: str) -> Finding:
    return degraded(
        f"no rank was ever watched: {program} started no Python process with a RANK here",
        "Ranks on another host or in a container are out of sight, as are those of `python -I` or `-S`.",
        fix="Put `rankcall` directly in front of the launcher, on the host and in the container where the ranks run.",
    )


def failed_unexplained(host: str, program: str, code: int, silent: Sequence[int] = ()) -> Finding:
    """Another launcher has failed, and no rank has said why. `silent` ended with no message, in this order."""
    return Finding(
        code=Code.CAUSE_UNKNOWN,
        certainty=Certainty.LIKELY,
        summary=f"{program} on {host} " + (f"exited with status {code}" if code > 0 else f"died of signal {-code}"),
        evidence=[f"Ended with no message, as after a signal: {words.ranks(silent)}."] if silent else [],
        fix="Its own output above says more, and `rankcall explain` can read that output from a file.",
    )
