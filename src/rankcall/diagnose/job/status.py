"""Folds a snapshot into rows that say what each rank is doing."""

import math
import statistics
from collections.abc import Mapping, Sequence
from functools import cache

from rankcall.model import backends
from rankcall.model.calls import Frame
from rankcall.model.nodes import GpuStatus, NodeView
from rankcall.model.ranks import JobSnapshot, RankView
from rankcall.model.stacks import is_in_debugger, user_frame
from rankcall.model.status import GpuLoad, Row


def rows(snapshot: JobSnapshot) -> list[Row]:
    """In the order of their first ranks, and then the nodes that did not answer."""
    line_of, nodes = cache(user_frame), {node.host: node for node in snapshot.nodes}
    alike: dict[tuple[object, ...], tuple[Frame | None, list[RankView]]] = {}
    for view in snapshot.ranks:
        frame = line_of(tuple(view.stack))
        place = frame and (frame.file.rpartition("/")[2], frame.line)  # Nodes may keep a script in different folders.
        alike.setdefault((state(view), view.phase, place), (frame, []))[1].append(view)
    absent = [
        Row(
            ranks=node.ranks,
            nodes=[node.host],
            state=f"out of reach: its link is {'closed' if node.closed else 'silent'}",
        )
        for node in snapshot.absent
    ]
    return [*(_row(views, frame, nodes) for frame, views in alike.values()), *absent]


def _row(views: Sequence[RankView], frame: Frame | None, nodes: Mapping[str, NodeView]) -> Row:
    return Row(
        ranks=[view.rank for view in views],
        nodes=list(dict.fromkeys(view.host for view in views)),
        state=state(views[0]),
        seconds_since_call=None if views[0].ending else round(min(view.still for view in views), 1),
        phase=views[0].phase,
        step=min((view.step for view in views if view.step is not None), default=None),
        file=frame.file if frame else "",
        line=frame.line if frame else None,
        code=frame.text if frame else "",
        gpu=gpu_load(views, nodes),
    )


def gpu_load(views: Sequence[RankView], nodes: Mapping[str, NodeView]) -> GpuLoad | None:
    """Of these ranks' GPUs. In a container the driver knows other pids, so there it is of all that the node can see."""
    gpus: dict[tuple[str, int], GpuStatus] = {}
    for view in views:
        visible = [gpu for gpu in nodes[view.host].gpus if gpu.visible] if view.host in nodes else []
        gpus |= {(view.host, gpu.index): gpu for gpu in [gpu for gpu in visible if view.pid in gpu.pids] or visible}
    if not gpus:
        return None
    uses = [gpu.utilization for gpu in gpus.values() if gpu.utilization is not None]
    return GpuLoad(
        utilization=math.ceil(statistics.mean(uses)) if uses else None,
        memory_used=max((gpu.memory_used for gpu in gpus.values() if gpu.memory_used is not None), default=None),
        temperature=max((gpu.temperature for gpu in gpus.values() if gpu.temperature is not None), default=None),
    )


def state(view: RankView) -> str:
    if view.raised:
        return f"raised {view.raised.type}"
    if ending := view.ending:
        if ending.signal:
            return f"ended by {ending.signal}"
        if ending.status is None:
            return "ended"
        return f"exited with {ending.status}" if ending.status else "finished"
    if view.activity == "stopped":
        return "stopped"
    if view.activity == "idle" and is_in_debugger(view.stack):
        return "in a debugger"
    unfinished = [call for group in view.groups for call in group.calls if not call.done]
    inside = view.threads[0].inside if view.threads else ""
    if inside and (inside != "backward" or unfinished or view.activity == "idle"):
        return f"waiting in {view.label or inside}"
    on_gpus = [group for group in view.groups if backends.of(group.backend).on_gpus]
    if queued := [call for group in on_gpus for call in group.calls if not call.done]:
        return f"{queued[0].op} is on the GPU"
    doing = "working" if view.is_working else "idle" if view.activity == "idle" else "running"
    return f"{doing} in {view.label}" if view.label else doing
