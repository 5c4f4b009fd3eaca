"""How a rank's Python comes to its end. Exit handlers are not told the status, so it has to be noted on the way."""

from __future__ import annotations

import _sitebuiltins
import _thread
import contextlib
import functools
import opcode
import sys
import threading
from types import FrameType
from typing import Any

from . import stacks, state


class Exits:
    def __init__(self, process: state.Process) -> None:
        self.process = process
        self.outermost: FrameType | None = None  # Of the main thread.
        self.latest: dict[str, Any] = {}  # The latest `sys.exit`, which the script may have caught.
        self.dead_thread = ""

    def install(self) -> None:
        self.outermost = stacks.chain(sys._current_frames()[self.process.main])[-1]
        original, builtin, earlier = sys.exit, _sitebuiltins.Quitter.__call__, threading.excepthook

        @functools.wraps(original)
        def exit(status: Any = None) -> Any:
            state.contained(self._note, status, sys._getframe(1), sys.exc_info()[1])
            original(status)

        def quit(quitter: Any, code: Any = None) -> Any:  # The built-in `exit` and `quit`.
            state.contained(self._note, code, sys._getframe(1), sys.exc_info()[1])
            builtin(quitter, code)

        def excepthook(event: Any) -> None:
            if isinstance(event.exc_value, Exception):
                name = getattr(event.thread, "name", "")
                self.dead_thread = f"Its thread {name} has died of {stacks.headline(event.exc_value)[:200]}"
            earlier(event)

        sys.exit, threading.excepthook = exit, excepthook
        _sitebuiltins.Quitter.__call__ = quit  # type: ignore[assignment]

    def _note(self, status: object, frame: FrameType, handled: BaseException | None) -> None:
        if _thread.get_ident() == self.process.main and self.process is state.process:
            code = 0 if status is None else status & 0xFF if isinstance(status, int) else 1
            self.latest = {"status": code, "stack": stacks.describe(stacks.chain(frame))}
            if isinstance(status, str):
                self.latest["last_words"] = [status[: stacks.LONGEST_MESSAGE]]
            if code and isinstance(handled, Exception):  # Hydra and others print the exception and exit with 1.
                self.latest.update(self.failure(handled))

    def manner(self) -> dict[str, Any]:
        """For an exit handler: what is known of the ending. After `raise SystemExit` that is nothing."""
        frame, self.outermost = self.outermost, None
        if frame is not None and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN"):
            return {"status": 0}
        # Python sets it also where the script has replaced sys.excepthook; pytest sets it to what it has caught.
        error = getattr(sys, "last_value", None)
        if error is not None and error.__traceback__ is not None and error.__traceback__.tb_frame is frame:
            return self.failure(error)
        return self.latest

    def failure(self, error: BaseException) -> dict[str, Any]:
        failed_id, label = self.process.failed_label
        facts: dict[str, Any] = {"raised": stacks.describe_error(error)}
        with contextlib.suppress(Exception):  # A lazy module's parameters have no shape yet.
            frames = stacks.frames_of(error)
            facts["failure"] = {**stacks.trainer_state(frames), "label": label if failed_id == id(error) else ""}
            facts["failure"]["model"] = stacks.wrapped_model(frames)
        return facts
