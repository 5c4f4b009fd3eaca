"""Causes outside the ranks: the scheduler, the kernel, a user's signal, a node that went away."""

import re

from msgspec import structs

from rankcall.diagnose import agent_faults
from rankcall.diagnose.locations import locations
from rankcall.diagnose.secondary_failures import has_failed, is_timeout, said
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.exits import signal_name
from rankcall.logs.reconstruct.job import RERUN, LoggedJob, guessed, likely, proven
from rankcall.logs.reconstruct.recovery import FAILURES
from rankcall.logs.reconstruct.snapshot import is_launchers
from rankcall.logs.reconstruct.topology import short
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import RankView

# slurmstepd's reasons.
_REASONS = {
    "TIME LIMIT": ("at its time limit", "Ask for more time (--time), or save checkpoints and resume."),
    "PREEMPTION": ("to make room for another", "Resume from the last checkpoint; --requeue restarts the job for you."),
    "JOB REQUEUE": ("to requeue it", "Resume from the last checkpoint."),
}
_MORE_MEMORY = (
    "Ask for more memory (--mem, the container's limit), or use less: fewer loader workers, "
    "and no full copy of the model or data in each rank."
)
_OTHER_GPU = "Take that node out of the job, and have the GPU reset or replaced."
# CUDA's errors, but for those that a program brings upon itself.
_DEVICE_ERROR = re.compile(r"(?:CUDA error: |Cuda failure )(?!.{0,6}(?:out of memory|device-side assert|invalid ))")
_CANCELLED = ("on request", "If you did not cancel it, `sacct -j JOB -o State%30` shows who did.")


def _was_killed(view: RankView) -> bool:
    return "signal: Killed" in said(view) or (not view.raised and bool(view.ending and view.ending.signal == "SIGKILL"))


def out_of_memory(job: LoggedJob) -> Finding | None:
    killed = [view for view in job.own_faults if _was_killed(view)]
    kills = job.log.all(Kind.OOM_KILL, Kind.KERNEL_KILL) if killed else job.log.all(Kind.OOM_KILL)
    if not kills or (job.own_faults and not killed):
        return None
    hosts = [one["host"] for one in kills if one["host"]] or [view.host for view in killed]
    # Slurm marks every task of the step as out of memory, whichever the kernel chose.
    ranks = [view.rank for view in killed if view.rank >= 0 and not job.topology.tasks_are_ranks]
    found = proven(
        Code.HOST_OUT_OF_MEMORY,
        f"the kernel killed {words.ranks(ranks) if ranks else 'a process of the job'} for lack of host memory",
        *kills[:3],
        nodes=list(dict.fromkeys(hosts)),
        fix=_MORE_MEMORY,
    )
    return structs.replace(found, ranks=ranks)


def gpu_fault(job: LoggedJob) -> Finding | None:
    one, faults = job.log.first(Kind.GPU_FAULT), job.own_faults
    if not one or not faults or not all(_DEVICE_ERROR.search(said(view)) for view in faults):
        return None
    return proven(Code.GPU_UNAVAILABLE, _xid(one), one, fix=_OTHER_GPU)


def _xid(one: Match) -> str:
    return f"the driver reported a hardware fault of a GPU (Xid {one['xid']})"


def kernel_log(job: LoggedJob) -> Finding | None:
    """A kernel's line that no rank's failure bears out. dmesg goes back to the boot, and speaks of all programs."""
    if job.own_faults or (job.life.ever_finished and not job.failed):
        return None
    if one := job.log.first(Kind.GPU_FAULT):
        code, summary, fix = Code.GPU_UNAVAILABLE, _xid(one), _OTHER_GPU
    elif one := job.log.first(Kind.KERNEL_KILL):
        code, summary, fix = Code.HOST_OUT_OF_MEMORY, "the kernel killed a process for lack of memory", _MORE_MEMORY
    else:
        return None
    doubt = "Nothing ties that line to this job: compare its time in `dmesg -T` with the job's."
    return likely(code, summary, one, doubt, causes=[], fix=fix)


