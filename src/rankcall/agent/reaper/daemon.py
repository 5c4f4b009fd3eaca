"""A small process that outlives its agent just long enough to end the ranks: SIGTERM, a grace period, then SIGKILL.

It is run by path, with the standard library only. The agent writes a JSON line to its standard input whenever there is
more or less to clean up; the last line counts when the pipe closes, which the kernel sees to even after SIGKILL.
"""

import contextlib
import json
import os
import signal
import sys
import time

POLL = 0.05
# Unlike `-m`, this keeps the working directory off sys.path, where a user's token.py would shadow Python's.
REPORT_DEATH = (
    "import sys; sys.path = [p for p in sys.path if p]; from rankcall.agent.reaper.report_death import main; main()"
)


def members(sessions: "set[int]") -> "dict[int, int]":
    """The live processes of these sessions, each with its session. A rank's helpers may leave its process group."""
    found = {}
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" and sessions else ()):
        with contextlib.suppress(OSError):
            if (session := os.getsid(int(name))) in sessions:
                with open(f"/proc/{name}/stat", "rb") as stat:
                    if not stat.read().rpartition(b")")[2].startswith(b" Z"):
                        found[int(name)] = session
    return found


def occupied(sessions: "set[int]") -> "set[int]":
    if sys.platform == "linux":
        return set(members(sessions).values())
    return {session for session in sessions if signal_group(session, 0)}


def signal_group(leader: int, number: int) -> bool:
    try:
        os.killpg(leader, number)
    except OSError:
        return False
    return True


def signal_sessions(sessions: "set[int]", number: int) -> None:
    """Signals each process group in these sessions once."""
    groups = set(sessions)
    for pid in members(sessions):
        with contextlib.suppress(OSError):
            groups.add(os.getpgid(pid))
    for group in groups:
        signal_group(group, number)
        signal_group(group, signal.SIGCONT)  # A stopped process would never see it.


def kill(sessions: "set[int]") -> None:
    for session in sessions:
        signal_group(session, signal.SIGKILL)
    killed: set[int] = set()
    while fresh := members(sessions).keys() - killed:  # One may have forked meanwhile.
        for pid in fresh:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        killed |= fresh


def main() -> None:
    # A scheduler signals every process of a job at once.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    last = b""
    for line in sys.stdin.buffer:
        last = line if line.endswith(b"\n") else last
    if not last.strip():
        return
    import shutil
    import subprocess
    import threading

    cleanup = json.loads(last)
    ranks, deadline = set(cleanup["ranks"]), cleanup["deadline"]
    if deadline is None:
        deadline = time.monotonic() + cleanup["grace"]
        signal_sessions(ranks, signal.SIGTERM)
    for folder in cleanup["folders"]:
        shutil.rmtree(folder, ignore_errors=True)
    if cleanup["death_report"]:  # The other nodes hear of it while the ranks here are still saving.
        command = [sys.executable, "-c", REPORT_DEATH]
        options = {"input": cleanup["death_report"].encode(), "pass_fds": cleanup["descriptors"]}
        threading.Thread(target=subprocess.run, args=(command,), kwargs=options).start()
    while (ranks := occupied(ranks)) and time.monotonic() < deadline:
        time.sleep(POLL)
    kill(ranks | set(cleanup["stores"]))  # Saving may need the store, so it goes last.


if __name__ == "__main__":
    main()
