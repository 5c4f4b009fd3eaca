"""What the ranks run: a script, a module or an executable."""

import os
import shutil
from collections.abc import Mapping, Sequence

from rankcall.config.errors import exclusive, invalid, quoted
from rankcall.config.settings import Given
from rankcall.config.sources.text_file import missing
from rankcall.model.request import Program


def read_program(given: Given, words: Sequence[str]) -> Program | None:
    if given["module"] and given["no_python"]:
        raise exclusive(given.setting("module").origin, given.setting("no_python").origin)
    if not words:
        return None
    if given["run_path"] or not (given["module"] or given["no_python"]):
        return Program("script", words[0], words[1:])
    return Program("module" if given["module"] else "executable", words[0], words[1:])


def check_exists(program: Program, environ: Mapping[str, str]) -> None:
    target = program.target
    if program.kind == "script" and not os.path.exists(target):
        if shutil.which(target, path=environ.get("PATH")):
            fix = "Leave the interpreter out, or pass --no_python to run a program from PATH."
            raise invalid(f"{quoted(target)} is a program on PATH, and not a script", fix)
        raise missing(target, "the script")
    if program.kind == "executable" and not shutil.which(target, path=environ.get("PATH")):
        if not os.path.exists(target):
            raise missing(target, "the program")
        raise invalid(f"{quoted(target)} cannot be run", "Make it executable, and name it with its folder: ./NAME.")
