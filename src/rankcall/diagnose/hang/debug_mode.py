"""Accelerate's debug mode compares shapes before a collective and raises on every rank, the innocent ones too."""

import re
from collections import defaultdict
from collections.abc import Sequence

from rankcall.diagnose.hang import call_names
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import JobSnapshot, RankView

# Raised by verify_operation in accelerate/utils/operations.py, and by our own Accelerator. Each lists the shapes.
_REFUSAL = ".DistributedOperationException"
_SHAPES = re.compile(r"^  (?:- Process|ranks?) (\d{1,7}(?:(?:-|, )\d{1,7})*): (.*)$", re.MULTILINE)


def refused_shapes(failed: Sequence[RankView], snapshot: JobSnapshot) -> Finding | None:
    messages = [view.raised.message for view in failed if view.raised and view.raised.type.endswith(_REFUSAL)]
    by_shape: dict[str, list[int]] = defaultdict(list)
    for spans, shape in _SHAPES.findall(messages[0]) if len(messages) == len(failed) else ():
        for first, _, last in (span.partition("-") for span in spans.split(", ")):
            by_shape[shape[:80]] += range(int(first), int(last or first) + 1)
    if len(sides := sorted(by_shape.items(), key=lambda side: len(side[1]))) < 2:
        return None
    odd = sorted(rank for _, ranks in sides[:-1] for rank in ranks) if len(sides[-1][1]) > len(sides[-2][1]) else []
    parts = [f"{words.ranks(ranks)} gave {shape}" for shape, ranks in sides]
    name = call_names.method(failed[0]) or "a collective"
    return Finding(
        code=Code.COLLECTIVE_MISMATCH,
        summary=f"`{name}` got different data: {words.listing(parts[:-1], 3)} while {parts[-1]}",
        nodes=call_names.hosts(view for view in snapshot.ranks if view.rank in odd),
        ranks=odd,
        locations=call_names.places((view, None) for view in failed),
        evidence=["The Accelerator's debug mode compared them before the call."],
        fix="Make the same call on every rank, with tensors of one shape: `pad_across_processes` evens them out.",
    )
