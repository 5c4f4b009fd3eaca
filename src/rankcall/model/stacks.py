"""Which line of a stack is the user's own, and whether a debugger holds it there."""

import itertools
import re
from collections.abc import Sequence

from rankcall.model.calls import Frame

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_INTERPRETER = re.compile(r"^<(?!string>|stdin>|ipython-)|/lib(?:64)?/python\d[\d.]*t?/(?!(?:site|dist)-packages/)")
_ENTRY_POINT = re.compile(r"/bin/[^/.]+$")  # The stub that pip writes for a console script.
_INLINE = ("<string>", "<stdin>")  # A script given to `python -c` or on standard input, or code made by `exec`.
_DEBUGGER = ("/bdb.py", "/pdb.py")  # ipdb, pudb and torch.distributed.breakpoint are built on these.

# Libraries that people install from a checkout, each known by its own layout. A checkout's examples are the user's.
_CHECKOUT = re.compile(
    r".*/src/(transformers|accelerate|peft|diffusers|datasets|lightning|pytorch_lightning|liger_kernel)/"
    r"(?!examples/|scripts/|tests/)"
    r"|.*/(torch)/(?:nn|fx|amp|jit|distributed|autograd|cuda|optim|utils|multiprocessing|_\w+|serialization)[/.]"
    r"|.*/(deepspeed)/(?:runtime|comm|ops|utils|moe|launcher|accelerator|checkpoint|__init__)[/.]"
    r"|.*/(trl)/(?:trainer|models|extras)/|.*/(megatron)/core/|.*/(rankcall)/(?:probe|train|programs)/"
    # Code that a library writes or downloads.
    r"|.*/(torchinductor|unsloth_compiled_cache|transformers_modules)(?:_[^/]*)?/"
)
_PLUMBING = frozenset(["torch", "accelerate", "rankcall", "torchinductor", "lightning_utilities"])
# The functions from which Transformers' Trainer and Lightning run callbacks, each with its file.
_RUNS_CALLBACKS = {"call_event": "transformers/trainer_callback.py", "_call_callback_hooks": "lightning/"}
# These start a program or wrap its main function, and so stand outermost without being the program.
_STARTERS = frozenset(["ray", "hydra", "click", "typer", "fire", "absl", "submitit", "debugpy", "_pytest", "pluggy"])


def library(file: str) -> str:
    """The name of the library that a file belongs to; empty for the user's own files."""
    if found := _INSTALLED.match(file) or _CHECKOUT.match(file):
        return found[found.lastindex or 0]
    return ""


def is_own(file: str) -> bool:
    return not library(file) and not _INTERPRETER.search(file)


def short_path(file: str) -> str:
    """An installed file's path from its package on: `transformers/trainer.py`."""
    return file.rpartition("-packages/")[2] if _INSTALLED.match(file) else file


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """The innermost line of the user's code.

    Where an installed tool is the whole program, it is the tool's innermost line, and not that of a library below it.
    A callback counts as the user's code even if it is installed, since the user chose to add it.
    """
    outside = _outside_plumbing(stack)
    added = callback(stack)
    owners = {"", library(added.file) if added else ""}
    own = [frame for frame, owner in outside if owner in owners and not _ENTRY_POINT.search(frame.file)]
    tool = next((owner for _, owner in reversed(outside) if owner and owner not in _STARTERS), "")
    return next(iter(own or [frame for frame, owner in outside if owner == tool]), None)


def callback(stack: Sequence[Frame]) -> Frame | None:
    """The method of a callback that a trainer is running, unless the callback comes with that trainer."""
    if not any(map(_runs_callbacks, stack)):
        return None
    pairs = itertools.pairwise(_outside_plumbing(stack))
    return next((frame for (frame, owner), (caller, its) in pairs if _runs_callbacks(caller) and owner != its), None)


def _runs_callbacks(frame: Frame) -> bool:
    return frame.function in _RUNS_CALLBACKS and _RUNS_CALLBACKS[frame.function] in frame.file


def _outside_plumbing(stack: Sequence[Frame]) -> list[tuple[Frame, str]]:
    """The frames that are neither Python's nor torch's or the like, each with its library."""
    # A process that multiprocessing spawns also starts in `<string>`.
    inline = bool(stack) and stack[-1].file in _INLINE and not any(f.function == "spawn_main" for f in stack)
    frames = [
        (frame, library(frame.file))
        for frame in stack
        if not _INTERPRETER.search(frame.file) and (inline or frame.file not in _INLINE)
    ]
    return [(frame, owner) for frame, owner in frames if owner not in _PLUMBING]


def passes_through(stack: Sequence[Frame], functions: re.Pattern[str]) -> bool:
    """Whether the pattern is found in some frame's `file:function`."""
    return any(functions.search(f"{frame.file}:{frame.function}") for frame in stack)


def is_in_debugger(stack: Sequence[Frame]) -> bool:
    """Whether a debugger has taken over from the user's line. One that only runs the script stands further out."""
    own = user_frame(stack)
    inner = stack[: stack.index(own)] if own else stack
    return any(frame.file.endswith(_DEBUGGER) for frame in inner)
