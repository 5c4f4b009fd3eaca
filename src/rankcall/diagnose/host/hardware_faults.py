"""Whether a GPU or an RDMA port is behind a failure or a stall. Nothing here stops a job that moves."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rankcall.diagnose.host.xids import XIDS
from rankcall.diagnose.secondary_failures import has_failed, is_bystander, said
from rankcall.model import backends, words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.nodes import EventKind, NodeEvent, NodeView
from rankcall.model.ranks import JobSnapshot, RankView

# An event may explain a failure or a stall if it came at most this many seconds before the ranks stopped moving.
RECENT = 60.0
MAX_LINES = 4
# Faulty hardware does not lead to these.
_UNRELATED = {
    Code.COLLECTIVE_MISMATCH, Code.MODEL_MISMATCH, Code.RANK_LEFT_EARLY, Code.RANK_FROZEN, Code.RANK_KILLED,
    Code.NODE_LOST, Code.GPU_OUT_OF_MEMORY, Code.WATCH_DEGRADED,
}  # fmt: skip
# How torch, NCCL, cuBLAS and cuDNN pass on an error of the GPU.
_GPU_ERROR = re.compile(r"\bCUDA (?:driver )?error|\bCuda failure|CUBLAS_STATUS_|CUDNN_STATUS_", re.IGNORECASE)


@dataclass(frozen=True)
class _GpuEvent:
    host: str
    event: NodeEvent
    ranks: Sequence[int]  # Those that were seen on the GPU. Empty in a container, where the driver has other ids.


def drain_fix(host: str) -> str:
    """`host` is empty where it is unknown, as in some logs."""
    name = shlex.quote(host) if host else "NODE"
    return (
        f"Drain {host or 'that node'} and run the job without it. Slurm: `sbatch --exclude={name}`. Kubernetes: "
        f"`kubectl cordon {name}`. Its administrator should reset the GPU or reboot, and have the GPU replaced if "
        "the fault returns."
    )


def warnings(node: NodeView) -> list[Finding]:
    """What to say of a node's hardware while the job still runs."""
    in_use = {gpu.index for gpu in node.gpus if gpu.visible and gpu.pids}
    faults = sorted((event for event in node.events if event.gpu in in_use and _is_hardware(event)), key=_is_fatal)
    worst = {event.gpu: event for event in faults}  # One fault often shows in several ways at once.
    found = [
        _gpu_fault(node.host, event, Severity.WARNING).noting("rankcall does not stop a job for this.")
        for event in worst.values()
    ]
    down = [event for event in node.events if event.kind is EventKind.PORT_DOWN]
    return found + [_port_fault(node.host, event, Severity.WARNING) for event in down]


def explain(finding: Finding, snapshot: JobSnapshot) -> Finding:
    """A failure's or a stall's finding, with what the hardware adds to it, or the hardware's fault in its place.

    The severity stays as it is, so a stall's warning never becomes an error here.
    """
    if not snapshot.nodes or finding.code in _UNRELATED or finding.severity is Severity.NOTE:
        return finding
    named = set(finding.ranks)
    crashed = [view for view in snapshot.ranks if view.rank in named and has_failed(view) and not is_bystander(view)]
    gpu_errors = [view for view in crashed if _GPU_ERROR.search(said(view))]
    if crashed and not gpu_errors and finding.code is not Code.RDMA_FAULT:
        return finding  # The script raised an error of its own.
    stalled = max((max(view.still, view.abort.timeout if view.abort else 0) for view in snapshot.ranks), default=0)
    on_gpus = sorted(_gpu_events(snapshot, stalled + RECENT), key=lambda each: not _is_fatal(each.event))
    on_ports = [] if gpu_errors else list(_port_events(snapshot, stalled + RECENT))

    for each in on_gpus:
        hit = [view for view in gpu_errors if view.host == each.host and (view.rank in each.ranks or not each.ranks)]
        if _is_fatal(each.event) or (hit and _is_hardware(each.event)):
            return _blame_gpu(finding, each, hit, on_gpus)
    down = [(host, event) for host, event in on_ports if event.kind is EventKind.PORT_DOWN]
    if down and finding.code in (Code.CAUSE_UNKNOWN, Code.RDMA_FAULT):
        cause = _port_fault(*down[0], finding.severity, Certainty.LIKELY)
        return cause.noting(f"Then {finding.summary}.", *finding.evidence[:1])
    lines = [_sentence(each.host, each.event) for each in on_gpus] + [_sentence(*each) for each in on_ports]
    lines += [
        f"NVIDIA's driver on {node.host} has not answered for {words.duration(node.driver_silent)}."
        for node in snapshot.nodes
        if node.driver_silent
    ]
    lines += [f"NCCL's RAS reports {line}" for node in snapshot.nodes for line in node.ras]
    return finding.noting(*list(dict.fromkeys(lines))[:MAX_LINES])