def own_verdict(job: LoggedJob) -> Finding | None:
    """The job ran under rankcall, which saw more than the log shows."""
    lines = job.log.all(Kind.OWN_VERDICT)
    if not (one := next((one for one in reversed(lines) if one["code"] in list(Code)), None)):
        return None
    fix = next((other["fix"] for other in lines if other["fix"] and other.place.follows(one.place)), "")
    summary = one["summary"].removesuffix(" (likely, not proven)")
    source = f"{one.place}: rankcall's own verdict. `rankcall explain` on its run folder shows all of it."
    found = proven(Code(one["code"]), summary, source, fix=fix or f"See `rankcall explain {one['code']}`.")
    return found if summary == one["summary"] else guessed(found)


def node_failed(job: LoggedJob) -> Finding | None:
    found = job.log.all(Kind.NODE_FAILED)
    if not found or any(view.raised for view in job.own_faults):
        return None
    hosts = list(dict.fromkeys(one["host"] for one in found if one["host"]))
    return proven(
        Code.NODE_LOST,
        f"Slurm lost {words.listing(hosts) or 'a node'}",
        *found[:2],
        job.log.first(Kind.PEER_GONE),
        nodes=hosts,
        fix=f"Start the job again without that node (--exclude). `scontrol show node {''.join(hosts[:1]) or 'NODE'}` "
        "gives Slurm's reason.",
    )


def interrupted(job: LoggedJob) -> Finding | None:
    """A signal to the launcher is the cause only if nothing had failed before it."""
    signalled, cancelled = job.log.first(Kind.SIGNALLED), job.log.first(Kind.CANCELLED)
    pressed = [view for view in job.snapshot.ranks if view.raised and view.raised.type == "KeyboardInterrupt"]
    keyboard = any(trace.raised and trace.raised.type == "KeyboardInterrupt" for trace in job.log.traces)
    signs = [one for one in (signalled, cancelled) if one]
    if not (signs or keyboard) or _failed_earlier(job, signs):
        return None
    if cancelled:
        when, fix = _REASONS.get(cancelled["why"].strip(), _CANCELLED)
        found = proven(Code.INTERRUPTED, f"Slurm stopped the job {when}", cancelled, fix=fix)
    else:
        signal = signal_name(signalled["signal"]) if signalled else "SIGINT"
        host = job.topology.host(signalled.place.source) if signalled else ""
        found = agent_faults.interrupted(host, signal).noting(*map(str, signs))
        if not host:
            found = structs.replace(found, summary=f"the launcher received {signal}", nodes=[])
        if signal == "SIGHUP":
            found = structs.replace(found, fix="Start the job under tmux or a scheduler: torchrun overrides nohup.")
    progress = [f"Its last sign of progress was {one}" for one in job.log.all(Kind.PROGRESS)[-1:]]
    places = locations((view, view.raised.stack) for view in pressed if view.raised)
    return structs.replace(found, locations=places).noting(*progress)


def _failed_earlier(job: LoggedJob, signs: list[Match]) -> bool:
    def before(one: Match | None, file: str, line: int) -> bool:
        return one is not None and (one.place.file != file or line < one.place.line)

    first = min(signs, key=lambda one: one.place.line, default=None)
    if first is None:
        return bool(job.own_faults or job.log.first(Kind.WORK))
    scheduled = any(one["why"] for one in signs)
    if any(
        before(first, one.place.file, one.place.line) and "timeout" in one["what"] for one in job.log.all(Kind.WORK)
    ):
        return True
    # Other nodes feel the interruption as a lost peer, so only the signalled node's own file gives an order.
    ends = job.log.all(Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED, Kind.TASK_ENDED)
    if not scheduled and any(first.place.follows(one.place) for one in ends):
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


