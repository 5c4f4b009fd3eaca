"""Jobs that a user or the scheduler stopped, and the signs that such a job had already hung."""

import re
from datetime import datetime
from itertools import pairwise

from msgspec import structs

from rankcall.diagnose import agent_faults, fixes
from rankcall.diagnose.guesses import likely, numbered, proven
from rankcall.diagnose.locations import locations
from rankcall.diagnose.secondary_failures import is_timeout, said
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.exits import signal_name
from rankcall.logs.reconstruct.job import FIND_THE_RANK, LoggedJob, is_chore
from rankcall.logs.reconstruct.phase import Phase, phase
from rankcall.logs.reconstruct.raised import is_launchers
from rankcall.logs.rules import hang_causes, meeting
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.stacks import is_own, passes_through

# A job counts as hung if it was silent for this many seconds, and for this many times its usual pause.
SILENCE, PAUSES = 600, 20
MAX_CALLERS = 4
ZONE_STEP = 900  # Time zones differ by multiples of this many seconds.

_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)")
_MEETING = re.compile(
    r"torch/distributed/(?:rendezvous|elastic/rendezvous/\w+|elastic/utils/store)\.py:|:_store_based_barrier"
)
_WAITING = re.compile(r"distributed_c10d\.py:|torch/distributed/utils\.py:|torch/utils/file_baton\.py:")
_TIME_LIMIT = ("at its time limit", "Ask for more time, or save checkpoints and resume.")
_PREEMPTED = (
    "to make room for another",
    "Resume from the last checkpoint; Slurm's --requeue restarts the job for you.",
)
# The reasons of Slurm, PBS and LSF.
_REASONS = {
    "TIME LIMIT": _TIME_LIMIT,
    "walltime": _TIME_LIMIT,
    "RUNLIMIT": _TIME_LIMIT,
    "PREEMPTION": _PREEMPTED,
    "PREEMPT": _PREEMPTED,
    "JOB REQUEUE": ("to requeue it", "Resume from the last checkpoint."),
}
_CANCELLED = ("on request", "If you did not cancel it, the scheduler's record shows who did (`sacct -o State%30`).")


def interrupted(job: LoggedJob) -> Finding | None:
    """A signal to the launcher is the cause only if nothing had failed before it."""
    signalled, cancelled = job.log.first(Kind.SIGNALLED), job.log.first(Kind.CANCELLED)
    if cancelled and "FAILURE" in cancelled["why"]:
        return None
    pressed = [view for view in job.snapshot.ranks if view.raised and view.raised.type == "KeyboardInterrupt"]
    keyboard = any(trace.is_ctrl_c for trace in job.log.traces)
    signs = [one for one in (signalled, cancelled) if one]
    if not (signs or keyboard) or _failed_earlier(job, signs):
        return None
    if cancelled:
        scheduler = "Slurm" if cancelled["what"] else cancelled["scheduler"] or "LSF"
        when, fix = _REASONS.get(cancelled["why"].strip(), _CANCELLED)
        found = proven(Code.INTERRUPTED, f"{scheduler} stopped the job {when}", cancelled, fix=fix)
    else:
        signal = signal_name(signalled["signal"]) if signalled and signalled["signal"] else "SIGINT"
        host = job.topology.host(signalled.place.source) if signalled else ""
        found = agent_faults.interrupted(host, signal).noting(*map(str, signs))
        if not host:
            found = structs.replace(found, summary=f"the launcher received {signal}", nodes=[])
        if signal == "SIGHUP":
            found = structs.replace(found, fix="Start the job under tmux or a scheduler: torchrun overrides nohup.")
    progress = [f"Its last sign of progress was {one}" for one in job.log.all(Kind.PROGRESS)[-1:]]
    places = locations((view, view.raised.stack) for view in pressed if view.raised)
    return structs.replace(found, locations=places).noting(*progress)


def in_case_it_hung(job: LoggedJob, stopped: Finding) -> Finding:
    """The finding for an interruption, with the causes of a hang if the log shows no step, or a rank that waited."""
    waited = any(trace.is_ctrl_c and passes_through(trace.stack[:3], _WAITING) for trace in job.log.traces)
    at, sign = phase(job)
    closed = any(signal_name(one["signal"]) == "SIGHUP" for one in job.log.all(Kind.SIGNALLED))
    # A scheduler's signal ends the loader's workers, so a stack in the loader then shows no wait.
    waited = waited or (at is Phase.FETCHING and not job.log.first(Kind.CANCELLED))
    if closed or (job.trained and not waited):
        return stopped
    causes = hang_causes.of_a_wait(job, Phase.STARTING if at is Phase.UNKNOWN and not job.trained else at)[:4]
    seen = "A rank was waiting." if job.trained else "This log shows no training step."
    stood = [sign] if at.is_a_hint and sign and not job.log.first(Kind.PROGRESS, Kind.LOOP_BEGUN) else []
    stood += _callers(job)
    stopped = stopped.noting(*stood, f"{seen} If the job had hung, the usual causes are:", *numbered(causes))
    worked = stopped.fix if job.log.first(Kind.CANCELLED) else "If you stopped a job that worked, nothing is broken."
    hung = f"If it had hung: {causes[0].fix} {FIND_THE_RANK}" if at.is_a_hint else f"If it had hung: {FIND_THE_RANK}"
    return structs.replace(stopped, fix=f"{worked} {hung}")


