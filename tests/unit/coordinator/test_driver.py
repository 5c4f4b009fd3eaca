"""The coordinator on real sockets, against nodes that misbehave."""

import asyncio
import contextlib

import pytest

from rankcall.agent.rendezvous import connect
from rankcall.agent.rendezvous.node_info import new_node_info
from rankcall.coordinator.driver import Coordinator
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.request import Policy, Shape
from rankcall.model.setting import Setting
from rankcall.wire import messages, sockets


async def next_of(link, kind):
    while not isinstance(message := await asyncio.wait_for(link.receive(), 60), kind):
        pass
    return message


@contextlib.asynccontextmanager
async def job(nodes):
    with sockets.listen(0) as listener:
        port = sockets.port_of(listener)
        shapes = [Shape(nodes=Setting(nodes), node_rank=Setting(n), main_port=Setting(port)) for n in range(nodes)]
        main, *others = (new_node_info(shape, Policy(), "") for shape in shapes)
        coordinator = Coordinator(main, listener, None)
        links = [(await connect.ask(["127.0.0.1"], port, None, messages.Hello(info)))[0] for info in others]
        agreed = [await next_of(link, messages.Agreed) for link in links]
        yield [coordinator.link, *links], agreed[0]
        for link in links:
            link.close()
        await coordinator.close()


def test_node_that_floods_and_never_reads_does_not_delay_the_others():
    async def scenario():
        async with job(3) as ((main, flooding, honest), _):
            for number in range(100_000):  # Minutes' worth, at the rate that a node is allowed.
                flooding.send(messages.Parcel(0, number, b""))
            honest.send(messages.Leaving(Finding(code=Code.INTERRUPTED, summary="s", fix="f")))
            passed_on = 0
            while not isinstance(await main.receive(), messages.Stop):
                passed_on += 1
            assert passed_on < 10_000

    asyncio.run(scenario())


def test_rejoining_needs_the_key_from_the_roll_call():
    async def scenario():
        async with job(2) as (_, agreed):
            door = ["127.0.0.1"], agreed.plan.control_port, None
            for node, key in [(1, "a guess"), (0, agreed.key), (7, agreed.key)]:
                with pytest.raises(connect.NoAnswer):
                    await connect.ask(*door, messages.Rejoin(node, key))
            link, first = await connect.ask(*door, messages.Rejoin(1, agreed.key))
            link.close()
            assert isinstance(first, messages.Beat)

    asyncio.run(scenario())
