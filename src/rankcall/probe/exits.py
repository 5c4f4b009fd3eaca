"""How a rank's Python comes to its end. Exit handlers are not told the status, so it has to be noted on the way."""

from __future__ import annotations

import _sitebuiltins
import _thread
import contextlib
import opcode
import sys
import threading
from types import FrameType
from typing import Any, Callable

from . import stacks, state


class Exits:
    def __init__(self, process: state.Process) -> None:
        self.process = process
        self.outermost: FrameType | None = None  # Of the main thread.
        self.latest: dict[str, Any] = {}  # The latest `sys.exit`, which the script may have caught.
        self.hook_exited = False  # That call came from an exception hook.
        self.dead_thread = ""

    def install(self, script_ended: Callable[[], None]) -> None:
        """`script_ended` is called once the exception hook has returned, before Python waits for other threads."""
        self.outermost = stacks.chain(sys._current_frames()[self.process.main])[-1]
        builtin, earlier = _sitebuiltins.Quitter.__call__, threading.excepthook

        def quit(quitter: Any, code: Any = None) -> Any:  # The built-in `exit` and `quit`.
            state.contained(self.note, code, sys._getframe(1))
            builtin(quitter, code)

        def excepthook(event: Any) -> None:
            if isinstance(event.exc_value, Exception):
                name = getattr(event.thread, "name", "")
                self.dead_thread = f"Its thread {name} has died of {stacks.headline(event.exc_value)[:200]}"
            earlier(event)

        threading.excepthook = excepthook
        _sitebuiltins.Quitter.__call__ = quit  # type: ignore[assignment]
        with contextlib.suppress(AttributeError, RuntimeError):  # From Python 3.9, and only before the shutdown.
            threading._register_atexit(state.contained, script_ended)  # type: ignore[attr-defined]

    def note(self, status: object, frame: FrameType) -> None:
        """`frame` calls `sys.exit` with this status."""
        if _thread.get_ident() != self.process.main or self.process is not state.process:
            return
        code = 0 if status is None else status & 0xFF if isinstance(status, int) else 1
        if frame.f_code.co_filename.endswith("multiprocessing/spawn.py") and self.latest.get("status") == code:
            return  # It passes on the status with which its target has exited.
        self.latest = {"status": code, "stack": stacks.describe(stacks.chain(frame))}
        self.hook_exited = self.uncaught() is not None
        if isinstance(status, str):
            self.latest["last_words"] = [status[: stacks.LONGEST_MESSAGE]]
        handled = self.uncaught() or sys.exc_info()[1]
        if code and isinstance(handled, Exception):  # Hydra and others print the exception and exit with 1.
            self.latest.update(self.failure(handled))

    def uncaught(self) -> BaseException | None:
        """The exception that has ended the script. Python notes it before it calls any hook."""
        error: BaseException | None = getattr(sys, "last_value", None)  # pytest sets it to what it has caught.
        if error is not None and error.__traceback__ is not None and error.__traceback__.tb_frame is self.outermost:
            return error
        return None

    def fatal(self) -> BaseException | None:
        """The uncaught exception, if the script's own hook cannot have turned it into a success."""
        if self.hook_exited:
            return self.uncaught() if self.latest["status"] else None
        names = getattr(getattr(sys.excepthook, "__code__", None), "co_names", ())
        return None if "SystemExit" in names else self.uncaught()

    def manner(self) -> dict[str, Any]:
        """For an exit handler: what is known of the ending. After `raise SystemExit` that is nothing."""
        error, uncaught = self.fatal(), self.uncaught()
        frame, self.outermost = self.outermost, None
        if frame is not None and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return {"status": 0}
        if error is not None:
            return self.failure(error)
        if uncaught is not None and not self.hook_exited:  # The exit status will tell whether it counts.
            return {"handling": stacks.describe_error(uncaught)}
        return self.latest

    def failure(self, error: BaseException) -> dict[str, Any]:
        failed_id, label = self.process.failed_label
        facts: dict[str, Any] = {"raised": stacks.describe_error(error)}
        with contextlib.suppress(Exception):  # A lazy module's parameters have no shape yet.
            frames = stacks.frames_of(error)
            facts["failure"] = {**stacks.trainer_state(frames), "label": label if failed_id == id(error) else ""}
            facts["failure"]["model"] = stacks.wrapped_model(frames)
        return facts
