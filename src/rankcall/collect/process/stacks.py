"""Gets the Python stack of a process that cannot answer for itself."""

import contextlib
import ctypes
import json
import os
import re
import shutil
import signal
import subprocess
from typing import Any, NamedTuple

from rankcall.collect.process.processes import handles
from rankcall.model.calls import Frame

STACK_SIGNAL = getattr(signal, "SIGRTMAX", 5) - 5  # The probe has faulthandler answer it. It ends any other process.

# The formats of CPython's faulthandler.c and traceback.c.
_FATAL = re.compile(r"^Fatal Python error: .*", re.MULTILINE)
_THREAD = re.compile(r"^(Current thread|Thread|Stack) ?(0x[0-9a-f]+)?.*\(most recent call first\):$")
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,10}) in (.*)$')
# faulthandler leaves a backslash as it is, so what follows one need not be a character.
_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|u([0-9a-f]{4})|U(00(?:0[0-9a-f]|10)[0-9a-f]{4}))")


class Dump(NamedTuple):
    """What faulthandler wrote."""

    fatal: str  # Its first line after a fatal signal.
    threads: dict[int, list[Frame]]  # By thread id, newest thread first.
    current: int | None  # The thread that got the signal, if it runs Python.

    def main(self, ident: int = 0) -> list[Frame]:
        return self.threads.get(ident) or next(reversed(self.threads.values()), [])


def parse_dump(text: str) -> Dump:
    """Reads the dump of a fatal signal if there is one, and else all of the text."""
    fatal = _FATAL.search(text)
    threads: dict[int, list[Frame]] = {}
    stack: list[Frame] = []
    current = None
    for line in text[fatal.start() if fatal else 0 :].splitlines():
        if thread := _THREAD.match(line):
            ident = int(thread[2] or "0", 16)
            stack = threads[ident] = []
            current = current if thread[1] == "Thread" else ident
        elif (frame := _FRAME.match(line)) and "/rankcall/probe/" not in frame[1]:
            stack.append(Frame(_unescape(frame[1]), int(frame[2]), _unescape(frame[3])))
    return Dump(fatal[0] if fatal else "", threads, current)


def _unescape(text: str) -> str:
    plain = _ESCAPE.sub(lambda found: chr(int(found[found.lastindex or 1], 16)), text)
    return plain.encode(errors="replace").decode()


def ask_for_stack(pid: int, thread: int = 0) -> bool:
    """Has a process that runs the probe write its stack, and says whether it was asked.

    Sent to the probe's own thread, the signal interrupts no system call of the job's.
    """
    if not STACK_SIGNAL or not handles(pid, STACK_SIGNAL):
        return False
    if thread and (tgkill := getattr(ctypes.CDLL(None), "tgkill", None)):
        return bool(tgkill(pid, thread, STACK_SIGNAL) == 0)
    with contextlib.suppress(OSError):
        os.kill(pid, STACK_SIGNAL)
        return True
    return False


def spy(pid: int, seconds: float) -> list[Frame]:
    """The main thread's stack from py-spy, where that is installed and allowed. It reads a stopped process too."""
    # From Python 3.11 it gives a method with its class, which no other source of stacks does.
    stack = [Frame(each["filename"], each["line"], each["name"].rpartition(".")[2]) for each in _spy(pid, seconds)]
    return [frame for frame in stack if "/rankcall/probe/" not in frame.file]


def spy_numbers(pid: int, seconds: float, file: str) -> dict[str, int] | None:
    """The whole numbers among the variables of the main thread's frames in one file. None if there is no stack."""
    frames = _spy(pid, seconds, "--locals") or _spy(
        pid, seconds, "--locals"
    )  # A running stack may change as it is read.
    variables = [each for frame in frames if frame["filename"].endswith(file) for each in frame["locals"] or ()]
    return (
        {each["name"]: int(each["repr"]) for each in variables if (each["repr"] or "").isdecimal()} if frames else None
    )


def _spy(pid: int, seconds: float, *flags: str) -> list[dict[str, Any]]:
    if not (program := shutil.which("py-spy")):
        return []
    command = [program, "dump", "--nonblocking", "--json", *flags, "--pid", str(pid)]
    try:
        threads = json.loads(subprocess.run(command, capture_output=True, timeout=seconds, check=True).stdout)
        return list(
            next((thread for thread in threads if thread["thread_name"] == "MainThread"), threads[-1])["frames"]
        )
    except (OSError, subprocess.SubprocessError, ValueError, LookupError):
        return []
