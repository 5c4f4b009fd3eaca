"""Failures of a rank that its host or its settings caused: no memory, no room, a limit, a device, a refused value."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose import fixes
from rankcall.diagnose.crash import gpu_memory, wording
from rankcall.diagnose.crash.host_signs import SIGNS, Sign
from rankcall.diagnose.host import hardware_faults
from rankcall.diagnose.secondary_failures import said
from rankcall.model import backends, words
from rankcall.model.codes import Code
from rankcall.model.failures import Clue, ClueKind
from rankcall.model.finding import Certainty, Finding, Severity
from rankcall.model.ranks import JobSnapshot, RankView

LONGEST_LINE = 2000  # Characters of a line in which a sign is looked for.

# What happened to the rank, and the fix.
_WORDING = {
    Code.SHM_TOO_SMALL: ("ran out of shared memory in /dev/shm", fixes.SHM),
    Code.DISK_FULL: ("found a disk full", fixes.DISK),
    Code.HOST_OUT_OF_MEMORY: ("ran out of host memory", fixes.HOST_MEMORY),
    Code.GPU_OUT_OF_MEMORY: ("ran out of GPU memory", gpu_memory.FIX),
    Code.MEMLOCK_TOO_LOW: ("could not lock memory for RDMA", fixes.MEMLOCK),
    Code.FILE_LIMIT_TOO_LOW: ("ran out of file descriptors", fixes.OPEN_FILES),
    Code.GPU_DUPLICATE: ("had to share a GPU with another rank", fixes.ONE_GPU_EACH),
    Code.GPU_UNAVAILABLE: (
        "could not use a GPU",
        "Compare `nvidia-smi` on that node with CUDA_VISIBLE_DEVICES, the number of ranks and `torch.version.cuda`.",
    ),
    Code.GPU_FAULT: ("met a hardware fault of a GPU", ""),  # Its fix names the node.
    Code.GPU_P2P_BROKEN: ("could not reach another GPU's memory", fixes.NO_P2P),
    Code.RDMA_FAULT: ("failed in an RDMA call", fixes.RDMA),
    Code.VERSION_MISMATCH: ("met a rank with another NCCL version", fixes.SAME_SOFTWARE),
    Code.WRONG_INTERFACE: (
        "found no network interface by the name that was given",
        fixes.choose_interface(" and ".join(backend.interface_variable for backend in backends.ALL)),
    ),
    Code.CONFIG_CONFLICT: (
        "stopped on settings that disagree",
        "Make the settings that the message names agree, or give each in one place only.",
    ),
    Code.CONFIG_INVALID: ("stopped on a setting that is not valid", "Correct the value that the message names."),
}
CODES = frozenset([*_WORDING, Code.STALE_STATE])
_CLUES = {
    Code.SHM_TOO_SMALL: (ClueKind.SHM_SHORT, ClueKind.SHM_ROOMY),
    Code.DISK_FULL: (ClueKind.DISK_SHORT,),
    Code.HOST_OUT_OF_MEMORY: (ClueKind.OOM_VICTIM, ClueKind.OOM_NEARBY),
}
_SHELL_STATUSES = {135: "SIGBUS", 137: "SIGKILL"}  # How a wrapping shell reports its child's signal.


def host_cause(failed: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    """The host's part in the first rank's failure, if the evidence shows any. It names all who failed of the same."""
    first = failed[0]
    # The rank may have got over an exception that it was handling, and then died of something else.
    for with_causes in (False, True):
        if sign := next((sign for sign in SIGNS if _shows(first, sign, with_causes)), None):
            alike = [view for view in failed if _shows(view, sign, with_causes)]
            return _finding(sign, Certainty.LIKELY if with_causes else sign.certainty, alike, snapshot)
    return None


def _shows(view: RankView, sign: Sign, with_causes: bool) -> bool:
    kinds = {clue.kind for clue in _clues(view)}
    file = view.raised.stack[0].file if view.raised and view.raised.stack else ""
    if (sign.needs and sign.needs not in kinds) or sign.unless in kinds or not file.endswith(sign.raised_in):
        return False
    ending = view.ending
    if ending and not ending.ours and sign.signal == (ending.signal or _SHELL_STATUSES.get(ending.status or 0)):
        return True
    lines = said(view, with_causes).splitlines()
    return bool(sign.pattern) and any(re.search(sign.pattern, line[:LONGEST_LINE]) for line in lines)


def _clues(view: RankView) -> list[Clue]:
    return [clue for clue in (view.ending.clues if view.ending else ()) if isinstance(clue, Clue)]


def _finding(sign: Sign, certainty: Certainty, views: Sequence[RankView], snapshot: JobSnapshot) -> Finding:
    code, first = sign.code, views[0]
    what, fix = _WORDING[code]
    fix = hardware_faults.drain_fix(first.host) if code is Code.GPU_FAULT else sign.fix or fix
    evidence = wording.quoted(first)
    if first.ending and not first.raised and (signal := first.ending.signal):
        evidence.append(f"The process ended with {signal}.")
    evidence += [_worded(clue) for clue in _clues(first) if clue.kind in _CLUES.get(code, ())]
    related = (code, Code.GPU_UNAVAILABLE, Code.STALE_STATE) if code is Code.GPU_OUT_OF_MEMORY else (code,)
    for suspect in snapshot.suspects:
        if suspect.code in related and first.host in suspect.nodes and suspect.severity is not Severity.NOTE:
            evidence.append(f"Before the start: {suspect.summary}.")
            if suspect.code is code:  # Preflight saw the host itself, so its fix holds real names and numbers.
                evidence += suspect.evidence
                fix = suspect.fix
                break
    found = Finding(code=code, certainty=certainty, summary=f"{wording.who(views)} {what}", evidence=evidence, fix=fix)
    blamed = wording.blaming(found, views, snapshot)
    if code in (Code.CONFIG_CONFLICT, Code.CONFIG_INVALID):  # The ranks that noticed it are not at fault.
        return structs.replace(found, locations=blamed.locations)
    return gpu_memory.refined(blamed, first) if code is Code.GPU_OUT_OF_MEMORY else blamed


def _worded(clue: Clue) -> str:
    if clue.quote:
        return clue.quote
    if clue.kind not in (ClueKind.OOM_VICTIM, ClueKind.OOM_NEARBY):
        return f"{clue.path} has {words.size(clue.free)} of {words.size(clue.total)} free."
    where = "in the job's cgroup" if clue.path else "on this host"
    limit = f", which may use {words.size(clue.total)}" if clue.total else ""
    victim = " The kernel's log names this process." if clue.kind is ClueKind.OOM_VICTIM else ""
    return (
        f"Since the ranks started, the OOM killer has made {words.counted(clue.kills, 'kill')} {where}{limit}.{victim}"
    )
