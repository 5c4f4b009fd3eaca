"""Failures with no traceback: the shell's own errors, and an error that a program printed before it exited."""

from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.crash import host_causes, wording
from rankcall.diagnose.crash.general_fixes import general_fix
from rankcall.diagnose.guesses import guessed, proven
from rankcall.diagnose.remedies.signs import remedy_for
from rankcall.diagnose.secondary_failures import has_failed
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.aftermath import first_places
from rankcall.logs.reconstruct.job import RERUN, LoggedJob
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding
from rankcall.model.ranks import UNKNOWN_RANK, RankView

QUOTED_LINES = 3

_EXITS = (Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED, Kind.TASK_ENDED, Kind.COMMAND_FAILED)
_COULD_NOT_RUN = (126, 127)  # The statuses that a shell gives a command that it cannot run or find.
_ACT_ON_IT = (
    "Change what that message names. If your program caught an exception there, `traceback.print_exc()` in its "
    "`except` block shows the line that raised it."
)


def shell_error(job: LoggedJob) -> Finding | None:
    """A script goes on after most of its errors, so one counts only if the job ends on it."""
    one = next(reversed(job.log.all(Kind.SHELL_ERROR)), None)
    if not one or job.own_faults or any(view.raised or view.last_words for view in job.snapshot.ranks):
        return None
    later = any(line["error"] and line.place.follows(one.place) for line in _before_the_report(job))
    statuses = {status for report in job.log.all(*_EXITS) if (status := report.number("status"))}
    passed_on = bool(one["command"] and statuses.intersection(_COULD_NOT_RUN))
    fatal = bool(one["fatal"]) and (bool(statuses) or not job.trained)
    if later or not (fatal or statuses) or not job.ends_on(one.place):
        return None
    where = f"line {one['line']} of {one['script'].rpartition('/')[2]}"
    if one["fatal"]:
        fix = f"Correct {where}: look for an open quote or bracket, or a variable that is not set."
    elif one["command"].startswith("-"):
        fix = (
            "The shell took a flag for a command. End the line before it with a backslash, with no space, "
            "comment or blank line after it."
        )
    else:
        fix = (
            f"Correct {where}, or make `{one['command']}` available on every node: check the path, its permissions "
            "and that the environment is activated in the script."
        )
    found = proven(Code.CONFIG_INVALID, f"the shell failed at {where}: {one['error']}", one, fix=fix)
    return found if passed_on or fatal else guessed(found)


def mpi_abort(job: LoggedJob) -> Finding | None:
    """Some programs also end their work that way, with the code 0."""
    lines = job.log.all(Kind.MPI_ABORT)
    one = next((line for line in lines if line["rank"] and not job.life.went_on(line.place)), None)
    if not one or {line["status"] for line in lines if line["status"]} == {"0"}:
        return None
    fix = f"Read that rank's output just before the call, where a program usually gives its reason. {RERUN}"
    # MPI counts within the communicator, so only the world's numbers are the job's ranks.
    ranks = [int(one["rank"])] if "MPI_COMM_WORLD" in one.text else []
    summary = f"{words.ranks(ranks or [UNKNOWN_RANK])} ended the job with MPI_Abort"
    found = structs.replace(proven(Code.RANK_CRASHED, summary, one, fix=fix), ranks=ranks)
    return printed_error(found, job) or found.noting(*last_lines(job))


def printed_error(found: Finding, job: LoggedJob) -> Finding | None:
    """`found` says only that the job failed. This adds the reason, if the last lines before that read like one."""
    errors = [one for one in _before_the_report(job) if one["error"]][-QUOTED_LINES:]
    if not errors:
        return None
    failed = next(filter(has_failed, job.snapshot.ranks), RankView(rank=UNKNOWN_RANK, host=""))
    one, code, fix = errors[-1], found.code, _ACT_ON_IT
    for line in reversed(errors):
        known = host_causes.host_cause([structs.replace(failed, last_words=[line.text])], job.snapshot)
        remedy = remedy_for(line.text)
        if advice := known.fix if known else remedy.value if remedy else general_fix(line.text):
            one, code, fix = line, known.code if known else code, advice
            break
    summary = f"{found.summary}, after the job had printed: {wording.shortened(one.text)}"
    doubt = "There is no traceback, so only its place in the log ties that line to the failure."
    return guessed(structs.replace(found, code=code, summary=summary, fix=fix).noting(*map(str, errors), doubt))


def with_error_before_a_hang(found: Finding, job: LoggedJob) -> Finding:
    """A rank that catches an error and goes on is often the one that the others then wait for."""
    timeout = job.log.first(Kind.WORK)
    if not timeout or job.own_faults or found.certainty is Certainty.PROVEN:
        return found
    errors = [one for one in job.log.all(Kind.LAST_OUTPUT) if one["error"] and timeout.place.follows(one.place)]
    return structs.replace(found, evidence=[*(f"Before the timeout: {one}" for one in errors[-1:]), *found.evidence])


def last_lines(job: LoggedJob) -> list[str]:
    return [f"Just before: {one}" for one in _before_the_report(job)[:QUOTED_LINES]]


def _before_the_report(job: LoggedJob) -> Sequence[Match]:
    first = first_places(job.log.all(*_EXITS, Kind.SUMMARY))
    return [one for one in job.log.all(Kind.LAST_OUTPUT) if not one.place.follows(first.get(one.place.file, one.place))]
