"""What an awaited rank is doing: its lines, its threads and the processes that it has started."""

from collections.abc import Sequence

from rankcall.diagnose.hang import gpu_waits
from rankcall.diagnose.locations import locations, user_frame
from rankcall.model import backends, words
from rankcall.model.calls import Frame
from rankcall.model.finding import Location
from rankcall.model.ranks import RankView
from rankcall.model.stacks import is_in_debugger

_LOADER = "torch/utils/data/dataloader.py"
_WORKER = "torch/utils/data/_utils/worker.py"


def runs_ahead(view: RankView) -> bool:
    return any(backends.of(name).cpu_runs_ahead for name in view.backends)


def free_stacks(view: RankView) -> list[tuple[str, Sequence[Frame]]]:
    """The stack of each thread that is not inside torch.distributed, with its role."""
    roles = ((f"thread {thread.name}" if index else "", thread) for index, thread in enumerate(view.threads))
    return [(role, thread.stack) for role, thread in roles if not thread.inside]


def places(views: Sequence[RankView]) -> list[Location]:
    """The ranks' own lines, and then those of the threads and processes that they may be waiting for."""
    by_role: dict[str, list[tuple[RankView, Sequence[Frame]]]] = {"": []}
    for view in views:
        for role, stack in free_stacks(view) or [("", view.stack)]:
            by_role.setdefault(role, []).append((view, stack))
        in_loader = any(frame.file.endswith(_LOADER) for frame in view.stack)
        for helper in view.helpers:
            is_worker = any(frame.file.endswith(_WORKER) for frame in helper.stack)
            if is_worker == in_loader:
                by_role.setdefault("loader worker" if is_worker else "child process", []).append((view, helper.stack))
    return [place for role, stacks in by_role.items() for place in locations(stacks, role)[:4]][:6]


def details(views: Sequence[RankView]) -> list[str]:
    """What the first few ranks are doing, beyond their lines."""
    lines = []
    for view in views[:2]:
        who = f"Rank {view.rank}"
        if view.activity == "stopped":
            lines.append(f"{who} is pid {view.pid} on {view.host}, which a signal or a debugger has stopped.")
        if runs_ahead(view) and gpu_waits.waits_for_gpu(view.stack):
            lines.append(f"{who}'s line may only be waiting for its GPU, which runs what earlier lines have queued.")
        if view.raised:
            lines.append(f"{who} has failed with {view.raised.type}, and the command that wraps it has not ended.")
        if view.phase:
            lines.append(f"{who}'s Trainer is at {view.phase}" + (f", step {view.step:,}." if view.step else "."))
        inner = view.stack[0] if view.stack and not is_in_debugger(view.stack) else None
        if inner and inner.function and inner != user_frame(view.stack):
            lines.append(f"{who} is inside {inner.function} ({'/'.join(inner.file.split('/')[-2:])}:{inner.line}).")
        helpers = [f"{helper.name} (pid {helper.pid}{_aside(helper.activity)})" for helper in view.helpers]
        if helpers:
            lines.append(f"{who} has started {words.listing(helpers, 3)}.")
    return lines


def _aside(activity: str) -> str:
    return "" if activity == "unknown" else f", {activity}"
