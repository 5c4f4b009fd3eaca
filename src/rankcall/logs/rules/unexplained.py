"""The last resort: errors in communication that give no reason, and failures with no error at all."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose import candidates as usual
from rankcall.diagnose import fixes
from rankcall.diagnose.candidates import Candidate
from rankcall.diagnose.crash import gpu_memory, wording
from rankcall.diagnose.guesses import likely, proven
from rankcall.diagnose.remedies import Remedy
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, said
from rankcall.logs.model import Kind
from rankcall.logs.reconstruct.job import RERUN, LoggedJob, first_timeout, places
from rankcall.logs.reconstruct.raised import is_launchers
from rankcall.logs.reconstruct.recovery import FAILURES
from rankcall.logs.rules import last_output
from rankcall.model.codes import Code
from rankcall.model.finding import Finding

_NCCL_FAILED = re.compile(r"NCCL error|nccl[A-Z]\w+Error")
_EXCERPT_START = 3  # Lines that a paste may have before the message that it is about.
_HOST_DIED = Candidate(
    Code.RANK_CRASHED,
    "rank 0, or another rank of its node, failed first or was killed",
    "Read the first node's output for the first error, and `dmesg -T` there for a kill.",
)
_OTHER_STORE = Candidate(Code.PORT_IN_USE, "the port belongs to another job, or to a proxy", fixes.ANOTHER_PORT)
_GPU_FULL = Candidate(Code.GPU_OUT_OF_MEMORY, "the GPU had no memory left for NCCL's buffers", gpu_memory.FIX)
_NO_CUMEM = Candidate(
    Code.GPU_UNAVAILABLE,
    "this container, virtual machine or driver lacks a way of sharing memory that NCCL uses",
    "Set NCCL_CUMEM_ENABLE=0, NCCL_CUMEM_HOST_ENABLE=0 and NCCL_NVLS_ENABLE=0.",
)
_NO_PLUGIN = Candidate(
    Code.CONFIG_INVALID,
    "NCCL_NET names a network whose plugin this node cannot load",
    "Put the plugin on LD_LIBRARY_PATH, or unset NCCL_NET and NCCL_NET_PLUGIN.",
)
_OTHER_CUDA = Candidate(
    Code.GPU_UNAVAILABLE,
    "torch's NCCL is built for a CUDA or a GPU that this node lacks, or another NCCL hides it",
    "Install a torch built for this driver and these GPUs, and take other NCCL versions off LD_LIBRARY_PATH.",
)


def in_communication(job: LoggedJob) -> Finding:
    """Ranks failed in communication, and nothing in the log shows why."""
    failed = [view for view in job.snapshot.ranks if has_failed(view)]
    quotes: Sequence[object]
    if own := next((view for view in failed if _NCCL_FAILED.search(said(view)) and not is_bystander(view)), None):
        summary, fix = "NCCL failed, for a reason that does not name the cause", Remedy.NCCL_REASON.value
        causes, quotes = _behind_nccls_error(said(own), job), wording.quoted(own)
    elif found := store_lost(job):
        return structs.replace(found, locations=places(failed))
    else:
        summary, fix = "ranks lost their connection to another, and these logs do not show who failed first", RERUN
        causes = [usual.PEER_DIED, usual.UNEVEN_STEPS, usual.ONE_RANK_CALL, usual.NODE_LOST, usual.LINK_STALLED]
        if not job.trained:
            causes[1:] = [
                usual.WRONG_INTERFACE,
                usual.FIREWALL,
                usual.UNEVEN_STEPS,
                usual.ONE_RANK_CALL,
                usual.NODE_LOST,
            ]
        line = first_timeout(job) or job.log.first(Kind.PEER_GONE, Kind.NCCL_FAILED)
        quotes = [line or "".join(map(said, failed[:1]))[:400]]
    found = likely(Code.CAUSE_UNKNOWN, summary, *quotes, causes=causes, fix=fix)
    return structs.replace(found, locations=places(failed))


def store_lost(job: LoggedJob) -> Finding | None:
    """Healthy ranks lose the store too, as they exit. With no other sign of a failure, only an excerpt counts."""
    one = job.log.first(Kind.STORE_LOST)
    if not one or job.log.first(Kind.PEER_GONE, Kind.NCCL_FAILED):
        return None
    if not job.failed and (job.trained or one.place.line > _EXCERPT_START):
        return None
    summary = "ranks lost their connection to the store, which rank 0 or its launcher keeps"
    causes = [_HOST_DIED, usual.UNTIDY_EXIT, usual.NODE_LOST, _OTHER_STORE]
    return likely(Code.CAUSE_UNKNOWN, summary, one, causes=causes, fix=RERUN)


def _behind_nccls_error(error: str, job: LoggedJob) -> list[Candidate]:
    """The error holds at least the class of the failure, in the words of ncclGetErrorString."""
    network = [usual.WRONG_INTERFACE, usual.FIREWALL, usual.RDMA]
    if "invalid usage" in error or "ncclInvalidUsage" in error:
        return [usual.SAME_GPU, _OTHER_CUDA, usual.WRONG_INTERFACE]
    if "unhandled cuda error" in error or "ncclUnhandledCudaError" in error:
        causes = [_OTHER_CUDA, usual.P2P, _NO_CUMEM, usual.SAME_GPU]
        return causes if "Cuda failure" in error else [_GPU_FULL, *causes]
    if re.search(r"NET plugin|network \S+ not found", error):
        return [_NO_PLUGIN, usual.RDMA]
    if job.trained:
        return [usual.PEER_DIED, usual.NODE_LOST, usual.RDMA, usual.SMALL_SHM]
    if job.topology.several_nodes:
        return [*network, usual.SMALL_SHM]
    return [usual.SMALL_SHM, usual.WRONG_INTERFACE, usual.P2P, usual.RDMA, _NO_CUMEM]


def failed_somehow(job: LoggedJob) -> Finding | None:
    """A launcher or a scheduler reports a failure, and no rank's error is in the log."""
    if any(map(has_failed, job.snapshot.ranks)):
        return None
    traces = [trace for trace in job.log.traces if is_launchers(trace)]
    if traces and (raised := traces[0].raised) and "ChildFailedError" not in raised.type:
        summary = f"the launcher failed with {wording.headline(raised)}"
        return likely(Code.CAUSE_UNKNOWN, summary, traces[0].place, causes=[usual.PEER_DIED], fix=RERUN)
    report = job.log.first(*FAILURES)
    if told := last_output.printed_error(proven(Code.CAUSE_UNKNOWN, "the job failed", report, fix=""), job):
        return told
    summary = "the job failed, but this part of its output does not show why"
    fix = f"Pass the whole output of every node. {RERUN}"
    return likely(Code.CAUSE_UNKNOWN, summary, *last_output.last_lines(job), report, causes=[], fix=fix)
