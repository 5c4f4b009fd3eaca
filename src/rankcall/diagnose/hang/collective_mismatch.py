"""Ranks that issued different collectives at one sequence number of one group."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from rankcall.diagnose import remedies
from rankcall.diagnose.hang import call_names, history, model_mismatch, origin, stack_parting
from rankcall.diagnose.hang.stack_parting import who
from rankcall.diagnose.hang.wait_graph import Group, Wait, Waits
from rankcall.diagnose.remedies import Remedy
from rankcall.model import words
from rankcall.model.backends import Backend
from rankcall.model.calls import ANY_TYPE, Call, Form, GroupView, Shapes
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding
from rankcall.model.ranks import RankView

# c10::ScalarType's names, with torch's own and the width in bytes.
_TYPES = {
    "Float": ("float32", 4),
    "Double": ("float64", 8),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "Bool": ("bool", 1),
    ANY_TYPE: ("elements", 1),
    "ComplexFloat": ("complex64", 8),
    "ComplexDouble": ("complex128", 16),
}
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_COPYING = ("broadcast", "all_gather", "gather", "scatter")
_CLOSES_BATCH = re.compile(r"(?:[A-Z_]+_)?coalesced")  # The names that ProcessGroupNCCL::endCoalescing gives.

Difference = Literal["op", "size", "objects"]
Side = list[tuple[RankView, Call]]


class Mismatch(NamedTuple):
    group: Group
    number: int
    sides: Sequence[Side]  # The smallest first.
    differs: Difference

    @property
    def calls(self) -> Iterator[tuple[RankView, Call]]:
        return (pair for side in self.sides for pair in side)

    @property
    def odd(self) -> list[RankView]:
        """The ranks outside the largest side. With no largest side, nobody is known to be at fault."""
        tied = len(self.sides[-1]) == len(self.sides[-2])
        return [] if tied else [view for side in self.sides[:-1] for view, _ in side]


@lru_cache(maxsize=4096)
def _signature(backend: Backend, op: str, inputs: Shapes, outputs: Shapes, dtype: str) -> tuple[str, Hashable]:
    """What must agree between ranks: the collective, and its size where that is known and may not differ."""
    op = call_names.plain(op)
    if backend.barrier_is_all_reduce and op == "barrier":
        return "all_reduce", (1, "Float")
    totals = [sum(map(math.prod, side)) for side in (inputs, outputs) if side]
    if not totals or not dtype or (backend.on_gpus and op in ("gather", "scatter")):
        return op, None
    # The root of a gather or scatter has everyone's part on one side, and its own on the other.
    elements = min(totals) if op in ("gather", "scatter") else totals[0]
    if backend.on_gpus and op == "all_gather":  # The ranks may give parts of different sizes.
        elements = totals[-1]
    if op in _REDUCING:
        return op, (elements, dtype)
    # A copy moves bytes: two floats may be received as eight bytes.
    return op, (elements * _TYPES[dtype][1] if op in _COPYING and dtype in _TYPES else None)


def mismatches(waits: Waits, objects: bool = False) -> Iterator[Mismatch]:
    """Each group's differences, oldest first. With `objects`, calls of one size count if their purposes differ.

    That is for after a failure: a rank that gathers objects may get a tensor, or objects meant for another call.
    """
    for group in waits.groups.values():
        signatures: dict[int, set[tuple[str, Hashable]]] = defaultdict(set)
        for number, op, inputs, outputs, dtype in group.forms:
            signatures[number].add(_signature(group.backend, op, inputs, outputs, dtype))
        doubtful = {number for number, found in signatures.items() if objects or len(found) > 1}
        by_number: dict[int, Side] = defaultdict(list)
        for rank, side in group.sides.items() if doubtful else ():
            for call in _comparable(side, doubtful):
                by_number[call.number].append((waits.views[rank], call))
        for number, calls in sorted(by_number.items()):
            yield from _compare(group, number, calls, objects)


def _compare(group: Group, number: int, calls: Side, objects: bool) -> list[Mismatch]:
    signed = [_signature(group.backend, call.op, call.inputs, call.outputs, call.dtype) for _, call in calls]
    ways: dict[Difference, Iterable[Hashable]] = {
        "op": (op for op, _ in signed),
        "size": (size for _, size in signed),
        "objects": (_purpose(*pair) for pair in calls if objects),
    }
    for differs, keys in ways.items():
        if len(sides := _split(calls, keys)) > 1:
            return [Mismatch(group, number, sides, differs)]
    return []


def finished(waits: Waits) -> Iterator[Mismatch]:
    """The differences among calls that have returned on every rank, as far back as the recorders go."""
    for group in waits.groups.values():

        def signature(form: Form, backend: Backend = group.backend) -> Hashable:
            return _signature(backend, form.op, form.inputs, form.outputs, form.dtype)

        for number in history.differing_numbers(group, signature):
            sides = group.sides.items()
            if not any(call.number == number and not call.done for _, side in sides for call in side.calls):
                known = ((rank, side.history and side.history.call(number)) for rank, side in sides)
                yield from _compare(group, number, [(waits.views[rank], call) for rank, call in known if call], False)
    yield from (found for found in mismatches(waits) if all(call.done for _, call in found.calls))


def _comparable(side: GroupView, numbers: set[int]) -> list[Call]:
    """A rank's calls with these numbers, except NCCL's batches, whose parts share a number and differ by design."""
    calls = [call for call in side.calls if call.number in numbers]
    parts = Counter(call.number for call in calls)
    return [call for call in calls if parts[call.number] == 1 and not _CLOSES_BATCH.fullmatch(call.op)]


def _purpose(view: RankView, call: Call) -> str | None:
    """What the data is: tensors, DDP's account of a model, or objects for some function of a library."""
    if not call.stack:
        return None
    if model_mismatch.is_comparing(call.stack):
        return "a model"
    of_objects = any("object" in frame.function and frame.file.endswith(call_names.C10D) for frame in call.stack)
    return f"objects for {call_names.entered(call.stack)}" if of_objects else "tensors"


