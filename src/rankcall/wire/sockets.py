"""Listening and dialling, on IPv4 and IPv6."""

import asyncio
import contextlib
import errno
import socket
import sys
from collections.abc import Callable, Sequence

from rankcall.wire.background import Tasks, in_thread

SIDE_PORT = 29399
SEGMENT = 536  # Every IP network carries segments of this size, so control traffic passes where large packets vanish.
CONNECT_TIMEOUT = 3.0
RESOLVE_TIMEOUT = 20.0


def listen(port: int) -> socket.socket:
    """Listens on every address. create_server sets SO_REUSEADDR, which lets torch's store bind the port after us."""
    if socket.has_dualstack_ipv6():
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=65535)
    else:
        listener = socket.create_server(("", port), backlog=65535)
    listener.setblocking(False)
    return listener


def reserve(port: int) -> contextlib.AbstractContextManager[object]:
    """Keeps other rankcall jobs off a port while nothing listens on it yet. Raises OSError if one has it.

    On Linux an abstract socket's name is a lock that has the scope of a port, and goes with its process.
    """
    if sys.platform != "linux" or not port:
        return contextlib.nullcontext()
    with contextlib.ExitStack() as undo:
        undo.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0rankcall-port-{port}")
        return undo.pop_all()


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def tune(sock: socket.socket) -> None:
    """For control traffic. A segment size that the dialler sets before it connects holds in both directions."""
    sock.setblocking(False)
    for option, value in ((socket.TCP_NODELAY, 1), (socket.TCP_MAXSEG, SEGMENT)):
        with contextlib.suppress(OSError):  # macOS takes the size only on a connected socket.
            sock.setsockopt(socket.IPPROTO_TCP, option, value)


class Acceptor:
    """Accepts connections until it is stopped, and leaves the listener open."""

    def __init__(self, listener: socket.socket, serve: Callable[[socket.socket, str], object]) -> None:
        self._listener, self._serve = listener, serve
        self._loop = asyncio.get_running_loop()
        self._pause: asyncio.TimerHandle | None = None
        self._resume()

    def stop(self) -> None:
        if self._pause:
            self._pause.cancel()
        self._loop.remove_reader(self._listener)

    def _resume(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def _accept(self) -> None:
        try:
            sock, address = self._listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self.stop()
                self._pause = self._loop.call_later(1, self._resume)
            return
        tune(sock)
        self._serve(sock, address[0].removeprefix("::ffff:"))


async def resolve(name: str) -> list[str]:
    """The addresses of a name. Raises socket.gaierror."""

    def look_up(flags: int = 0) -> list[str]:
        found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM, flags=flags)
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    with contextlib.suppress(socket.gaierror, UnicodeError):
        look_up(socket.AI_NUMERICHOST)
        return [name]  # As typed, since a link-local address needs its %interface.
    try:
        return await asyncio.wait_for(in_thread(look_up), RESOLVE_TIMEOUT)
    except (asyncio.TimeoutError, UnicodeError) as error:
        raise socket.gaierror(socket.EAI_AGAIN, str(error) or "no answer from the name server") from None


def is_local(address: str) -> bool:
    """Whether the address is on one of this host's interfaces."""
    try:
        family, _, _, _, target = socket.getaddrinfo(address, 0, flags=socket.AI_NUMERICHOST)[0]
        with socket.socket(family) as sock:
            sock.bind(target)
    except OSError:
        return False
    return True


async def connect(addresses: Sequence[str], port: int) -> tuple[socket.socket, str]:
    """Dials all addresses at once and returns the first that answers. Raises the most telling OSError."""
    tasks, errors = Tasks(), []
    attempts = [tasks.start(_connect(address, port)) for address in addresses]
    winner = None
    try:
        for attempt in asyncio.as_completed(attempts):
            try:
                winner = await attempt
                return winner
            except OSError as error:
                errors.append(error)
        raise min(errors, key=lambda error: not isinstance(error, ConnectionRefusedError))
    finally:
        await tasks.close()
        for task in attempts:
            if not task.cancelled() and not task.exception() and task.result() is not winner:
                task.result()[0].close()


async def _connect(address: str, port: int) -> tuple[socket.socket, str]:
    family, _, _, _, target = socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0]
    with contextlib.ExitStack() as undo:
        sock = undo.enter_context(socket.socket(family))
        tune(sock)
        try:
            await asyncio.wait_for(asyncio.get_running_loop().sock_connect(sock, target), CONNECT_TIMEOUT)
        except asyncio.TimeoutError:
            raise TimeoutError(errno.ETIMEDOUT, "no answer") from None
        undo.pop_all()
    return sock, address
