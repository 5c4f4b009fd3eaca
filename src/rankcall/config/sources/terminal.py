"""This process's controlling terminal."""

import os


def foreground_group() -> int | None:
    """The process group that gets what is typed at the terminal. None where there is no terminal."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno())
    except OSError:
        return None
