"""A process's TCP connections, from Linux's /proc. psutil does not tell how often a packet has been sent again."""

import contextlib
import ipaddress
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_ESTABLISHED, _SYN_SENT = "01", "02"  # The kernel's tcp_states.h.


class Connection(NamedTuple):
    own_address: str
    address: str
    port: int
    connecting: bool
    backlog: int  # Bytes that the other end has not acknowledged.
    resent: int  # Tries in a row that got no answer. A peer that only does not read still answers.


def connections(pid: int) -> Iterator[Connection]:
    sockets = set()
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                sockets.add(os.readlink(descriptor))
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            for row in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]:
                _, own, peer, state, queues, _, resent, _, probes, inode, *_ = row.split()
                if state in (_ESTABLISHED, _SYN_SENT) and f"socket:[{inode}]" in sockets:
                    port, backlog = int(peer.partition(":")[2], 16), int(queues.partition(":")[0], 16)
                    tries = max(int(resent, 16), int(probes))
                    yield Connection(_address(own), _address(peer), port, state == _SYN_SENT, backlog, tries)


def _address(endpoint: str) -> str:
    """The kernel prints an address as 32-bit words, each in the host's byte order."""
    digits = endpoint.partition(":")[0]
    words = (int(digits[start : start + 8], 16).to_bytes(4, sys.byteorder) for start in range(0, len(digits), 8))
    address = ipaddress.ip_address(b"".join(words))
    return str(getattr(address, "ipv4_mapped", None) or address)
