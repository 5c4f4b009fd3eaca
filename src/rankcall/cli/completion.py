"""`rankcall completion SHELL`: prints the few lines that make a shell ask us for its candidates."""

import argparse
from collections.abc import Sequence

from rankcall.cli.commands import COMMANDS, SYNONYMS
from rankcall.config.flags import dialects
from rankcall.model.codes import Code

_BASH = """\
_rankcall() { COMPREPLY=($(rankcall completion --words "${COMP_WORDS[@]:1:COMP_CWORD}")); }
complete -o default -F _rankcall rankcall
"""
SCRIPTS = {
    "bash": _BASH,
    "zsh": f"autoload -Uz compinit bashcompinit && compinit && bashcompinit\n{_BASH}",
    "fish": "complete -c rankcall -a '(rankcall completion --words (commandline -opc)[2..] (commandline -ct)\"\")'\n",
}
FLAGS = {
    **dict.fromkeys(["launch", "check", "test"], dialects.GROUPS["launch"]),
    "accelerate launch": dialects.GROUPS["accelerate"],
    "torchrun": dialects.GROUPS["torchrun"],
    "deepspeed": dialects.GROUPS["deepspeed"],
    "watch": dialects.OWN,
}


def candidates(words: Sequence[str]) -> list[str]:
    """For the last word, which may be empty. With none, the shell offers files."""
    *before, typed = words or [""]
    names = [name.split() for name in (*COMMANDS, *SYNONYMS) if "-" not in name]
    offered = [name[len(before)] for name in names if name[: len(before)] == before and len(name) > len(before)]
    command = " ".join(before[: 2 if before[:1] == ["accelerate"] else 1])
    command = SYNONYMS.get(command, command)
    if typed.startswith("-") and not any(word.endswith(".py") or word == "--" for word in before):
        flags = [flag for flag in dialects.rows(FLAGS.get(command, {})) if not flag.refused]
        offered = [spelling for flag in flags for spelling in flag.spellings]
    elif before[-1:] == ["--ignore"] or (command == "explain" and typed):
        offered = list(map(str, Code))
    return sorted({word for word in offered if word.startswith(typed)})


def main(argv: list[str]) -> int:
    if argv[:1] == ["--words"]:
        print(*candidates(argv[1:]), sep="\n")
        return 0
    parser = argparse.ArgumentParser("rankcall completion", description='Use it as: eval "$(rankcall completion bash)"')
    parser.add_argument("shell", choices=SCRIPTS)
    print(SCRIPTS[parser.parse_args(argv).shell], end="")
    return 0