def _split(calls: Side, keys: Iterable[Hashable]) -> list[Side]:
    """The calls by key, the fewest first. None stands for what is not known."""
    sides: dict[Hashable, Side] = defaultdict(list)
    for pair, key in zip(calls, keys, strict=False):
        if key is not None:
            sides[key].append(pair)
    return sorted(sides.values(), key=lambda side: (len(side), side[0][0].rank))


def is_proof(mismatch: Mismatch, waits: Waits) -> bool:
    """Whether the calls can never finish, once a second snapshot has shown no movement."""
    group = mismatch.group
    if not group.backend.gives_proofs:
        return False
    if not group.backend.cpu_runs_ahead:
        # A wait on a Future is a call into C++ from the user's own line, and shows only as rest.
        blocked = (view for view, _ in blocked_calls(mismatch, waits))
        return any(view.activity == "idle" or any(thread.inside for thread in view.threads) for view in blocked)
    # A GPU may finish calls that differ once a late rank has come, and a graph's replays are not numbered.
    for member in group.members:
        side = group.sides.get(member)
        if side is None or (side.issued or 0) < mismatch.number or waits.views[member].graphs:
            return False
    return mismatch.differs == "op" or len(set(map(_bytes, mismatch.sides))) > 1


def blocked_calls(mismatch: Mismatch, waits: Waits) -> Side:
    """The calls that differ and that a rank is waiting in."""
    return [(view, call) for view, call in mismatch.calls if not call.done and view.rank in waits.of]


def _bytes(side: Side) -> int:
    call = side[0][1]
    return sum(map(math.prod, call.inputs or call.outputs or ((1,),))) * _TYPES.get(call.dtype or "Float", ("", 0))[1]


