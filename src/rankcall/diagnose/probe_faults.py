"""Findings about the probe itself, and about what it sees in passing."""

from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Severity


def unwatched(host: str, reason: str) -> Finding:
    return Finding(
        code=Code.WATCH_DEGRADED,
        severity=Severity.WARNING,
        summary=f"Some ranks on {host} are not fully watched, so a hang may go unnamed.",
        nodes=[host],
        evidence=[reason, "The job itself is not affected."],
        fix="If the probe is in the way, run with --no_probe.",
    )


def not_loaded(host: str, rank: int) -> Finding:
    return Finding(
        code=Code.WATCH_DEGRADED,
        severity=Severity.WARNING,
        summary=f"The probe did not load in the ranks on {host}, so a hang there cannot be named.",
        nodes=[host],
        evidence=[f"Rank {rank} has imported torch, and its probe has not spoken. The job itself is not affected."],
        fix="Start Python without -I, -S and -E, and have a wrapper add to PYTHONPATH instead of replacing it.",
    )


def stacks_only(reason: str) -> Finding:
    return Finding(
        code=Code.WATCH_DEGRADED,
        severity=Severity.NOTE,
        summary=f"Hangs are judged from stacks alone: {reason}.",
        evidence=["A stall is still shown with each rank's line, but a mismatch cannot be proven and stops nothing."],
        fix="For proofs, use torch 2.8 or later (2.6 for NCCL), and leave TORCH_FR_BUFFER_SIZE unset.",
    )


def timeout_needs_probe() -> Finding:
    return Finding(
        code=Code.CONFIG_IGNORED,
        severity=Severity.WARNING,
        summary="collective_timeout has no effect under no_probe: it is the probe that sets it.",
        fix="Drop no_probe, or give the timeout to init_process_group in the script.",
    )


def each_alone(world: str) -> Finding:
    return Finding(
        code=Code.CONFIG_CONFLICT,
        severity=Severity.WARNING,
        summary=f"Accelerate runs each of the {world} ranks as a world of one, so they train apart on the same data.",
        evidence=[f"WORLD_SIZE is {world}, and Accelerate's state has num_processes = 1."],
        fix="Without a GPU, Accelerate joins the other ranks only if told to use the CPU: launch with --cpu, set "
        "ACCELERATE_USE_CPU=true, or pass cpu=True to the first Accelerator or PartialState that the script makes.",
    )
