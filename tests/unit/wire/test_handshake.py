import asyncio
import contextlib
import random
import socket
import ssl

import pytest

from rankcall.wire import handshake, link, messages
from rankcall.wire.link import WrongToken

SECRET = messages.Parcel(0, 1, b"words that must not be overheard")


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ends = socket.create_connection(server.getsockname()), server.accept()[0]
    for end in ends:
        end.setblocking(False)
    return ends


async def relay(source, sink, overheard):
    with contextlib.suppress(OSError):
        while data := await source.read(4096):
            overheard += data
            sink.write(data)
    sink.close()


async def through(middle, ours, theirs):
    """Sends SECRET from one end to the other, by way of `middle(towards_caller, towards_answerer)`."""
    (caller, left), (right, answerer) = tcp_pair(), tcp_pair()
    between = asyncio.create_task(middle(left, right))
    ends = await asyncio.gather(
        handshake.call(caller, "", handshake.token_from(ours)),
        handshake.answer(answerer, "", handshake.token_from(theirs)),
        return_exceptions=True,
    )
    if not any(isinstance(end, Exception) for end in ends):
        ends[0].send(SECRET)
        ends = [await ends[1].receive()]
    between.cancel()
    return ends


@pytest.mark.parametrize("token", [None, "shared"])
def test_only_a_token_hides_messages_from_the_network(token):
    overheard = bytearray()

    async def tap(left, right):
        one, other = await asyncio.open_connection(sock=left), await asyncio.open_connection(sock=right)
        await asyncio.gather(relay(one[0], other[1], overheard), relay(other[0], one[1], overheard))

    assert asyncio.run(through(tap, token, token)) == [SECRET]
    assert (SECRET.content in overheard) == (token is None)
    assert b"shared" not in overheard


def test_relay_with_a_certificate_of_its_own_is_refused_by_both_ends():
    async def impostor(left, right):
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(right, await loop.sock_recv(left, 100))
        await loop.sock_sendall(left, await loop.sock_recv(right, 100))
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        far = await asyncio.open_connection(sock=right, ssl=trusting, server_hostname="")
        reader, (context, _) = asyncio.StreamReader(), handshake.token_from("unknown")._identity
        near, _ = await loop.connect_accepted_socket(lambda: asyncio.StreamReaderProtocol(reader), left, ssl=context)
        await asyncio.gather(relay(reader, far[1], bytearray()), relay(far[0], near, bytearray()))

    assert list(map(type, asyncio.run(through(impostor, "shared", "shared")))) == [WrongToken] * 2


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (b"RANKCALL!\x63\x00\r\n\r\n", handshake.WrongVersion),
        (b"RANKCALL?\x02\x00\r\n\r\n", link.Garbled),  # An echo.
        (b"SSH-2.0-OpenSSH_9.2\r\n", link.Garbled),
    ],
)
def test_other_answers_are_told_apart(answer, error):
    ours, theirs = tcp_pair()
    theirs.send(answer)
    with theirs, pytest.raises(error):
        asyncio.run(handshake.call(ours, "", None))


def test_oversized_message_is_refused_before_it_is_read():
    async def scenario():
        ours, theirs = tcp_pair()
        theirs.send(b"RANKCALL!\x02\x00\r\n\r\n" + (link.LARGEST + 1).to_bytes(4, "big"))
        with theirs, pytest.raises(link.Garbled, match="above the limit"):
            await (await handshake.call(ours, "", None)).receive()

    asyncio.run(scenario())


def test_damaged_bytes_give_a_message_or_garbled_and_nothing_else():
    chance, outcomes = random.Random(0), set()
    for _ in range(5000):
        body = bytearray(link.pack(messages.Parcel(1, 2, b"content"))[4:])
        body[chance.randrange(len(body))] = chance.randrange(256)
        try:
            outcomes.add(isinstance(link.unpack(bytes(body)), messages.Message))
        except link.Garbled:
            outcomes.add("garbled")
    assert outcomes == {True, "garbled"}
    with pytest.raises(link.Garbled):
        link.unpack(b"\x81\xa1x" + b"\x91" * 1_000_000)
