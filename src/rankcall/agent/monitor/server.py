"""The Unix socket that this node's probes dial."""

import asyncio
import contextlib
import socket
from collections.abc import Callable
from pathlib import Path

from rankcall.agent.monitor.messages import Message, Peer


class ProbeServer:
    """Hands each message to `handle`, and sets `heard` at any news of a peer, its end included."""

    def __init__(self, handle: Callable[[Peer, Message], None], heard: asyncio.Event) -> None:
        self._handle = handle
        self._heard = heard
        self._socket: socket.socket | None = None
        self._peers: set[Peer] = set()

    @property
    def is_open(self) -> bool:
        return self._socket is not None

    def open(self, path: Path) -> None:
        self._socket = socket.create_server(str(path), family=socket.AF_UNIX, backlog=1024)
        self._socket.setblocking(False)
        asyncio.get_running_loop().add_reader(self._socket, self._accept)

    def close(self) -> None:
        self.drain()
        for peer in list(self._peers):
            self._drop(peer)
        if self._socket:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
            self._socket = None

    def drain(self) -> None:
        """Reads all that is waiting, so that a rank's last words are known by the time that its exit is."""
        self._accept()
        for peer in list(self._peers):
            self.hear(peer)

    def hear(self, peer: Peer) -> None:
        for message in peer.receive():
            self._handle(peer, message)
        if not peer.open:
            self._drop(peer)
        self._heard.set()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):  # BlockingIOError ends the loop.
            while self._socket:
                peer = Peer(self._socket.accept()[0])
                self._peers.add(peer)
                asyncio.get_running_loop().add_reader(peer.connection, self.hear, peer)

    def _drop(self, peer: Peer) -> None:
        if peer in self._peers:
            peer.open = False
            self._peers.remove(peer)
            asyncio.get_running_loop().remove_reader(peer.connection)
            peer.connection.close()
