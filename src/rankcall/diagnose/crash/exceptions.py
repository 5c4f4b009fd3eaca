"""Findings for ranks that failed by themselves: an exception, a fatal signal, an exit status or a kill."""

import re
from collections.abc import Sequence

from rankcall.diagnose.locations import locations
from rankcall.diagnose.secondary_failures import said
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.failures import Raised
from rankcall.model.finding import Certainty, Finding
from rankcall.model.ranks import RankView

LONGEST_HEADLINE = 200
MAX_MESSAGE_LINES = 6

# Signals that a process brings upon itself. Any other was sent to it.
_FAULTS = {
    "SIGSEGV": "a segmentation fault",
    "SIGABRT": "an abort",
    "SIGBUS": "a bus error",
    "SIGILL": "an illegal instruction",
    "SIGFPE": "an arithmetic fault",
    "SIGTRAP": "a trap",
    "SIGSYS": "a forbidden system call",
}
_SENDERS = {
    "SIGPIPE": "It wrote to a pipe whose reader had gone. Keep the reader of the job's output running.",
    "SIGXCPU": "It used up its CPU time. Raise `ulimit -t`.",
    "SIGXFSZ": "It wrote a file beyond the size limit. Raise `ulimit -f`.",
}
_DECODES_COLLECTIVE = {
    "_tensor_to_object", "all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list",
    "synchronize_rng_state", "synchronize_rng_states",
}  # fmt: skip
# An object collective first exchanges the lengths of its pickles, and then allocates the largest.
_GARBAGE = re.compile(
    r"UnpicklingError|EOFError|UnicodeDecodeError|unsupported pickle protocol|Invalid mt19937 state"
    r"|more than 1EB|allocate (?:\d{5,}\.\d+ GiB|\d{14,} bytes)|size calculation overflowed|negative dimension"
)


def manner(view: RankView) -> object:
    """Equal for ranks that failed in the same way."""
    if view.raised:
        return view.raised.type, [(frame.function, frame.line) for frame in view.raised.stack[:1]]
    return view.ending and (view.ending.signal, view.ending.status)


def own_failure(views: Sequence[RankView]) -> Finding:
    """The finding for ranks that failed in one `manner`."""
    first = views[0]
    ranks, hosts = sorted(view.rank for view in views), list(dict.fromkeys(view.host for view in views if view.host))
    ranks = [rank for rank in ranks if rank >= 0]  # A log may not show which rank spoke.
    who = (words.ranks(ranks) if ranks else "a rank") + (f" on {words.listing(hosts, 3)}" if hosts else "")
    places = locations((view, view.raised.stack if view.raised else view.stack) for view in views)
    if first.raised and got_garbage(first):
        return Finding(
            code=Code.DATA_CORRUPTED,
            certainty=Certainty.LIKELY,
            summary=f"{who} received garbage from a collective",
            locations=places,
            evidence=[_headline(first.raised), "Nothing shows that the ranks were out of step."],
            fix="Run `rankcall test` with the same flags: it verifies every payload and names a bad link or GPU pair.",
        )
    if first.raised and first.raised.type.endswith(".ModelMismatchError"):  # Our Accelerator raises it on every rank.
        summary, *evidence = first.raised.message.splitlines() or ["`prepare` got different models"]
        fix = evidence.pop() if evidence else "Build the same model on every rank."
        return Finding(code=Code.MODEL_MISMATCH, summary=summary, locations=places, evidence=evidence, fix=fix)
    code, what, fix = _describe(first, "that line" if places else "the rank's own output above", len(views) > 1)
    evidence = [*(_details(first.raised) if first.raised else []), *first.last_words]
    return Finding(
        code=code, summary=f"{who} {what}", nodes=hosts, ranks=ranks, locations=places, evidence=evidence, fix=fix
    )


def got_garbage(view: RankView) -> bool:
    """Whether a rank failed on bytes that came out of a collective and make no sense."""
    decoding = view.raised and any(frame.function in _DECODES_COLLECTIVE for frame in view.raised.stack)
    return bool(decoding and _GARBAGE.search(said(view)))


def _describe(view: RankView, clue: str, several: bool) -> tuple[Code, str, str]:
    signal, status = (view.ending.signal, view.ending.status) if view.ending else ("", None)
    was = "were" if several else "was"
    if view.raised and view.raised.type == "KeyboardInterrupt":
        signal = "SIGINT"
    elif view.raised:
        return Code.RANK_CRASHED, f"raised {_headline(view.raised)}", f"Mend the error, starting from {clue}."
    if signal in _FAULTS:
        fix = f"Native code failed. Start from {clue}, and check that compiled packages match this torch and CPU."
        return Code.RANK_CRASHED, f"crashed with {_FAULTS[signal]} ({signal})", fix
    if signal:
        fix = "Find what sent the signal: a user, the scheduler or a memory limit. `dmesg -T` shows the kernel's kills."
        return Code.RANK_KILLED, f"{was} killed by {signal}, which rankcall did not send", _SENDERS.get(signal, fix)
    what = f"exited with status {status}" if status else "failed"
    return Code.RANK_CRASHED, what, f"The program chose to stop. Find its reason, starting from {clue}."


def _headline(raised: Raised) -> str:
    first = raised.message.strip().partition("\n")[0]
    first = first if len(first) <= LONGEST_HEADLINE else first[:LONGEST_HEADLINE] + "..."
    return f"{raised.type}: {first}" if first else raised.type


def _details(raised: Raised) -> list[str]:
    """The end of a long message, which is where a loader worker's traceback puts its own error."""
    rest = [line for line in raised.message.strip().splitlines()[1:] if line.strip()]
    return [*rest[-MAX_MESSAGE_LINES:], *(f"Caused by {cause}" for cause in raised.causes)]
