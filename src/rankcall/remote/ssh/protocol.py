"""What passes between the starting command and the relay that ssh runs on each host.

The relay's own lines start with a random mark, so that nothing that a shell or a script prints is taken for one.
Orders go the other way on standard input, which keeps their secrets off every command line.
"""

import json
import os
import shlex
import sys
from typing import TypeVar

import msgspec

import rankcall
from rankcall.model.finding import Report

T = TypeVar("T")


class Ready(msgspec.Struct, frozen=True):
    version: str
    connection: str  # SSH_CONNECTION: the client's address and port, then the server's.


class Orders(msgspec.Struct, frozen=True):
    """Each later line on standard input is the name of a signal for the agent, and the input's end means SIGTERM."""

    arguments: list[str]
    variables: dict[str, str]
    expanded: list[str]  # The variables whose value names others, as `$PATH`, for the host to fill in.
    node_rank: int
    run_dir: str


class Ended(msgspec.Struct, frozen=True):
    status: int  # Negative after a signal.
    report: Report | None


def encode(message: msgspec.Struct) -> bytes:
    """One line. The standard library's JSON also carries arguments that are not UTF-8."""
    return json.dumps(msgspec.to_builtins(message)).encode() + b"\n"


def decode(line: bytes, kind: type[T]) -> T:
    """Raises ValueError."""
    try:
        return msgspec.convert(json.loads(line), kind)
    except msgspec.ValidationError as error:
        raise ValueError(error) from None


# One line in single quotes, which any login shell passes on to sh unchanged.
_SCRIPT = (
    'lacks() { echo "$mark lacks $1"; exit 1; }; mark=$1 python=$3 code=$5 home=$6; cd "$2" || lacks directory; '
    'if [ -n "$4" ]; then setup=$4; set --; . "$setup" </dev/null || lacks setup; fi; '
    '[ -x "$python" ] || lacks python; "$python" -c "$code" "$mark" "$home"; [ $? = 1 ] && lacks rankcall'
)
_RELAY = (
    "import sys; sys.path = [p for p in sys.path if p] + sys.argv[2:]; "
    "from rankcall.cli.relay import main; main(sys.argv[1])"
)


def remote_command(mark: str, setup_script: str | None) -> str:
    """As under DeepSpeed: this interpreter by its absolute path, in this working directory."""
    package_home = os.path.dirname(os.path.dirname(rankcall.__file__))  # For a rankcall that is found by PYTHONPATH.
    shell = "bash" if setup_script else "sh"  # Conda's and Lmod's scripts need bash.
    arguments = [mark, working_directory(), sys.executable, setup_script or "", _RELAY, package_home]
    return shlex.join(["exec", shell, "-c", _SCRIPT, "rankcall", *arguments])


def working_directory() -> str:
    """As the user's shell spells it: behind a link such as /home, the real path may differ from host to host."""
    logical = os.environ.get("PWD", "")
    return logical if os.path.isabs(logical) and os.path.realpath(logical) == os.getcwd() else os.getcwd()
