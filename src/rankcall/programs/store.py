"""Hosts torch's store on a listening socket inherited from the agent, until it is killed.

Usage: python store.py DESCRIPTOR. It prints one line: `ready`, or why not.
"""

import os
import signal
import socket
import sys
from functools import partial


def _host(listener: socket.socket) -> object:
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    host = partial(TCPStore, "localhost", listener.getsockname()[1], is_master=True, wait_for_workers=False)
    try:
        return host(master_listen_fd=listener.fileno())
    except NotImplementedError:  # In some releases, such as 2.6, only the older server can take over a socket.
        return host(master_listen_fd=listener.fileno(), use_libuv=False)


def main() -> None:
    # The agent ends us after the ranks, which may need the store to save when a scheduler signals everything.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What torch prints is not our answer.
    listener = socket.socket(fileno=int(sys.argv[1]))
    try:
        store = _host(listener)
    except Exception as error:
        print(f"{type(error).__name__}: {error}".splitlines()[0], file=answer, flush=True)
        return
    print("ready", file=answer, flush=True)
    while store:
        signal.pause()


if __name__ == "__main__":
    # This folder's files must not stand in for modules of the same name. Under PYTHONSAFEPATH it is not on the path.
    if not getattr(sys.flags, "safe_path", False):
        del sys.path[0]
    main()
