"""Runs a query in a child process, where it cannot block or crash the agent."""

import subprocess
from collections.abc import Mapping, Sequence


def output_of(command: Sequence[str], environ: Mapping[str, str], timeout: float) -> bytes:
    """The last line that `command` prints. Raises TimeoutError, or another OSError if the command fails."""
    child = subprocess.Popen(
        command, env=environ, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        output = child.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        # Unlike subprocess.run, this does not wait for the end: no signal reaches a process stuck in a driver.
        child.kill()
        raise TimeoutError(f"no answer within {timeout:g} s") from None
    if child.returncode:
        raise OSError(f"its process ended with status {child.returncode}")
    return output.strip().rpartition(b"\n")[2]
