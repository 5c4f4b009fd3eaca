"""`rankcall`: picks the command. Each is imported only when it runs, since start-up time is part of every launch."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

import rankcall
from rankcall.cli.commands import COMMANDS, SYNONYMS


def usage() -> str:
    rows = "".join(f"  {name:<19}{about}\n" for name, (_, _, about) in COMMANDS.items())
    return (
        "usage: rankcall COMMAND [ARGUMENT ...]\n\n"
        "Put rankcall in front of the launch command that you have. It trains, or within seconds it says why.\n\n"
        f"{rows}  {'PROGRAM ...':<19}a tool that calls a launcher itself, such as `axolotl train`\n\n"
        "`rankcall COMMAND --help` lists a command's flags.\n"
    )


def dispatch(argv: Sequence[str]) -> int:
    for length in (2, 1):
        name = " ".join(argv[:length])
        if len(argv) >= length and (command := COMMANDS.get(SYNONYMS.get(name, name))):
            module, function, _ = command
            return int(getattr(importlib.import_module(f"rankcall.cli.{module}"), function)(list(argv[length:])))
    return int(importlib.import_module("rankcall.cli.program").main(list(argv)))


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(usage(), end="", file=sys.stdout if argv else sys.stderr)
        return 0 if argv else 2
    if argv[0] in ("-V", "--version"):
        print(f"rankcall {rankcall.__version__}")
        return 0

    from rankcall.model.finding import Refusal
    from rankcall.model.secrets import redact_all, secret_arguments
    from rankcall.report import terminal

    if os.environ.get("RANKCALL_DEBUG", "0") not in ("", "0"):
        from rankcall.cli import debug

        debug.enable({**os.environ, **secret_arguments(argv)})
    try:
        status = dispatch(argv)
        if sys.stdout:
            sys.stdout.flush()
        return status
    except Refusal as refusal:
        finding = redact_all(refusal.finding, {**os.environ, **secret_arguments(argv)})
        sys.stderr.write(terminal.render(finding, terminal.wants_colour(sys.stderr)))
        return refusal.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As in `rankcall explain | head`. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
