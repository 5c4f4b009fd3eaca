"""Chooses the ranks' Python without starting one."""

import glob
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Mapping

from rankcall.config.errors import invalid, quoted
from rankcall.config.settings import Given, derived
from rankcall.model.request import Dialect
from rankcall.model.setting import Origin, Setting

# pip names the interpreter on the first line or, where its path is long or has spaces, on an `exec` line below.
_INTERPRETER = re.compile(r"""\A#! ?(\S*/python[\d.]*)(?:\s|$)|^'''exec' ["']?(/[^"'\n]*/python[\d.]*)["' ]""", re.M)


def choose_python(dialect: Dialect, given: Given, environ: Mapping[str, str]) -> Setting[str]:
    path = environ.get("PATH", os.defpath)
    chosen = given.find("python")
    if not chosen and dialect != "deepspeed" and environ.get("PYTHON_EXEC"):
        chosen = Setting(environ["PYTHON_EXEC"], Origin("variable", "PYTHON_EXEC"))
    if chosen:
        if not (found := shutil.which(os.path.expanduser(chosen.value), path=path)):
            summary = f"{chosen.origin} is {quoted(chosen.value)}, which is not a program that can be run"
            raise invalid(summary, "Name the interpreter itself, such as /opt/venv/bin/python.")
        return Setting(_as_ours(found), chosen.origin)
    if dialect != "launch" and (found := _interpreter_of(dialect, path)):
        return derived(_as_ours(found), f"that of {dialect} on PATH")
    if importlib.util.find_spec("torch") is None and (found := _python_in(path)):
        return derived(_as_ours(found), "the one on PATH, as rankcall's own has no torch")
    return derived(sys.executable, "rankcall's own")


def torch_release(python: str) -> tuple[int, int] | None:
    """Of the torch that is installed in this interpreter's own environment, if one is."""
    prefix = glob.escape(os.path.dirname(os.path.dirname(python)))
    for folder in glob.iglob(f"{prefix}/lib/python*/*-packages/torch-*-info"):
        if found := re.match(r"torch-(\d+)\.(\d+)", os.path.basename(folder)):
            return int(found[1]), int(found[2])
    return None


def _interpreter_of(launcher: str, path: str) -> str | None:
    for folder in path.split(os.pathsep):
        if not (script := shutil.which(launcher, path=folder or ".")):
            continue
        try:
            with open(script, errors="replace") as file:
                head = file.read(4096)
        except OSError:
            continue
        if " -m rankcall " in head:
            continue  # One of the stand-ins that `rankcall PROGRAM` puts on PATH.
        if named := _INTERPRETER.search(head):
            return shutil.which(named[1] or named[2])
        # pyenv's shims and relocatable environments keep their interpreter beside the script.
        return _python_in(path if re.match(r"#! ?\S*/env python", head) else os.path.dirname(os.path.realpath(script)))
    return None


def _python_in(path: str) -> str | None:
    return shutil.which("python", path=path) or shutil.which("python3", path=path)


def _as_ours(python: str) -> str:
    """Our own spelling for our own interpreter. Links are not followed: a virtual environment's python is one."""
    python = os.path.abspath(python)
    same = os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(python, sys.executable)
    return sys.executable if same else python
