"""Signs that the ranks were out of step, other than the watchdog's numbers, which the live rules compare."""

import re
from collections import defaultdict
from collections.abc import Sequence

from rankcall.diagnose.secondary_failures import is_bystander, is_timeout, said
from rankcall.logs.model import Kind
from rankcall.logs.reconstruct.job import MISMATCH, RERUN, STUCK, TEST, LoggedJob, blame, first_timeout, likely, proven
from rankcall.model import words
from rankcall.model.calls import Frame
from rankcall.model.codes import Code
from rankcall.model.finding import Finding

_CALL_FILE = re.compile(r"torch/distributed/distributed_c10d\.py$")


def checked_mismatch(job: LoggedJob) -> Finding | None:
    """Debug modes compare the ranks themselves: torch's DETAIL, Accelerate's, our Accelerator's and ZeRO-3's."""
    if not (found := job.raised_with(Kind.FINGERPRINTS_DIFFER)) or not (raised := found[1].raised):
        return None
    calls: dict[int, str] = {}
    for one in job.log.all(Kind.FINGERPRINTS_DIFFER):
        for rank, fingerprint in ((one.number("rank"), one["own"]), (one.number("other"), one["theirs"])):
            if rank is not None and fingerprint:
                calls.setdefault(rank, " ".join(re.findall(r"(?:OpType|TensorShape)=(\w+|\[[^\]]*\])", fingerprint)))
    for rank, shape in re.findall(r"Process (\d{1,6}): (\S.*)", raised.message):
        calls.setdefault(int(rank), shape)
    sides = _sides(calls)
    evidence = [f"{words.ranks(ranks).capitalize()}: {call}" for call, ranks in sides]
    finding = proven(
        Code.COLLECTIVE_MISMATCH,
        "the ranks called different collectives, or passed tensors of different shapes",
        *evidence[:8],
        found[0],
        fix="Make every rank call the same collectives in the same order, with tensors padded to one shape.",
    )
    return blame(
        finding,
        job,
        _minority(sides, job.snapshot.world - len(calls)),
        [view for view in job.snapshot.ranks if view.raised],
    )


def sizes_clash(job: LoggedJob) -> Finding | None:
    if not (one := job.decisive(Kind.NCCL_TRUNCATED)):
        return None
    causes = [
        (Code.COLLECTIVE_MISMATCH, "the ranks passed tensors of different sizes, or called different collectives"),
        (Code.ENV_MISMATCH, "NCCL_PROTO, NCCL_ALGO or NCCL_BUFFSIZE differs between the nodes"),
    ]
    return likely(Code.COLLECTIVE_MISMATCH, "a rank received more data than it expected", one, causes=causes, fix=RERUN)


def impossible_count(job: LoggedJob) -> Finding | None:
    """DDP gathers each rank's number of parameter tensors. No model has millions, so such a count is garbage."""
    for view in job.own_faults:
        if found := re.search(r"DDP expects same model.{0,100}? (?:-\d+|\d{7,}) params.{0,100}", said(view)):
            causes = [
                (Code.COLLECTIVE_MISMATCH, "one rank was in another collective, and its data was read as the count"),
                (Code.DATA_CORRUPTED, "the data was changed on its way, as with PCI ACS or the IOMMU"),
            ]
            summary = "DDP received a number of parameters that no model has"
            return likely(Code.CAUSE_UNKNOWN, summary, found[0], causes=causes, fix=TEST)
    return None


def stood_apart(job: LoggedJob) -> Finding | None:
    """Gloo prints no sequence numbers, but its tracebacks show in which call each rank gave up."""
    views = [view for view in job.snapshot.ranks if view.rank >= 0 and view.raised and is_bystander(view)]
    sides = _sides({view.rank: call for view in views if (call := _call_in(view.stack))})
    if len(sides) < 2 or not any(map(is_timeout, views)):
        return None
    found = likely(
        Code.COLLECTIVE_MISMATCH,
        " while ".join(f"{words.ranks(ranks)} waited in {call}" for call, ranks in reversed(sides[:3])),
        first_timeout(job),
        causes=[MISMATCH, STUCK],
        fix=f"Make every rank call the same collectives in the same order. {RERUN}",
    )
    return blame(found, job, _minority(sides), views)


def _call_in(stack: Sequence[Frame]) -> str:
    names = [frame.function for frame in stack if _CALL_FILE.search(frame.file)]
    if any(frame.function in ("backward", "_engine_run_backward") for frame in stack[:3]):
        return "backward"
    # A sender and its receiver rightly stand in different calls.
    return "" if not names or names[0].endswith(("send", "recv")) else names[0]


def _sides(calls: dict[int, str]) -> list[tuple[str, list[int]]]:
    """The ranks by call, the largest side first."""
    sides: dict[str, list[int]] = defaultdict(list)
    for rank, call in calls.items():
        sides[call].append(rank)
    return sorted(sides.items(), key=lambda side: -len(side[1]))


def _minority(sides: Sequence[tuple[str, list[int]]], unheard: int = 0) -> list[int]:
    """The ranks outside the largest side, if it is the largest whichever side the `unheard` ranks are on."""
    clear = len(sides) > 1 and len(sides[0][1]) > len(sides[1][1]) + max(unheard, 0)
    return [rank for _, ranks in sides[1:] for rank in ranks] if clear else []