def finding(mismatch: Mismatch) -> Finding:
    group, odd = mismatch.group, mismatch.odd
    names = [call_names.name(*side[0]) for side in mismatch.sides]
    same_call = len(set(names)) == 1
    evidence = [f"Each is {call_names.which(Wait(group, mismatch.sides[0][0][1]))}."]
    arrived = {view.rank for view, _ in mismatch.calls}
    if others := [member for member in group.members if member not in arrived]:
        evidence.append(f"No such call is known of {words.ranks(others)}.")
    if not odd:
        evidence.append("There is no majority, so either side may be the one at fault.")
    if mismatch.differs == "size" and not same_call:
        evidence += [f"{who(side).capitalize()} gave {_tensor(side[0][1])}." for side in mismatch.sides[:4]]
    evidence += stack_parting.evidence(mismatch.sides)
    found = Finding(
        code=Code.COLLECTIVE_MISMATCH,
        certainty=Certainty.LIKELY if mismatch.differs == "objects" else Certainty.PROVEN,
        summary=_summary(mismatch, names, same_call),
        nodes=call_names.hosts(odd),
        ranks=sorted(view.rank for view in odd),
        locations=call_names.places(mismatch.calls),
        evidence=[*evidence, *call_names.remarks(odd or [view for view, _ in mismatch.calls])],
        fix=_fix(mismatch, names, same_call),
    )
    handling = any(view.handling for view in odd)  # That exception is then what took the rank out of step.
    advice = None if handling else remedies.for_mismatch(mismatch.sides)
    if advice or handling:
        return remedies.advised(found, advice)
    return origin.leading(found, group, mismatch.number, mismatch.sides[0], mismatch.sides[-1])


def _tensor(call: Call) -> str:
    shapes = min(filter(None, (call.inputs, call.outputs)), key=lambda side: sum(map(math.prod, side)), default=())
    if call_names.plain(call.op) == "reduce_scatter":
        shapes = call.inputs
    if not shapes:
        return "no tensor"
    return f"{' and '.join(str(list(shape)) for shape in shapes)} {_TYPES.get(call.dtype, (call.dtype,))[0]}"


def _summary(mismatch: Mismatch, names: Sequence[str], same_call: bool) -> str:
    sides = mismatch.sides
    if same_call and mismatch.differs == "size":
        parts = [f"{who(side)} gave {_tensor(side[0][1])}" for side in sides]
        return f"{names[0]} got different tensors: {words.listing(parts[:-1], 3)} while {parts[-1]}"
    parts = [f"{who(side)} called {name}" for side, name in zip(sides, names, strict=True)]
    if label := _lone_label(mismatch):
        return f"`{label}` was called on {who(sides[0])} only, while {parts[1]}"
    return f"{words.listing(parts[:-1], 3)} while {parts[-1]}"


def _lone_label(mismatch: Mismatch) -> str:
    """The Accelerator's method that only the odd ranks are in."""
    label = mismatch.sides[0][0][0].label
    is_lone = len(mismatch.sides) == 2 and mismatch.odd and label != call_names.method(*mismatch.sides[1][0])
    return label if is_lone else ""


def _fix(mismatch: Mismatch, names: Sequence[str], same_call: bool) -> str:
    methods = [call_names.method(*side[0]) for side in mismatch.sides]
    if any(view.handling for view in mismatch.odd):
        return "Fix that exception: it took its rank out of step, into a collective in an `except` or `finally` block."
    if label := _lone_label(mismatch):
        return f"Every rank must call `{label}`: move the call out of the `if` that picks the rank."
    if same_call and "backward" in methods:
        return "Give every rank the same model, and have the same parameters get a gradient on each."
    if same_call:
        gathers = call_names.plain(mismatch.sides[0][0][1].op).endswith("gather")
        fix = Remedy.PAD_BEFORE_GATHER.value if gathers else "Give it a tensor of the same size and type on every rank."
        return f"{fix} If your code does agree, one side has made the call once more than the other."
    if "backward" in methods:
        return (
            f"Have every rank take the same steps and make the same calls: {words.listing(names, 3)} must not depend "
            "on the rank or its data. Look for an `if` on the rank, or for a rank that runs out of batches first."
        )
    return (
        f"Have every rank call {words.listing(names, 3)} in the same order, or none of them: look for an `if` on the "
        "rank, an early `continue` or a caught exception before these lines."
    )
