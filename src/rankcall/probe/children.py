"""Hands the probe on to child processes, although the script's `os.environ` no longer has it on PYTHONPATH.

A launcher, a wrapper or a script that starts its own ranks must pass the probe on. Each Python takes the entry off
again as it starts.
"""

from __future__ import annotations

import _posixsubprocess
import os
import sys

from .builtin import wrap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

BOOT = os.path.join(os.path.dirname(__file__), "boot")
_PATH, _PROBE = b"PYTHONPATH", b"RANKCALL_PROBE"


def with_probe(path: str | None) -> str:
    """An empty entry would stand for the working folder, so the probe's folder twice stands for an empty variable."""
    if path is None:
        return BOOT
    return path if BOOT in path.split(os.pathsep) else BOOT + os.pathsep + (path or BOOT)


def restore_environment() -> None:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if entries == [BOOT]:
        del os.environ["PYTHONPATH"]
    elif BOOT in entries:
        os.environ["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if entry != BOOT)


def install() -> None:
    """A child that inherits its environment gets the C library's, and one that is given a copy gets it amended."""
    putenv = os.putenv
    putenv(_PATH, with_probe(os.environ.get("PYTHONPATH")))

    def put(original: Callable[..., None], name: Any, value: Any) -> None:
        original(name, with_probe(os.fsdecode(value)) if os.fsencode(name) == _PATH else value)

    def unset(original: Callable[..., None], name: Any) -> None:
        if os.fsencode(name) == _PATH:
            putenv(_PATH, BOOT)
        else:
            original(name)

    wrap(os, "putenv", put)
    wrap(os, "unsetenv", unset)
    for name in ("posix_spawn", "posix_spawnp", "execve"):
        wrap(os, name, _spawn)
    wrap(_posixsubprocess, "fork_exec", _fork_exec)
    if hasattr(sys.modules.get("subprocess"), "_fork_exec"):  # A .pth file has imported it.
        vars(sys.modules["subprocess"])["_fork_exec"] = _posixsubprocess.fork_exec


def _spawn(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) == 3 and hasattr(arguments[2], "items"):
        env = {os.fsencode(name): value for name, value in arguments[2].items()}
        if _PROBE in env:
            env[_PATH] = with_probe(os.fsdecode(env[_PATH]) if _PATH in env else None)
            arguments = (*arguments[:2], env)
    return original(*arguments, **keywords)


def _fork_exec(original: Callable[..., Any], *arguments: Any) -> Any:
    entries = arguments[5] or ()  # NAME=value, or None to inherit.
    if any(entry.startswith(_PROBE + b"=") for entry in entries):
        prefix = _PATH + b"="
        path = next((os.fsdecode(entry[len(prefix) :]) for entry in entries if entry.startswith(prefix)), None)
        kept = [entry for entry in entries if not entry.startswith(prefix)]
        arguments = (*arguments[:5], [*kept, prefix + os.fsencode(with_probe(path))], *arguments[6:])
    return original(*arguments)
