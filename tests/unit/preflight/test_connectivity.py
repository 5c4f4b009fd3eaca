import asyncio
import socket
import time

from rankcall.model.network import Dial, Endpoint
from rankcall.preflight import connectivity

PASSWORD = bytes(range(16))


async def outcome(port, password=PASSWORD):
    [result] = await connectivity.dial_all([Dial(1, "127.0.0.1", 0, port, password)], timeout=0.05)
    return result.outcome


def test_process_that_gets_no_cpu_for_longer_than_every_timer_still_finds_the_path_open():
    async def starve():
        while True:
            time.sleep(0.1)
            await asyncio.sleep(0)

    async def trial():
        async with connectivity.listening([Endpoint("lo", "127.0.0.1")], PASSWORD) as ports:
            hog = asyncio.create_task(starve())
            found = await outcome(ports["127.0.0.1"])
            hog.cancel()
            return found, await outcome(ports["127.0.0.1"], bytes(16))

    assert asyncio.run(trial()) == ("passed", "cut")


def test_peer_whose_agent_never_runs_is_unknown_and_not_blocked(monkeypatch):
    monkeypatch.setattr(connectivity, "BUSY_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as asleep:
        assert asyncio.run(outcome(asleep.getsockname()[1])) == "unknown"


def test_one_connection_that_stalls_does_not_fail_a_path_on_which_the_next_gets_through():
    async def trial():
        stalled = []

        def answer():
            if stalled:
                return connectivity._Answerer(PASSWORD, [])
            stalled.append(asyncio.Protocol())
            return stalled[0]

        async with await asyncio.get_running_loop().create_server(answer, "127.0.0.1") as server:
            return await outcome(server.sockets[0].getsockname()[1])

    assert asyncio.run(trial()) == "passed"
