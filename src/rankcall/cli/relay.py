"""What ssh runs on each host: it takes its orders on standard input, runs the agent, and sends back its report."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

import rankcall
from rankcall.model.finding import Refusal, Report
from rankcall.record import folder, history
from rankcall.remote.command import rankcall_command
from rankcall.remote.ssh import protocol
from rankcall.remote.ssh.protocol import Ended, Orders, Ready
from rankcall.wire.descriptors import write_all


def main(mark: str) -> NoReturn:
    ready = protocol.encode(Ready(rankcall.__version__, os.environ.get("SSH_CONNECTION", "")))
    for descriptor in (2, 1):  # On each stream, this is where the shell's output ends and the job's begins.
        _say(descriptor, f"{mark} ready ".encode() + ready)
    if line := sys.stdin.buffer.readline().rstrip():
        _say(1, f"{mark} ended ".encode() + protocol.encode(_run(protocol.decode(line, Orders))))
    os._exit(0)  # The thread that reads standard input holds a lock that a normal exit would want.


def _run(orders: Orders) -> Ended:
    environ = {**os.environ, **orders.variables}
    # The environment's tools, such as the ninja that DeepSpeed builds with, without its having been activated.
    environ["PATH"] = os.pathsep.join([environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    run_dir = Path(orders.run_dir)
    try:
        run_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:  # The starting host's state folder may belong to another user.
        run_dir = history.new_path(environ)
    environ["RANKCALL_RUN_DIR"] = os.fspath(run_dir)
    roles = folder.REFUSED, folder.node_role(orders.node_rank)
    reports = [folder.RunFolder.on_this_host(run_dir, role).own for role in roles]
    for stale in reports:
        with contextlib.suppress(OSError):
            (stale / "report.json").unlink()
    agent = subprocess.Popen(rankcall_command(orders.arguments), env=environ, stdin=subprocess.DEVNULL)
    threading.Thread(target=_pass_signals_on, args=(agent,), daemon=True).start()
    if (status := agent.wait()) < 0:
        time.sleep(2)  # A killed agent's reaper writes the report.
    with contextlib.suppress(Refusal):
        return Ended(status, next(filter(None, (folder.load(own, "report.json", Report) for own in reports)), None))
    return Ended(status, None)


def _pass_signals_on(agent: "subprocess.Popen[bytes]") -> None:
    for line in sys.stdin.buffer:
        agent.send_signal(signal.Signals[line.decode().strip()])
    agent.terminate()  # The starting command has gone.


def _say(descriptor: int, line: bytes) -> None:
    with contextlib.suppress(OSError):
        write_all(descriptor, line)
