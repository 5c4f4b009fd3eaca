"""What ssh runs on each host: it takes its orders on standard input, runs the agent, and sends back its report."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

import rankcall
from rankcall.agent.copier import Copier
from rankcall.model.finding import Refusal, Report
from rankcall.model.request import VARIABLE_REFERENCE
from rankcall.record import folder, history
from rankcall.remote.command import rankcall_command
from rankcall.remote.ssh import protocol
from rankcall.remote.ssh.protocol import Ended, Orders, Ready
from rankcall.wire.descriptors import write_or_drop


def main(mark: str) -> NoReturn:
    ready = protocol.encode(Ready(rankcall.__version__, os.environ.get("SSH_CONNECTION", "")))
    for descriptor in (2, 1):  # On each stream, this is where the shell's output ends and the job's begins.
        write_or_drop(descriptor, f"{mark} ready ".encode() + ready)
    if line := sys.stdin.buffer.readline().rstrip():
        write_or_drop(1, f"{mark} ended ".encode() + protocol.encode(_run(protocol.decode(line, Orders))))
    os._exit(0)  # The thread that reads standard input holds a lock that a normal exit would want.


def _run(orders: Orders) -> Ended:
    environ = {**os.environ, **{name: text for name, text in orders.variables.items() if name not in orders.expanded}}
    for name in orders.expanded:
        environ[name] = VARIABLE_REFERENCE.sub(
            lambda found: environ.get(found[1] or found[2], ""), orders.variables[name]
        )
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
    # Through pipes of ours, so that ranks that are saving, and a background upload, outlast the connection.
    log = run_dir / f"background-node{orders.node_rank}.log"
    out, err = copiers = [Copier(partial(write_or_drop, descriptor), log) for descriptor in (1, 2)]
    command = rankcall_command(orders.arguments)
    agent = subprocess.Popen(command, env=environ, stdin=subprocess.DEVNULL, stdout=out.sink, stderr=err.sink)
    for copier in copiers:
        os.close(copier.sink)
    threading.Thread(target=_pass_signals_on, args=(agent,), daemon=True).start()
    if (status := agent.wait()) < 0:
        time.sleep(2)  # A killed agent's reaper writes the report.
    for copier in copiers:
        copier.child_ended()
    for copier in copiers:
        copier.join(None)
    with contextlib.suppress(Refusal):
        return Ended(status, next(filter(None, (folder.load(own, "report.json", Report) for own in reports)), None))
    return Ended(status, None)


def _pass_signals_on(agent: "subprocess.Popen[bytes]") -> None:
    for line in sys.stdin.buffer:
        agent.send_signal(signal.Signals[line.decode().strip()])
    agent.terminate()  # The starting command has gone.