def _gpu_events(snapshot: JobSnapshot, within: float) -> Iterator[_GpuEvent]:
    """Those on the job's own GPUs. A node may have others, for other people's jobs."""
    by_host: dict[str, list[RankView]] = {}
    for view in snapshot.ranks:
        by_host.setdefault(view.host, []).append(view)
    for node in snapshot.nodes:
        views = by_host.get(node.host, [])
        seen = {gpu.index: [view.rank for view in views if view.pid in gpu.pids] for gpu in node.gpus}
        placed = {rank for ranks in seen.values() for rank in ranks}
        some_unplaced = any(view.rank not in placed and _uses_gpu(view) for view in views)
        ours = {gpu.index for gpu in node.gpus if seen[gpu.index] or (some_unplaced and gpu.visible)}
        for event in node.events:
            if event.gpu in ours and event.age <= within and (event.kind is not EventKind.XID or event.number in XIDS):
                yield _GpuEvent(node.host, event, seen[event.gpu])


def _port_events(snapshot: JobSnapshot, within: float) -> Iterator[tuple[str, NodeEvent]]:
    if any(map(_uses_gpu, snapshot.ranks)):  # Gloo does not use RDMA.
        yield from ((n.host, event) for n in snapshot.nodes for event in n.events if event.port and event.age <= within)


def _uses_gpu(view: RankView) -> bool:
    return any(backends.of(name).on_gpus for name in view.backends) or bool(_GPU_ERROR.search(said(view)))


def _is_hardware(event: NodeEvent) -> bool:
    return event.kind is not EventKind.XID or (event.number in XIDS and XIDS[event.number].is_hardware)


def _is_fatal(event: NodeEvent) -> bool:
    if event.kind is EventKind.XID:
        return event.number in XIDS and XIDS[event.number].is_fatal
    return event.kind is EventKind.GPU_LOST


def _blame_gpu(finding: Finding, fault: _GpuEvent, hit: Sequence[RankView], events: Sequence[_GpuEvent]) -> Finding:
    """`hit` are the ranks on that GPU that failed with an error of the GPU."""
    same_gpu = [each.event for each in events if (each.host, each.event.gpu) == (fault.host, fault.event.gpu)]
    further = [_sentence(fault.host, event) for event in same_gpu if event != fault.event and _is_hardware(event)]
    blamed = _gpu_fault(fault.host, fault.event, finding.severity)
    return Finding(
        code=Code.GPU_FAULT,
        severity=finding.severity,
        certainty=Certainty.PROVEN if hit and fault.ranks and _is_fatal(fault.event) else Certainty.LIKELY,
        summary=blamed.summary,
        nodes=[fault.host],
        ranks=fault.ranks or [view.rank for view in hit],
        locations=finding.locations,
        evidence=[*blamed.evidence, *further[:MAX_LINES], f"What followed: {finding.summary}."],
        fix=blamed.fix,
    )


def _gpu_fault(host: str, event: NodeEvent, severity: Severity) -> Finding:
    return Finding(
        code=Code.GPU_FAULT,
        severity=severity,
        summary=f"GPU {event.gpu} on {host} {_what_happened(event)}",
        nodes=[host],
        evidence=[f"The kernel's log: {event.detail}"] if event.detail else [],
        fix=drain_fix(host),
    )


def _port_fault(host: str, event: NodeEvent, severity: Severity, certainty: Certainty = Certainty.PROVEN) -> Finding:
    return Finding(
        code=Code.RDMA_FAULT,
        severity=severity,
        certainty=certainty,
        summary=f"RDMA port {event.port} on {host} {_what_happened(event)}",
        nodes=[host],
        fix=f"Have that port's cable and switch checked; `ibstat` shows its state. Until then, run without {host}.",
    )


def _sentence(host: str, event: NodeEvent) -> str:
    where = f"RDMA port {event.port}" if event.port else f"GPU {event.gpu}"
    whose = "" if _is_hardware(event) else " That is usually the program's fault, and not the hardware's."
    return f"{where} on {host} {_what_happened(event)}.{whose}"


def _what_happened(event: NodeEvent) -> str:
    match event.kind:
        case EventKind.XID:
            return f"had {XIDS[event.number].meaning} (Xid {event.number})"
        case EventKind.GPU_LOST:
            return "can no longer be reached by its driver"
        case EventKind.ECC:
            return "had an uncorrectable memory error"
        case EventKind.ROW_REMAP_PENDING:
            return "has a failing row of memory, which a reset will remap"
        case EventKind.ROW_REMAP_FAILED:
            return "has a failing row of memory that could not be remapped"
        case EventKind.NVLINK_DOWN:
            return f"lost NVLink {event.number}"
        case EventKind.PORT_DOWN:
            return "went down"
        case EventKind.PORT_ERRORS:
            return f"has counted {event.number:,} {event.detail} since the job began"
