"""Causes outside the ranks: the scheduler, the kernel, a launcher that failed, a node that went away."""

import re

from msgspec import structs

from rankcall.diagnose import fixes, remedies
from rankcall.diagnose.candidates import NODE_LOST, PEER_DIED
from rankcall.diagnose.crash import own_fault, wording
from rankcall.diagnose.guesses import guessed, likely, proven
from rankcall.diagnose.host.hardware_faults import drain_fix
from rankcall.diagnose.host.xids import XIDS
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, said
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import LoggedJob
from rankcall.logs.reconstruct.raised import is_launchers
from rankcall.logs.reconstruct.recovery import FAILURES
from rankcall.logs.reconstruct.topology import short
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import UNKNOWN_RANK, RankView

# CUDA's errors, but for those that a program brings upon itself.
_DEVICE_ERROR = re.compile(r"(?:CUDA error: |Cuda failure )(?!.{0,6}(?:out of memory|device-side assert|invalid ))")
# What a launcher raises when it passes on a rank's failure, a signal, or a wait for other nodes.
_PASSED_ON = re.compile(
    r"ChildFailedError|SignalException|Process(?:Exited|Raised)Exception|CalledProcessError|KeyboardInterrupt"
    r"|Rendezvous\w*Error|Dist\w*Error"
)
_VANISHED = [NODE_LOST._replace(fix=""), PEER_DIED]


def out_of_memory(job: LoggedJob) -> Finding | None:
    """The scheduler's word of an OOM kill, where it cannot be tied to a rank. The live rules have the other case."""
    kills = job.log.all(Kind.OOM_KILL)
    struck = any(view.ending and view.ending.signal == "SIGKILL" for view in job.own_faults)
    # Slurm marks every task of the step as out of memory, whichever the kernel chose.
    if not kills or (job.own_faults and not (struck and job.topology.tasks_are_ranks)):
        return None
    summary = "the kernel killed a process of the job for lack of host memory"
    hosts = list(dict.fromkeys(one["host"] for one in kills))
    return proven(Code.HOST_OUT_OF_MEMORY, summary, *kills[:3], nodes=hosts, fix=fixes.HOST_MEMORY)


def gpu_fault(job: LoggedJob) -> Finding | None:
    one, faults = job.log.first(Kind.GPU_FAULT), job.own_faults
    if not one or not faults or not all(_DEVICE_ERROR.search(said(view)) for view in faults):
        return None
    return proven(Code.GPU_FAULT, _xid(one), one, fix=drain_fix(faults[0].host))


def _xid(one: Match) -> str:
    return f"a GPU had {XIDS[int(one['xid'])].meaning} (Xid {one['xid']})"


def kernel_log(job: LoggedJob) -> Finding | None:
    """A kernel's line that no rank's failure bears out. dmesg goes back to the boot, and speaks of all programs."""
    if job.own_faults or (job.life.ever_finished and not job.failed):
        return None
    if one := job.log.first(Kind.GPU_FAULT):
        code, summary, fix = Code.GPU_FAULT, _xid(one), drain_fix("")
    elif one := job.log.first(Kind.KERNEL_KILL):
        code, summary, fix = (
            Code.HOST_OUT_OF_MEMORY,
            "the kernel killed a process for lack of memory",
            fixes.HOST_MEMORY,
        )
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
    if hosts:
        summary = f"{words.listing(hosts)} fell silent, and the other ranks then failed"
        fix = "Look at that host: `last -x reboot` and `dmesg -T` show a restart or a kill."
        real = [host for host in hosts if " " not in host]
        return likely(Code.NODE_LOST, summary, *killed[:1], *lost[:1], gone, causes=_VANISHED, nodes=real, fix=fix)
    if job.log.first(Kind.RENDEZVOUS_LOST) and job.trained:
        fix = "Read the main node's log, and look at that host."
        return likely(Code.NODE_LOST, "the node that hosts the rendezvous went away", gone, causes=_VANISHED, fix=fix)
    return None


def ends_on_lost_peer(job: LoggedJob) -> Finding | None:
    """A log that stops at NCCL's warning of a lost peer. NCCL also prints it as the ranks of a healthy job exit."""
    gone = next(reversed(job.log.all(Kind.PEER_GONE)), None)
    if not gone or not gone["peer"] or job.trained or not job.ends_on(gone.place):
        return None
    summary = f"a rank on {gone['peer']} closed its connection, and this log ends there"
    fix = f"Read the output of {gone['peer']}, and give `rankcall explain` the logs of all nodes together."
    return likely(Code.NODE_LOST, summary, gone, causes=_VANISHED, fix=fix)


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


def launcher_killed(job: LoggedJob) -> Finding | None:
    one = next((one for one in job.log.all(Kind.SHELL_SAW_SIGNAL) if one["launcher"]), None)
    if not one or any("is killed by signal" not in said(view) for view in job.own_faults):
        return None
    summary = f"the launcher, {one['launcher']}, {'was killed' if one['how'] == 'Killed' else 'crashed'}"
    fix = (
        "Find what ended it: `dmesg -T` shows the kernel's kills for lack of memory, and a `pkill` meant for another "
        "job is the other usual cause. End any ranks that it left running."
    )
    return proven(Code.NODE_LOST, summary, one, nodes=[job.topology.host(one.place.source)], fix=fix)


def launcher_raised(job: LoggedJob) -> Finding | None:
    """A launcher's own exception, judged as a rank's would be."""
    if any(map(has_failed, job.snapshot.ranks)):
        return None
    for trace in filter(is_launchers, job.log.traces):
        if trace.raised and not _PASSED_ON.search(trace.raised.type):
            view = RankView(rank=UNKNOWN_RANK, host=job.topology.host(trace.place.source), raised=trace.raised)
            if not is_bystander(view) and (found := own_fault.cause([view], job.snapshot)):
                summary = f"the launcher failed with {wording.headline(trace.raised)}"
                known = found.code is not Code.RANK_CRASHED or remedies.for_error([view], job.snapshot)
                fix = found.fix if known else "Check the launcher's flags and the arguments that follow the script."
                return structs.replace(found, summary=summary, locations=(), fix=fix).noting(str(trace.place))
    return None
