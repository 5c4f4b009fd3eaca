"""How a starter runs rankcall on another host: by this interpreter's absolute path, whatever that host's PATH holds."""

import sys
from collections.abc import Sequence

# Unlike `-m`, this keeps the working directory off sys.path, where a user's token.py would shadow Python's.
_MAIN = "import sys; sys.path = [p for p in sys.path if p]; from rankcall.cli.main import main; sys.exit(main())"


def rankcall_command(arguments: Sequence[str]) -> list[str]:
    return [sys.executable, "-c", _MAIN, *arguments]
