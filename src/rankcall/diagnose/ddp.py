"""Ranks that gave DistributedDataParallel different models."""

import re
from collections.abc import Hashable, Sequence

from rankcall.diagnose import callers
from rankcall.diagnose.bystanders import said
from rankcall.model import words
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


def differing(views: Sequence[RankView], world: int) -> Finding | None:
    """`views` are the members of one group that has failed, or is blocked, while DDP compared or copied models."""
    complaints = [view for view in views if complaint(view)]
    sides = _sides([(view.model, view) for view in views if view.model])
    if len(sides) < 2:
        counts = [(_COUNTS.search(complaint(view)), view) for view in complaints]
        sides = _sides([(int(found[2]), view) for found, view in counts if found])
    if len(sides) < 2 and not complaints:
        return None
    odd = _odd(sides, views, complaints, world)
    involved = [view for side in sides for view in side] if len(sides) > 1 else complaints
    label = next((view.label for view in involved if view.label), "") or callers.method(involved[0])
    who = f": that of {words.ranks(view.rank for view in odd)} is not like the others" if odd else ""
    return Finding(
        code=Code.MODEL_MISMATCH,
        summary=f"`{label or 'DistributedDataParallel'}` got different models{who}",
        nodes=callers.hosts(odd),
        ranks=sorted(view.rank for view in odd),
        locations=callers.places((view, None) for view in [*odd, *involved]),
        evidence=[
            *(_describe(side) for side in sides[:4] if side[0].model),
            *(f"DDP on rank {view.rank}: {complaint(view)}" for view in [*filter(complaint, odd), *complaints][:1]),
            *(() if odd else ["There is no majority, so either side may be the one at fault."]),
        ],
        fix="Build the same model on every rank. Look for a size, a frozen layer or a checkpoint that depends on the "
        "rank or on its share of the data, such as a vocabulary or a count of labels.",
    )


def _sides(keyed: Sequence[tuple[Hashable, RankView]]) -> list[list[RankView]]:
    sides: dict[Hashable, list[RankView]] = {}
    for key, view in keyed:
        sides.setdefault(key, []).append(view)
    return sorted(sides.values(), key=len)


def _odd(
    sides: Sequence[Sequence[RankView]], views: Sequence[RankView], complaints: Sequence[RankView], world: int
) -> list[RankView]:
    if len(sides) > 1 and len(sides[-1]) > len(sides[-2]):
        return [view for side in sides[:-1] for view in side]
    # DDP compares shapes with rank 0's, and only the ranks that differ from it complain.
    unlike = [view for view in complaints if _SHAPES.search(complaint(view))]
    if 2 * len(unlike) < world:
        return unlike
    return [view for view in views if view.rank == 0] if len(unlike) == world - 1 > 1 else []


def _describe(side: Sequence[RankView]) -> str:
    model = side[0].model
    assert model is not None
    size = f"{words.counted(model.elements, 'trainable parameter')} in {words.counted(model.tensors, 'tensor')}"
    return f"{callers.verb([view.rank for view in side], 'has', 'have').capitalize()} {size}."
