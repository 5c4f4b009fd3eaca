"""Which line of a stack is the user's own, and whether a debugger holds it there."""

import re
from collections.abc import Sequence

from rankcall.model.calls import Frame

_INSTALLED = re.compile(r"/(?:site|dist)-packages/")
_INTERPRETER = re.compile(r"^<(?!string>|stdin>)|/lib(?:64)?/python\d[\d.]*t?/(?!(?:site|dist)-packages/)")
_PLUMBING = re.compile(r"(?:/(?:site|dist)-packages/(?:torch|accelerate)|/rankcall/(?:probe|train|programs))/")
_ENTRY_POINT = re.compile(r"/bin/[^/.]+$")  # The stub that pip writes for a console script.
_DEBUGGER = ("/bdb.py", "/pdb.py")  # ipdb, pudb and torch.distributed.breakpoint are built on these.


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost line of the user's code or, where a framework is the whole program, the framework's."""
    outside = [frame for frame in stack if not _INTERPRETER.search(frame.file) and not _PLUMBING.search(frame.file)]
    own = [frame for frame in outside if not _INSTALLED.search(frame.file) and not _ENTRY_POINT.search(frame.file)]
    return next(iter(own or outside), None)


def is_in_debugger(stack: Sequence[Frame]) -> bool:
    """Whether a debugger has taken over from the user's line. One that only runs the script stands further out."""
    own = user_frame(stack)
    inner = stack[: stack.index(own)] if own else stack
    return any(frame.file.endswith(_DEBUGGER) for frame in inner)
