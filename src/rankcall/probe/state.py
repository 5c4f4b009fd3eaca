"""What the probe knows of its process, and the file to which that process writes its stacks.

Every Python of the job loads this as it starts, so it imports only what is built in.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import faulthandler
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable, Protocol

    class Session(Protocol):
        def complain(self, error: Exception) -> None: ...

        def release_abort(self) -> None: ...

        def disown(self) -> None: ...

        def leaving(self) -> None: ...

        def exiting(self, status: object, frame: FrameType) -> None: ...


FOLDER = os.environ.get("RANKCALL_PROBE", "")
# Schedulers and scripts use the named signals, and the JVM uses SIGRTMAX - 2. Only Linux has real-time signals.
STACK_SIGNAL = getattr(_signal, "SIGRTMAX", 5) - 5
SHOW = b"show\n"  # In a stack file: the user wants a fatal signal's stack on standard error.


class Process:
    """What the probe knows of this process. A forked child starts afresh."""

    def __init__(self) -> None:
        # A launcher's own process may have RANK, as in a Kubeflow pod, but only a rank has LOCAL_RANK too.
        rank = os.environ.get("RANK", "")
        self.rank = int(rank) if rank.isdigit() and "LOCAL_RANK" in os.environ else None
        if os.environ.get("RANKCALL_PROBE_PARENT") == str(os.getppid()):
            self.rank = 0  # Accelerate's single process, which gets no rank variables.
        self.main = _thread.get_ident()
        self.stack_file = -1
        self.labels: dict[int, str] = {}  # By thread.
        self.failed_label = (0, "")  # The id of the latest exception to leave an annotation, and its name.
        self.session: Session | None = None


process = Process()
enable_faulthandler = faulthandler.enable
shown_on_stderr = faulthandler.is_enabled()  # The user asked for a fatal signal's stack, so the agent prints it.
diverted = False  # The user sends that stack to a file of their own.


class annotate:
    """Names what this thread does meanwhile, for findings to use. The outermost name counts."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.outermost = False

    def __enter__(self) -> None:
        self.outermost = _thread.get_ident() not in process.labels
        process.labels.setdefault(_thread.get_ident(), self.name)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.outermost:
            process.labels.pop(_thread.get_ident(), None)
            if error is not None:
                process.failed_label = (id(error), self.name)


def contained(action: Callable[..., object], *arguments: object) -> None:
    """Runs a piece of the probe. Whatever goes wrong in it, the job goes on."""
    try:
        action(*arguments)
    except Exception as error:
        if process.session is not None:
            process.session.complain(error)


def open_stack_file() -> None:
    """Has this process write its stack to a file of its own, at a fatal signal and when the agent asks."""
    process.stack_file = os.open(
        f"{FOLDER}/{os.getpid()}.stack", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600
    )
    answer_for_stacks(all_threads=False)
    if shown_on_stderr:
        os.write(process.stack_file, SHOW)
    if not diverted:
        enable_faulthandler(process.stack_file)


def answer_for_stacks(all_threads: bool) -> None:
    if STACK_SIGNAL and process.stack_file >= 0:
        faulthandler.register(STACK_SIGNAL, process.stack_file, all_threads=all_threads)


def enable(original: Callable[..., None], file: Any = None, *arguments: Any, **keywords: Any) -> None:
    """Stands for `faulthandler.enable`, which has one file only, and which torchelastic's @record calls."""
    global shown_on_stderr, diverted
    if process.stack_file >= 0 and not diverted and file in (None, 2, sys.stderr, sys.__stderr__):
        shown_on_stderr = True
        contained(os.write, process.stack_file, SHOW)
        return
    diverted = True
    if process.session is not None:
        contained(process.session.release_abort)
    original(sys.stderr if file is None else file, *arguments, **keywords)


def after_fork() -> None:
    global process
    if process.session is not None:
        contained(process.session.disown)
    parent, process = process, Process()
    if parent.stack_file >= 0 or process.rank is not None:
        open_stack_file()
    if parent.stack_file >= 0:
        os.close(parent.stack_file)