def peer_vanished(job: LoggedJob) -> Finding | None:
    """Ranks lost a peer, and no rank in these logs failed by itself."""
    gone = job.log.first(Kind.PEER_GONE, Kind.RENDEZVOUS_LOST)
    killed = [one for one in job.log.all(Kind.TASK_ENDED) if one["how"].strip() == "Killed"]
    lost = [one for one in job.log.all(Kind.SSH_FAILED) if one["host"] and job.trained]
    silent = _silent_nodes(job)
    peers = {short(one["peer"]) for one in job.log.all(Kind.PEER_GONE)}
    addresses = {short(one["host"]): one["address"] for one in job.log.all(Kind.NCCL_ADDRESS)}
    named = [host for host in silent if {short(host), addresses.get(short(host))} & peers]
    hosts = [one["host"] for one in [*killed, *lost]] or named or (silent if len(silent) == 1 else [])
    causes = [
        (Code.NODE_LOST, "the host went down, was preempted or lost its network, or its launcher was killed"),
        (Code.RANK_CRASHED, "a rank there failed, and its log is not among these"),
    ]
    if hosts:
        summary = f"{words.listing(hosts)} fell silent, and the other ranks then failed"
        fix = "Look at that host: `last -x reboot` and `dmesg -T` show a restart or a kill."
        real = [host for host in hosts if " " not in host]
        return likely(Code.NODE_LOST, summary, *killed[:1], *lost[:1], gone, causes=causes, nodes=real, fix=fix)
    if job.log.first(Kind.RENDEZVOUS_LOST) and job.trained:
        fix = "Read the main node's log, and look at that host."
        return likely(Code.NODE_LOST, "the node that hosts the rendezvous went away", gone, causes=causes, fix=fix)
    return None


def _silent_nodes(job: LoggedJob) -> list[str]:
    """Nodes whose lines are here and show no end, while others failed in communication."""
    if not any(map(has_failed, job.snapshot.ranks)) or not job.trained or job.log.thinned:
        return []
    ended = {one.place.source for one in job.log.all(*FAILURES, Kind.FINISHED, Kind.WORKER_SUCCEEDED, Kind.STOPPING)}
    ended |= {trace.place.source for trace in job.log.traces}
    reported = {short(one["host"]) for one in job.log.all(Kind.TASK_ENDED)}
    reported |= {short(host) for source in ended for host in job.topology.hosts.get(source, [])}
    nodes = {place.source for place in job.log.speakers if place.task is not None or place.host} | {*job.topology.hosts}
    failed = {view.rank for view in job.snapshot.ranks if has_failed(view)}
    named = [(one.place.source, one.number("rank")) for one in job.log.all(Kind.MENTION)]
    # A file is another node's if it speaks only of ranks that are heard nowhere else.
    nodes |= {source for source, _ in named} - {source for source, rank in named if rank in failed}
    if job.topology.tasks_are_ranks and not job.log.first(Kind.PEER_GONE):
        return []  # A silent task may be a rank that is merely busy.
    return sorted(
        {job.topology.name(source) for source in nodes - ended if short(job.topology.host(source)) not in reported}
    )


def launcher_failed(job: LoggedJob) -> Finding | None:
    """An error of the launcher's own that no other rule knows."""
    if any(map(has_failed, job.snapshot.ranks)):
        return None
    traces = [trace for trace in job.log.traces if trace.raised and is_launchers(trace)]
    sign = job.log.first(*FAILURES)
    if traces and (raised := traces[0].raised) and "ChildFailedError" not in raised.type:
        headline = f"{raised.type}: {raised.message}".partition("\n")[0][:200]
        return likely(Code.CAUSE_UNKNOWN, f"the launcher failed with {headline}", traces[0].place, causes=[], fix=RERUN)
    summary = "the job failed, but this part of its output does not show why"
    return likely(Code.CAUSE_UNKNOWN, summary, sign, causes=[], fix="Pass the whole output of every node. " + RERUN)
