"""The part of the probe that every Python of the job runs as it starts.

It imports only what is built in. The rest is loaded when torch is imported, or when there is a failure to report.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import atexit
import faulthandler
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, ModuleType, TracebackType
    from typing import Any, Callable

    from .session import Session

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


def session() -> Session:
    if process.session is None:
        from .session import Session

        process.session = Session(process)
    return process.session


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


def _enable(file: Any = None, *arguments: Any, **keywords: Any) -> None:
    """Stands for `faulthandler.enable`, which has one file only, and which torchelastic's @record calls."""
    global shown_on_stderr, diverted
    if process.stack_file >= 0 and not diverted and file in (None, 2, sys.stderr, sys.__stderr__):
        shown_on_stderr = True
        contained(os.write, process.stack_file, SHOW)
        return
    diverted = True
    if process.session is not None:
        contained(process.session.release_abort)
    enable_faulthandler(sys.stderr if file is None else file, *arguments, **keywords)


def _after_fork() -> None:
    global process
    if process.session is not None:
        contained(process.session.disown)
    parent, process = process, Process()
    if parent.stack_file >= 0 or process.rank is not None:
        open_stack_file()
    if parent.stack_file >= 0:
        os.close(parent.stack_file)


def _at_exit() -> None:
    if process.session is not None:
        contained(process.session.leaving)


def _is_uncaught() -> bool:
    """Whether Python itself has called the hook. Some libraries call it to print an exception, and carry on."""
    frame: FrameType = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
    running = frame.f_code.co_name in ("<module>", "_run_module_as_main")
    return not running and _thread.get_ident() == process.main and not sys.flags.inspect


def _hook_exceptions() -> None:
    earlier = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        earlier(kind, error, traceback)
        if (process.rank is not None or process.session is not None) and _is_uncaught():
            contained(lambda: session().failing(error))

    sys.excepthook = excepthook


class _TorchFinder:
    """Finds nothing itself: it tells when torch's import begins and when it has ended."""

    searching = False  # Other tools' import hooks go through sys.meta_path again, and would come back here for ever.

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != "torch" or self.searching:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        self.searching = True
        try:
            spec = next(filter(None, (finder.find_spec(name, None) for finder in others)), None)
        finally:
            self.searching = False
        if spec is not None:
            contained(self._wrap, spec.loader)
        return spec

    def _wrap(self, loader: Any) -> None:
        original = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            if module.__name__ != "torch":  # A zip archive's modules share one loader.
                original(module)
                return
            del loader.exec_module
            if process.rank is not None:
                contained(lambda: session().importing_torch())
            original(module)
            self.searching = True  # For good. Leaving sys.meta_path could make another thread's import skip a finder.
            contained(_hook_torch, module)

        loader.exec_module = exec_module


def _hook_torch(torch: ModuleType) -> None:
    from . import hooks

    hooks.install(torch)


def start() -> None:
    if not os.path.isdir(FOLDER):  # The job has ended, and this process descends from one that outlived it.
        return
    sys.meta_path.insert(0, _TorchFinder())
    _hook_exceptions()
    atexit.register(_at_exit)  # The first to be registered runs last, and the script's own may still communicate.
    os.register_at_fork(after_in_child=lambda: contained(_after_fork))
    faulthandler.enable = _enable
    if process.rank is not None:
        contained(open_stack_file)
    if "torch" in sys.modules:  # A .pth file has imported it.
        contained(_hook_torch, sys.modules["torch"])
