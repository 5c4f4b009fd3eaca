"""What can still be made of a launch command that was refused: its run folder, and the same command under `watch`."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rankcall.config.flags import dialects, rankcall
from rankcall.model.request import Dialect
from rankcall.model.secrets import HIDDEN, redact_arguments

_ORIGINALS: tuple[Dialect, ...] = ("accelerate", "torchrun", "deepspeed")


class _Written(NamedTuple):
    name: str
    words: list[str]  # The flag, and its value if that is a word of its own.


def _split(argv: Sequence[str]) -> tuple[list[_Written], list[str]]:
    """The leading flags and the rest. An unknown flag is taken to have a value, unless a flag or a script follows."""
    flags, rest, found = dialects.by_name(dialects.GROUPS["launch"]), list(reversed(argv)), []
    while rest and rest[-1].startswith("-") and rest[-1] not in ("-", "--"):
        spelling, equals, _ = (word := rest.pop()).partition("=")
        name = spelling.lstrip("-").replace("-", "_")
        if equals or not rest or re.match(r"--\w", rest[-1]):
            has_value = False
        else:
            has_value = flags[name].parse is not None if name in flags else not rest[-1].endswith(".py")
        found.append(_Written(name, [word, rest.pop()] if has_value else [word]))
    return found, rest[::-1]


def peek_run_dir(argv: Sequence[str], environ: Mapping[str, str]) -> str | None:
    given = ["=".join(words).partition("=")[2] for name, words in _split(argv)[0] if name == "run_dir"]
    return (given[-1] if given else None) or environ.get("RANKCALL_RUN_DIR")


def watch_command(dialect: Dialect, argv: Sequence[str], environ: Mapping[str, str]) -> str:
    """The user's command with its original launcher, and with rankcall's own flags given to `watch`."""
    written, rest = _split(argv)
    own, of_watch = dialects.by_name(dialects.OWN), {flag.name: flag for flag in rankcall.OWN}
    ours: list[str] = []
    for name, words in written:
        if name in of_watch and name != "dry_run":
            ours += [f"--{name}", HIDDEN] if of_watch[name].secret else words
    theirs = [flag for flag in written if flag.name not in own]
    if not (launcher := _launcher_of(theirs) if dialect == "launch" else dialect):
        return shlex.join(["rankcall", "watch", *ours, "--"]) + " YOUR COMMAND"
    command = [*dialects.COMMANDS[launcher].split(), *(word for flag in theirs for word in flag.words), *rest]
    return shlex.join(["rankcall", "watch", *ours, "--", *redact_arguments(command, environ)])


def _launcher_of(flags: Sequence[_Written]) -> Dialect | None:
    """`rankcall launch` takes the flags of all three. This is the only one that has all those given, if one is."""
    names = {flag.name for flag in flags} & dialects.by_name(dialects.GROUPS["launch"]).keys()
    fitting = [launcher for launcher in _ORIGINALS if names <= dialects.by_name(dialects.GROUPS[launcher]).keys()]
    return fitting[0] if len(fitting) == 1 else None
