"""Tests the paths between nodes: listens at the addresses that a backend would use, and connects to its peers'.

A busy CPU must never look like a broken path. So when a timer runs out, we ask the kernel how many bytes the peer has
acknowledged. The peer's kernel connects and acknowledges by itself, however busy its processes are.
"""

import asyncio
import contextlib
import errno
import fcntl
import hashlib
import ipaddress
import select
import socket
import sys
import termios
from collections.abc import AsyncIterator, Iterable, Sequence

from rankcall.model.network import Dial, Dialled, Endpoint, Outcome
from rankcall.wire.background import first_of, settle

PASSWORD_BYTES = 16  # The connecting side sends the first half, and the listener answers with the second.
LARGE = 32 << 10  # Several packets at any Ethernet MTU, and within the window of a socket that nobody reads.
BUSY_TIMEOUT = 8
SIZING_TIMEOUT = 0.4  # A dial with a smaller MTU only finds a number for the fix, and must not hold the warning up.
MAX_DIAL_TIME = 16  # Seconds, with all steps at their slowest.

_HALF = PASSWORD_BYTES // 2
_INTACT, _ALTERED = b".", b"!"
_HEADERS = {socket.AF_INET: 40, socket.AF_INET6: 60}
_ERRORS: dict[int, Outcome] = {
    errno.ECONNREFUSED: "refused",
    errno.EACCES: "refused",
    errno.EPERM: "refused",
    errno.ETIMEDOUT: "dropped",
    errno.EHOSTUNREACH: "unreachable",
    errno.ENETUNREACH: "unreachable",
    errno.EADDRNOTAVAIL: "unreachable",
    errno.EAFNOSUPPORT: "unreachable",
    errno.ECONNRESET: "cut",
    errno.EPIPE: "cut",
}
# Some clouds put their metadata service's address on an interface of the node itself.
_METADATA = frozenset(
    map(ipaddress.ip_address, ["169.254.169.254", "169.254.170.2", "100.100.100.200", "fd00:ec2::254"])
)


class _Answerer(asyncio.Protocol):
    def __init__(self, password: bytes, open_links: list[asyncio.Transport]) -> None:
        self._password, self._open_links = password, open_links
        self._heard = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._link = transport
        self._open_links.append(transport)

    def data_received(self, data: bytes) -> None:
        before = len(self._heard)
        self._heard += data
        if not self._password.startswith(self._heard[:_HALF]):
            self._link.abort()
            return
        if before < _HALF <= len(self._heard):
            self._link.write(self._password[_HALF:])
        if len(self._heard) >= _HALF + LARGE:
            self._link.write(_INTACT if self._heard[_HALF:] == _payload(self._password) else _ALTERED)
            self._link.close()


@contextlib.asynccontextmanager
async def listening(endpoints: Iterable[Endpoint], password: bytes) -> AsyncIterator[dict[str, int]]:
    """Listens on each address that can be bound, on a port that the kernel picks, and gives the ports by address."""
    servers, ports = [], {}
    open_links: list[asyncio.Transport] = []
    try:
        for endpoint in {endpoint.address: endpoint for endpoint in endpoints}.values():
            family, place = _place(endpoint.address, 0, endpoint.scope)
            with contextlib.suppress(OSError):
                listener = socket.create_server(place, family=family)
                loop = asyncio.get_running_loop()
                servers.append(await loop.create_server(lambda: _Answerer(password, open_links), sock=listener))
                ports[endpoint.address] = listener.getsockname()[1]
        yield ports
    finally:
        for server in servers:
            server.close()
        for link in open_links:
            link.abort()


async def dial_all(dials: Sequence[Dial], timeout: float) -> list[Dialled]:
    """Tries all at once. `timeout` is the time that a packet gets to be answered by the other kernel."""
    outcomes = await asyncio.gather(*(_dial(d, SIZING_TIMEOUT) if d.mtu else _dial_twice(d, timeout) for d in dials))
    return [Dialled(dial.node, dial.address, dial.mtu, end) for dial, end in zip(dials, outcomes, strict=True)]


async def _dial_twice(dial: Dial, timeout: float) -> Outcome:
    """Dials again beside a dial that lingers, and takes the second one's word if it gets through in time.

    After a lost SYN, Linux waits 3 s before it resends data, so two lost packets can stall one connection on a path
    that works.
    """
    first = asyncio.ensure_future(_dial(dial, timeout))
    dials = [first]
    try:
        await asyncio.wait(dials, timeout=timeout / 2)
        if not first.done():
            dials.append(second := asyncio.ensure_future(_dial(dial, timeout)))
            await asyncio.wait(dials, return_when=asyncio.FIRST_COMPLETED)
            if second.done() and second.result() == "passed" and not first.done():
                return "passed"
        return await first
    finally:
        for each in dials:
            each.cancel()
        await asyncio.wait(dials)


async def _dial(dial: Dial, timeout: float) -> Outcome:
    try:
        address = ipaddress.ip_address(dial.address)
        if address in _METADATA or getattr(address, "ipv4_mapped", None):
            return "unknown"
        family, place = _place(dial.address, dial.port, dial.scope)
        with socket.socket(family) as link:
            link.setblocking(False)
            if dial.mtu:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, dial.mtu - _HEADERS[family])
            with contextlib.suppress(BlockingIOError):
                link.connect(place)
            if not await _ready(link, select.POLLOUT, timeout):
                return "dropped"
            if error := link.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                return _ERRORS.get(error, "unknown")
            return await _converse(link, dial.password, timeout)
    except OSError as error:
        return _ERRORS.get(error.errno or 0, "unknown")
    except (ValueError, OverflowError):
        return "unknown"


async def _converse(link: socket.socket, password: bytes, timeout: float) -> Outcome:
    link.send(password[:_HALF])
    if not await _ready(link, select.POLLIN, timeout):
        if _unacknowledged(link):
            return "cut"
        if not await _ready(link, select.POLLIN, BUSY_TIMEOUT):
            return "unknown"
    if (reply := link.recv(_HALF)) != password[_HALF:]:
        return "stranger" if reply else "cut"
    link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * LARGE)
    sent = link.send(_payload(password))
    if await _ready(link, select.POLLIN, timeout) and (answer := link.recv(1)):
        return "passed" if answer == _INTACT else "altered"
    # Bytes are acknowledged in order, so any progress shows that a full packet has arrived.
    return "passed" if _unacknowledged(link) < sent else "large-lost"


def _payload(password: bytes) -> bytes:
    return hashlib.shake_128(password).digest(LARGE)


async def _ready(link: socket.socket, event: int, seconds: float) -> bool:
    loop = asyncio.get_running_loop()
    woken: asyncio.Future[None] = loop.create_future()
    (loop.add_reader if event == select.POLLIN else loop.add_writer)(link, settle, woken, None)
    try:
        await first_of(woken, timeout=seconds)
    finally:
        (loop.remove_reader if event == select.POLLIN else loop.remove_writer)(link)
    poll = select.poll()
    poll.register(link, event)
    return bool(poll.poll(0))


def _unacknowledged(link: socket.socket) -> int:
    return int.from_bytes(fcntl.ioctl(link, termios.TIOCOUTQ, bytes(4)), sys.byteorder)


def _place(
    address: str, port: int, scope: int
) -> tuple[socket.AddressFamily, tuple[str, int] | tuple[str, int, int, int]]:
    return (socket.AF_INET6, (address, port, 0, scope)) if ":" in address else (socket.AF_INET, (address, port))
