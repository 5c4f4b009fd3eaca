"""A last word before SIGABRT.

Gloo aborts within milliseconds of receiving more than it expects, and NCCL's watchdog aborts at a timeout. Only the
dying process knows which call it was, and a handler set with `signal.signal` never gets its turn. This one is a C
handler that runs Python. That is not async-signal-safe, so the agent, which sees faulthandler's output, sends a
second SIGABRT if the process lingers; `sysv_signal` has by then put the default action back.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import re
import signal
from typing import Callable

from . import state

_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_PR_GET_NAME = 16
# The mangled names of the exceptions of torch, Gloo and the C++ library, whose first base is std::exception.
_PLAIN_ERRORS = re.compile(rb"N3c10\d+\w*ErrorE|N4gloo\d+(?:EnforceNotMet|\w*Exception)E|St13runtime_error")
_FATAL = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT)


class AbortHook:
    def __init__(self, last_word: Callable[[str], None]) -> None:
        self.libc = ctypes.CDLL(None)
        self.last_word = last_word
        self.handler = _Handler(self._aborting)
        self.armed = False

    def arm(self) -> None:
        ours = state.process.stack_file >= 0 and not state.diverted
        if ours and hasattr(self.libc, "sysv_signal") and signal.getsignal(signal.SIGABRT) in (signal.SIG_DFL, None):
            self._put_behind_faulthandler(self.handler)
            self.armed = True

    def release(self) -> None:
        if self.armed:
            self.armed = False
            self._put_behind_faulthandler(None)

    def _handler_of(self, number: int) -> int | None:
        action = (ctypes.c_void_p * 32)()  # Room for glibc's struct sigaction, whose first field is the handler.
        self.libc.sigaction(number, None, action)
        return ctypes.c_void_p(action[0]).value

    def _put_behind_faulthandler(self, handler: object) -> None:
        # Turning faulthandler off and on would displace a later handler, such as the JVM's, which needs its SIGSEGV.
        if len({self._handler_of(number) for number in _FATAL}) > 1:
            return
        faulthandler.disable()
        self.libc.sysv_signal(signal.SIGABRT, handler)
        state.enable_faulthandler(state.process.stack_file)

    def _aborting(self, number: int) -> None:
        try:
            name = ctypes.create_string_buffer(16)
            self.libc.prctl(_PR_GET_NAME, name)
            state.contained(self.last_word, name.value.decode(errors="replace"))
        finally:
            getattr(self.libc, "raise")(number)  # abort() would raise it again by itself, but `kill -ABRT` would not.


class _ExceptionPointer(ctypes.Structure):
    """C++ returns a std::exception_ptr through memory, as C does a struct of this size."""

    _fields_ = (("thrown", ctypes.c_void_p), ("unused", ctypes.c_void_p * 3))


def uncaught_message() -> str:
    """The `what()` of the C++ exception that this thread is aborting for. It is printed only to standard error."""
    library = ctypes.CDLL("libstdc++.so.6", mode=os.RTLD_NOLOAD)
    current_type, current = library["__cxa_current_exception_type"], library["_ZSt17current_exceptionv"]
    current_type.restype, current.restype = ctypes.POINTER(ctypes.c_char_p * 2), _ExceptionPointer
    kind = current_type()  # A std::type_info, whose second word is the name.
    if not kind or not _PLAIN_ERRORS.match(kind.contents[1]):
        return ""
    thrown = current().thrown
    methods = ctypes.cast(thrown, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p * 3))).contents.contents
    what = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p)(methods[2] or 0)  # After the two destructors.
    message: bytes = what(thrown)
    return message.decode(errors="replace").partition("\nException raised from ")[0].strip()
