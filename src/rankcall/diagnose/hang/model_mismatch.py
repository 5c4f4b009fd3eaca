"""Ranks that gave DistributedDataParallel different models."""

import re
from collections.abc import Hashable, Sequence

from rankcall.diagnose import fixes
from rankcall.diagnose.hang import call_names
from rankcall.diagnose.secondary_failures import said
from rankcall.model import words
from rankcall.model.calls import Call, Frame, ModelShape
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import RankView

# Both are from verify_params_across_processes in torch's reducer.cpp.
_COUNTS = re.compile(r"DDP expects same model across all ranks, but Rank (\d+) has (\d+) params.*")
_SHAPES = re.compile(r"params\[\d+\] in this process with sizes .* appears not to match .* in process 0\.?")


def complaint(view: RankView) -> str:
    """DDP's own words, if this rank failed on them."""
    found = (_COUNTS.search(text) or _SHAPES.search(text)) if (text := said(view)) else None
    return found[0] if found else ""


def is_checking(stack: Sequence[Frame]) -> bool:
    """Whether a call was made by DDP's constructor, which compares and copies the model."""
    return any(frame.file.endswith(call_names.DDP) and frame.function == "__init__" for frame in stack)


def is_comparing(stack: Sequence[Frame]) -> bool:
    """Whether a call is one of the two with which DDP compares the models: a gather of counts, then the shapes."""
    return any(frame.function == "_verify_param_shape_across_processes" for frame in stack)


def refused(views: Sequence[RankView], size: int) -> Finding:
    """`views` are the known members of a group of this size, in which DDP has refused some rank's model."""
    complaints = [view for view in views if complaint(view)]
    sides = _sides([(view.model, view) for view in views if view.model])
    if len(sides) < 2:
        counts = [(_COUNTS.search(complaint(view)), view) for view in complaints]
        sides = _sides([(int(found[2]), view) for found, view in counts if found])
    involved = [view for view in views if view.model or complaint(view)]
    return finding([(view, None) for view in involved], _odd(sides, views, complaints, size))


def finding(calls: Sequence[tuple[RankView, Call | None]], odd: Sequence[RankView]) -> Finding:
    views = [view for view, _ in calls]
    sides = _sides([(view.model, view) for view in views if view.model])
    who = f": that of {words.ranks(view.rank for view in odd)} is not like the others" if odd else ""
    evidence = [_describe(model, side) for side in sides[:4] if (model := side[0].model)]
    if len(sides) > 1 and len({(view.model.tensors, view.model.elements) for view in views if view.model}) == 1:
        evidence.append("The counts agree, so they differ in a shape, a type, a memory format or a buffer.")
    complaints = [view for view in [*odd, *views] if complaint(view)]
    evidence += [f"DDP on rank {view.rank}: {complaint(view)}" for view in complaints[:1]]
    return Finding(
        code=Code.MODEL_MISMATCH,
        summary=f"`{call_names.method(*calls[0]) or 'DistributedDataParallel'}` got different models{who}",
        nodes=call_names.hosts(odd),
        ranks=sorted(view.rank for view in odd),
        locations=call_names.places(calls),
        evidence=[*evidence, *(() if odd else ["There is no majority, so either side may be the one at fault."])],
        fix=fixes.SAME_MODEL,
    )


def _sides(keyed: Sequence[tuple[Hashable, RankView]]) -> list[list[RankView]]:
    sides: dict[Hashable, list[RankView]] = {}
    for key, view in keyed:
        sides.setdefault(key, []).append(view)
    return sorted(sides.values(), key=len)


def _odd(
    sides: Sequence[Sequence[RankView]], views: Sequence[RankView], complaints: Sequence[RankView], world: int
) -> list[RankView]:
    # A rank whose model passed the check may have moved on, and then stands on no side.
    complete = sum(map(len, sides)) == world
    if len(sides) > 1 and len(sides[-1]) > (len(sides[-2]) if complete else world // 2):
        return [view for side in sides[:-1] for view in side]
    # DDP compares shapes with rank 0's, and only the ranks that differ from it complain.
    unlike = [view for view in complaints if _SHAPES.search(complaint(view))]
    if 2 * len(unlike) < world:
        return unlike
    return [view for view in views if view.rank == 0] if len(unlike) == world - 1 > 1 else []


def _describe(model: ModelShape, side: Sequence[RankView]) -> str:
    size = f"{words.counted(model.elements, 'trainable parameter')} in {words.counted(model.tensors, 'tensor')}"
    return f"{call_names.verb([view.rank for view in side], 'has', 'have').capitalize()} {size}."
