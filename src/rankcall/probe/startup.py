"""The part of the probe that every Python of the job runs as it starts.

It imports only what is built in. The rest is loaded when torch is imported, or when there is a failure to report.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import os
import sys

from . import builtin, children, state
from .state import contained

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, ModuleType, TracebackType
    from typing import Any, Callable

    from .session import Session


def _session() -> Session:
    from .session import current

    return current()


def _at_exit() -> None:
    if state.process.session is not None:
        contained(state.process.session.leaving)


def _exit(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if state.process.session is not None and len(arguments) <= 1 and not keywords:
        contained(state.process.session.exiting, arguments[0] if arguments else None, sys._getframe(2))
    return original(*arguments, **keywords)


def _is_last_word() -> bool:
    """Whether the process will now fail: Python has called our hook, at most through torch's.

    Some libraries call the hook to print an exception and carry on, and a hook of the script's may yet exit with 0.
    """
    frame: FrameType | None = sys._getframe(2) if sys._getframe(1).f_back else None
    while frame is not None and frame.f_code.co_filename.endswith("torch/distributed/distributed_c10d.py"):
        frame = frame.f_back
    return frame is None and _thread.get_ident() == state.process.main and not sys.flags.inspect


def _hook_exceptions() -> None:
    earlier = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        earlier(kind, error, traceback)
        if (state.process.rank is not None or state.process.session is not None) and _is_last_word():
            contained(lambda: _session().failing(error))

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
            if state.process.rank is not None:
                contained(lambda: _session().importing_torch())
            original(module)
            self.searching = True  # For good. Leaving sys.meta_path could make another thread's import skip a finder.
            contained(_hook_torch, module)

        loader.exec_module = exec_module


def _hook_torch(torch: ModuleType) -> None:
    from . import hooks

    hooks.install(torch)


def start() -> None:
    children.restore_environment()
    if not os.path.isdir(state.FOLDER):  # The job has ended, and this process descends from one that outlived it.
        return
    sys.meta_path.insert(0, _TorchFinder())
    _hook_exceptions()
    atexit.register(_at_exit)  # The first to be registered runs last, and the script's own may still communicate.
    os.register_at_fork(after_in_child=lambda: contained(state.after_fork))
    builtin.wrap(faulthandler, "enable", state.enable)
    builtin.wrap(sys, "exit", _exit)
    contained(children.install)
    if state.process.rank is not None:
        contained(state.open_stack_file)
    if "torch" in sys.modules:  # A .pth file has imported it.
        contained(_hook_torch, sys.modules["torch"])
