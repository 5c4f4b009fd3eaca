"""For ranks that stand at one line of the script, such as `trainer.train()`: where they part inside the library."""

from collections.abc import Sequence

from rankcall.diagnose.hang import call_names
from rankcall.diagnose.locations import user_frame
from rankcall.model import words
from rankcall.model.calls import Call, Frame
from rankcall.model.ranks import RankView

Side = Sequence[tuple[RankView, Call | None]]

FUNCTIONS_SHOWN = 4


def evidence(sides: Sequence[Side]) -> list[str]:
    paths = [_inward(call_names.stack_of(*side[0])) for side in sides[:3]]
    if not all(paths) or len({_place(path[0]) for path in paths}) > 1:
        return []
    rows = enumerate(zip(*paths, strict=False))
    depth = next((depth for depth, frames in rows if len(set(map(_place, frames))) > 1), 0)
    if not depth:
        return []
    lines = ["They stand at one line of the script, and part inside the library:"]
    for side, path in zip(sides, paths, strict=False):
        view, names = side[0][0], [frame.function for frame in path[depth:] if not call_names.is_wrapper(frame)]
        where = f"{'/'.join(path[depth].file.split('/')[-2:])}:{path[depth].line}"
        chain = " > ".join(list(dict.fromkeys(names))[:FUNCTIONS_SHOWN])
        lines.append(f"{who(side).capitalize()}{stage(view)}: {chain} ({where}).")
    return lines


def who(side: Side) -> str:
    return words.ranks(view.rank for view, _ in side)


def stage(view: RankView) -> str:
    """Such as ", training at step 12", as far as that is known."""
    return f", {view.phase}" * bool(view.phase) + (f" at step {view.step:,}" if view.step is not None else "")


def _inward(stack: Sequence[Frame]) -> Sequence[Frame]:
    """From the user's line to the innermost frame."""
    own = user_frame(stack)
    return stack[stack.index(own) :: -1] if own else ()


def _place(frame: Frame) -> tuple[str, int]:
    return frame.file.rpartition("/")[2], frame.line
