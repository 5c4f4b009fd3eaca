"""How a starter runs rankcall on another host: by this interpreter's absolute path, whatever that host's PATH holds."""

import sys
from collections.abc import Sequence

from rankcall.model.request import Request

# Unlike `-m`, this keeps the working directory off sys.path, where a user's token.py would shadow Python's.
_MAIN = "import sys; sys.path = [p for p in sys.path if p]; from rankcall.cli.main import main; sys.exit(main())"


def rankcall_command(arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-c", _MAIN, *arguments]


def move_secrets_to_variables(request: Request, arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The command line without rankcall's secret flags, and the variables that replace them.

    Every user of a host can read a command line, and Slurm keeps it in its accounting.
    """
    values = {"notify": " ".join(request.options.notify), "on_finding": request.options.on_finding}
    program_at = len(arguments) - (1 + len(request.program.arguments) if request.program else 0)
    kept, words = [], iter(arguments[:program_at])
    for word in words:
        spelling, equals, _ = word.partition("=")
        if not spelling.startswith("--") or spelling[2:].replace("-", "_") not in values:
            kept.append(word)
        elif not equals:
            next(words)
    variables = {f"RANKCALL_{name.upper()}": value for name, value in values.items() if value}
    return [*kept, *arguments[program_at:]], variables
