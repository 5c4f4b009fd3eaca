"""`rankcall PROGRAM ...`, for tools that call a launcher themselves.

axolotl and LLaMA-Factory run `accelerate` or `torchrun` from PATH, where they find stand-ins that run rankcall. TRL
calls Accelerate's launcher as a function, and its ranks are watched as under `rankcall watch`.
"""

import contextlib
import difflib
import os
import shlex
import shutil
from pathlib import Path

from rankcall.agent.journal import Journal
from rankcall.agent.tempdir import private_folder
from rankcall.cli.commands import COMMANDS
from rankcall.cli.watch import watch
from rankcall.config.resolve.options import read_options
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal, Report
from rankcall.model.secrets import redact_arguments
from rankcall.record.folder import load
from rankcall.remote.command import rankcall_command

LAUNCHERS = ("accelerate", "accelerate-launch", "torchrun", "deepspeed")
TOOLS = ("axolotl", "llamafactory-cli", "lmf", "trl", "swift", "tune")
# They run their command on another host, in a container, or with a PATH of their own.
WRAPPERS = {
    "srun", "sbatch", "salloc", "mpirun", "mpiexec", "ssh", "docker", "podman", "apptainer", "singularity", "enroot",
    "kubectl", "uv", "conda", "mamba", "micromamba", "pixi", "poetry",
}  # fmt: skip

# The rankcall behind a stand-in loads its own probe, and looks for the real launcher's interpreter on PATH.
STAND_IN = """#!/bin/sh
{condition}: > {used}
unset RANKCALL_PROBE
PATH=$(printf %s "$PATH" | tr : '\\n' | grep -vxF {folder} | paste -s -d : -)
exec {command} "$@"
"""


def main(argv: list[str]) -> int:
    name = os.path.basename(argv[0])
    if name in WRAPPERS:
        raise _misplaced(argv)
    if argv[0] in LAUNCHERS or not shutil.which(argv[0]):
        return _hand_over(argv)
    options, _ = read_options([], os.environ, "rankcall")
    with private_folder() as folder:
        used = _write_stand_ins(folder)

        def took_over(journal: Journal) -> bool:
            if used.exists():
                with contextlib.suppress(Refusal):
                    journal.adopt(load(journal.folder.path, "report.json", Report) or Report())
            return used.exists()

        path = f"{folder}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        return watch(options, argv, {**os.environ, "PATH": path}, took_over)


def _write_stand_ins(folder: Path) -> Path:
    """Returns the file that a stand-in makes when it is used to launch."""
    used = folder / "used"
    paths = {"used": shlex.quote(os.fspath(used)), "folder": shlex.quote(os.fspath(folder))}
    for name in LAUNCHERS:
        condition = '[ "$1" = launch ] && ' if name == "accelerate" else ""
        script = STAND_IN.format(condition=condition, command=shlex.join(rankcall_command([name])), **paths)
        (folder / name).write_bytes(os.fsencode(script))
        (folder / name).chmod(0o700)
    return used


def _hand_over(argv: list[str]) -> int:
    """Accelerate's other subcommands are the real Accelerate's. Anything else that comes here is a mistake."""
    if argv[0] == "accelerate" and shutil.which("accelerate"):
        os.execvp("accelerate", argv)
    if argv[0] == "accelerate":
        summary = f"`{shlex.join(argv[:2])}` needs the real Accelerate, which is not on PATH"
        fix = "Install it. rankcall itself has `accelerate launch`, `test`, `config` and `env`."
    elif argv[0].startswith("-") or argv[0].endswith(".py"):
        summary, fix = f"{argv[0]} is not a command", f"Did you mean: {_typed(['rankcall', 'launch', *argv])}"
    else:
        near = difflib.get_close_matches(argv[0], COMMANDS, 1)
        summary = f"{argv[0]} is neither a command of rankcall nor a program on PATH"
        fix = f"Did you mean `rankcall {near[0]}`?" if near else "`rankcall --help` lists the commands."
    raise Refusal(Finding(code=Code.CONFIG_INVALID, summary=summary, fix=fix))


def _misplaced(argv: list[str]) -> Refusal:
    """The last launcher's name is taken, since an earlier one may be a job's, an image's or an environment's."""
    names = [os.path.basename(word) for word in argv]
    launchers = [
        at
        for at, name in enumerate(names)
        if name in LAUNCHERS + TOOLS and at and (name != "accelerate" or names[at + 1 : at + 2] == ["launch"])
    ]
    script = next((at for at, name in enumerate(names) if name.endswith(".py")), len(argv))
    pythons = [at for at, name in enumerate(names[:script]) if name.startswith("python")]
    if at := max((at for at in launchers if at < script), default=0):
        fix = f"Run: {_typed([*argv[:at], 'rankcall', names[at], *argv[at + 1 :]])}"
    elif pythons:
        fix = f"Run: {_typed([*argv[: pythons[-1]], 'rankcall', 'launch', *_without_python(argv[pythons[-1] :])])}"
    else:
        fix = f"Put `rankcall` in front of the launch command that {names[0]} runs, in its script if it has one."
    summary = f"rankcall belongs inside {names[0]}, where the ranks run, and not in front of it"
    return Refusal(Finding(code=Code.CONFIG_INVALID, summary=summary, fix=fix))


def _without_python(command: list[str]) -> list[str]:
    rest = [word for word in command[1:2] if word != "-u"] + command[2:]
    return rest[2:] if rest[:2] == ["-m", "torch.distributed.run"] else rest


def _typed(command: list[str]) -> str:
    return shlex.join(redact_arguments(command))
