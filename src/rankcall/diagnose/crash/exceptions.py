"""Findings for ranks that failed by themselves: an exception, a fatal signal, an exit status or a kill."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose import fixes, remedies
from rankcall.diagnose.candidates import ALTERED, ONE_RANK_CALL, SAME_GPU
from rankcall.diagnose.crash import wording
from rankcall.diagnose.crash.general_fixes import general_fix
from rankcall.diagnose.guesses import likely, proven
from rankcall.diagnose.remedies import Remedy
from rankcall.diagnose.secondary_failures import said
from rankcall.model.codes import Code
from rankcall.model.failures import Raised
from rankcall.model.finding import Finding
from rankcall.model.ranks import JobSnapshot, RankView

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
    "SIGKILL": "The usual sender is the kernel, when the host or the container is out of memory: `dmesg -T` shows its "
    f"kills. {fixes.HOST_MEMORY}",
    "SIGHUP": "Its terminal or ssh connection closed. Start the job under tmux or a scheduler.",
    "SIGPIPE": "It wrote to a pipe whose reader had gone. Keep the reader of the job's output running.",
    "SIGXCPU": "It used up its CPU time. Raise `ulimit -t`.",
    "SIGXFSZ": "It wrote a file beyond the size limit. Raise `ulimit -f`.",
}
_DESCRIPTIONS = {"Hangup": "SIGHUP", "Terminated": "SIGTERM", "Interrupt": "SIGINT"}  # strsignal's words.
_WORKER_SIGNALLED = re.compile(rf"DataLoader worker \(pid \d+\) is killed by signal: ({'|'.join(_DESCRIPTIONS)})")
_OTHER_SENDER = "Find what sent the signal: a user, the scheduler or another program."
# CUDA reports a kernel's error at some later call, whichever that happens to be.
_REPORTED_LATE = {
    Remedy.INDEX_OUT_OF_RANGE: "hit a device-side assert: a check failed inside a GPU kernel",
    Remedy.ASYNCHRONOUS_CUDA: "had a GPU kernel fail",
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


def failed_alike(one: RankView, other: RankView) -> bool:
    """Whether two ranks ended in one way, or raised one type of exception at the same line or with the same words."""
    if not one.raised or not other.raised:
        endings = {view.ending and (view.ending.signal, view.ending.status) for view in (one, other)}
        return one.raised is other.raised and len(endings) == 1
    lines = {tuple((frame.function, frame.line) for frame in raised.stack[:1]) for raised in (one.raised, other.raised)}
    return one.raised.type == other.raised.type and (len(lines) == 1 or gist(one.raised) == gist(other.raised))


def gist(raised: Raised) -> tuple[str, str]:
    """An exception's type and the start of its message, without the numbers, which differ from rank to rank."""
    return raised.type, re.sub(r"\d+", "", raised.message.partition("\n")[0])[:60]


def own_failure(views: Sequence[RankView], snapshot: JobSnapshot) -> Finding:
    """The finding for ranks that failed alike."""
    first, who = views[0], wording.who(views)
    if first.raised and first.raised.type.endswith(".ModelMismatchError"):  # Our Accelerator raises it on every rank.
        summary = "`prepare` got different models on different ranks"
        found = proven(Code.MODEL_MISMATCH, summary, *first.raised.message.splitlines(), fix=fixes.SAME_MODEL)
        return _blaming_nobody(found, views, snapshot)
    advice = remedies.for_error(views, snapshot)
    if advice and advice.remedy in _REPORTED_LATE:
        doubt = "The kernel was started earlier: the error only came to light here, so this line may be innocent."
        found = proven(Code.RANK_CRASHED, f"{who} {_REPORTED_LATE[advice.remedy]}", *wording.quoted(first), fix="")
        found = wording.blaming(found, views, snapshot)
        places = [structs.replace(place, role="reported at") for place in found.locations]
        found = structs.replace(found.noting(doubt) if places else found, locations=places)
    else:
        code, what, fix = _describe(first, len(views) > 1)
        origin = wording.raised_at(first.raised) if first.raised and code is Code.RANK_CRASHED else []
        found = Finding(code=code, summary=f"{who} {what}", evidence=[*wording.quoted(first, True), *origin], fix=fix)
        found = wording.blaming(found, views, snapshot)
    return remedies.advised(found, advice)


def got_garbage(view: RankView) -> bool:
    """Whether a rank failed on bytes that came out of a collective and make no sense."""
    decoding = view.raised and any(frame.function in _DECODES_COLLECTIVE for frame in view.raised.stack)
    return bool(decoding and _GARBAGE.search(said(view)))


def garbage(views: Sequence[RankView], snapshot: JobSnapshot) -> Finding:
    found = likely(
        Code.DATA_CORRUPTED,
        f"{wording.who(views)} received garbage from a collective",
        *wording.quoted(views[0])[:1],
        "Nothing shows that the ranks were out of step.",
        causes=[ALTERED, ONE_RANK_CALL, SAME_GPU],
        fix="",
    )
    return _blaming_nobody(found, views, snapshot)


def _blaming_nobody(found: Finding, views: Sequence[RankView], snapshot: JobSnapshot) -> Finding:
    return structs.replace(found, locations=wording.blaming(found, views, snapshot).locations)


def _describe(view: RankView, several: bool) -> tuple[Code, str, str]:
    signal, status = (view.ending.signal, view.ending.status) if view.ending else ("", None)
    if view.raised and view.raised.type == "KeyboardInterrupt":
        signal = "SIGINT"
    elif view.raised and (struck := _WORKER_SIGNALLED.search(view.raised.message)):
        signal = _DESCRIPTIONS[struck[1]]  # It was sent to the whole process group, and the worker went first.
    elif view.raised:
        fix = "The program itself raised this error. Its message and traceback say what to change."
        return Code.RANK_CRASHED, f"raised {wording.headline(view.raised)}", general_fix(said(view, False)) or fix
    if signal in _FAULTS:
        fix = (
            "Native code failed. Check that compiled packages match this torch and this CPU. If no line is shown, "
            "PYTHONFAULTHANDLER=1 prints it next time."
        )
        if signal == "SIGABRT" and "what():" in said(view):
            fix = (
                "Native code raised the error after `what():`, and nothing caught it. That message says what to change."
            )
        return Code.RANK_CRASHED, f"crashed with {_FAULTS[signal]} ({signal})", general_fix(said(view)) or fix
    if signal:
        what = f"{'were' if several else 'was'} killed from outside, by {signal}"
        return Code.RANK_KILLED, what, _SENDERS.get(signal, _OTHER_SENDER)
    what = f"exited with status {status}" if status else "failed"
    return Code.RANK_CRASHED, what, "The program chose to stop. Its reason should be in the rank's own output."