def _callers(job: LoggedJob) -> list[str]:
    """The user's lines in the stack of the last process that printed one, if there are several."""
    stacks = (trace.stack for trace in reversed(job.log.traces) if trace.stack and not is_launchers(trace))
    own = [f"{frame.file}:{frame.line}" for frame in next(stacks, ()) if is_own(frame.file)][:MAX_CALLERS]
    return [f"A process stood at {', called from '.join(own)}."] if len(own) > 1 else []


def _failed_earlier(job: LoggedJob, signs: list[Match]) -> bool:
    def before(one: Match | None, file: str, line: int) -> bool:
        return one is not None and (one.place.file != file or line < one.place.line)

    first = min(signs, key=lambda one: one.place.line, default=None)
    if first is None:
        pressed = next(trace.place for trace in job.log.traces if trace.is_ctrl_c)
        types = {view.raised.type for view in job.own_faults if view.raised}
        errors = [trace.place for trace in job.log.traces if trace.raised and trace.raised.type in types]
        errors += [one.place for one in job.log.all(Kind.WORK, Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED)]
        return not all(place.follows(pressed) for place in errors) or (bool(job.own_faults) and not errors)
    scheduled = any(one["why"] for one in signs)
    if any(
        before(first, one.place.file, one.place.line) and "timeout" in one["what"] for one in job.log.all(Kind.WORK)
    ):
        return True
    # Other nodes feel the interruption as a lost peer, so only the signalled node's own file gives an order.
    ends = job.log.all(Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED, Kind.TASK_ENDED)
    earlier = [one for one in ends if first.place.follows(one.place) and not job.life.went_on(one.place)]
    # The scheduler's line may come after its signal has ended a rank.
    if any(not scheduled or (one.kind is not Kind.TASK_ENDED and one.number("status") != -15) for one in earlier):
        return True
    own = {view.raised.type for view in job.own_faults if view.raised and "killed by signal" not in said(view)}
    own |= {view.raised.type for view in job.snapshot.ranks if view.raised and is_timeout(view)}
    return any(
        trace.raised and trace.raised.type in own and before(first, trace.place.file, trace.place.line)
        for trace in job.log.traces
    ) or any(
        view.ending and view.ending.signal in ("SIGSEGV", "SIGBUS", "SIGILL", "SIGKILL") and ends and not scheduled
        for view in job.own_faults
    )


def hung_before(job: LoggedJob, stopped: Finding) -> Finding | None:
    """Users and time limits end jobs that hang. `stopped` is the finding for the interruption itself."""
    ended = f"Then {stopped.summary}."
    traces = [trace for trace in job.log.traces if trace.raised and trace.stack]
    if traces and not job.trained and all(passes_through(trace.stack, _MEETING) for trace in traces):
        causes = meeting.NEVER_MET
        summary = "the job hung at its start, waiting for ranks that never joined"
        where = f"{traces[0].place}: it was still waiting there."
        found = likely(Code.NODE_MISSING, summary, where, ended, causes=causes, fix=fixes.CHECK_THE_NODES)
    elif sign := _long_silence(job) or _ignored_ctrl_c(job) or _never_began(job):
        seen = phase(job)
        summary = f"the job hung {seen.phase.value}".rstrip() + ", and was then stopped"
        causes = hang_causes.of_a_wait(job, seen.phase)
        found = likely(Code.JOB_STALLED, summary, sign, seen.sign, ended, causes=causes, fix=FIND_THE_RANK)
    else:
        return None
    return structs.replace(found, locations=stopped.locations)


def _never_began(job: LoggedJob) -> str:
    """Ctrl-C that finds a rank waiting for others before the first step, or a time limit that ends the first step."""
    if job.trained:
        return ""
    waiting = (trace for trace in job.log.traces if trace.is_ctrl_c and passes_through(trace.stack[:3], _WAITING))
    if trace := next(waiting, None):
        return f"{trace.place}: Ctrl-C found a rank waiting, before any step was done."
    limit = any(_REASONS.get(one["why"].strip()) is _TIME_LIMIT for one in job.log.all(Kind.CANCELLED))
    begun = [one for one in job.log.all(Kind.LOOP_BEGUN)[-1:] if not is_chore(one) and job.ends_on(one.place, 2)]
    return "No step was done before the time limit." if limit and begun else ""


def _ignored_ctrl_c(job: LoggedJob) -> str:
    """Python raises KeyboardInterrupt within a step, unless the rank is blocked in native code."""
    deaf = [one for one in job.log.all(Kind.UNRESPONSIVE) if signal_name(one["signal"]) == "SIGINT"]
    return f"A rank did not react to Ctrl-C, as when it is blocked in a collective: {deaf[0]}" if deaf else ""


def _long_silence(job: LoggedJob) -> str:
    """The time from a log's last step to the stop, if the steps had been regular and nothing was printed after them."""
    stop = job.log.first(Kind.CANCELLED, Kind.SIGNALLED)
    steps = [one for one in job.log.all(Kind.PROGRESS) if stop and stop.place.follows(one.place)][-3:]
    times = [time for one in [*steps, stop] if one and (time := _time_of(one))]
    if len(times) < 4 or not job.ends_on(steps[-1].place, within=2):
        return ""
    *pauses, silence = ((later - earlier).total_seconds() for earlier, later in pairwise(times))
    usual = max(1, *pauses)
    if silence < max(SILENCE, PAUSES * usual) or silence % ZONE_STEP <= 2 * usual:
        return ""  # The two clocks may also be in different time zones.
    return f"It printed a step every {words.duration(usual)}, and then none for {words.duration(silence)}: {steps[-1]}"


def _time_of(line: Match) -> datetime | None:
    try:
        return datetime.fromisoformat("T".join(found.groups())) if (found := _TIME.search(line.text)) else None
    except ValueError:
        return None
