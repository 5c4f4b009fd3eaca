"""Makes ssh use only small packets, which cross a path that drops large ones.

ssh has no option for that. So this file runs as its ProxyCommand: it makes the connection, and hands it over.
"""

import shlex
import socket
import sys

SEGMENT = 1200  # Bytes. With its headers such a packet fits the least MTU that IPv6 allows.


def options(address: str, port: int) -> list[str]:
    """They must stand before ssh's other options, since of one that is given twice it takes the first."""
    proxy = shlex.join([sys.executable, "-I", "-S", __file__, address, str(port)]).replace("%", "%%")
    return [f"-oProxyCommand={proxy}", "-oProxyUseFdpass=yes", "-oControlPath=none"]


def _hand_over(address: str, port: int) -> None:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as connection:
        # The first packet announces this limit, so the other end keeps to it too.
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT)
        connection.connect((address, port))
        with socket.socket(fileno=sys.stdin.fileno()) as ssh:
            socket.send_fds(ssh, [b"\0"], [connection.fileno()])


if __name__ == "__main__":
    _hand_over(sys.argv[1], int(sys.argv[2]))
