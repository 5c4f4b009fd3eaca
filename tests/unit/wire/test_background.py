import asyncio

from rankcall.wire.background import Timer

FOR_GOOD = 1e12


def test_a_ring_ends_only_the_sleep_that_is_under_way():
    async def main():
        timer = Timer()
        timer.ring()
        sleeper = asyncio.create_task(timer.sleep(FOR_GOOD))
        await asyncio.wait([sleeper], timeout=0.05)
        assert not sleeper.done()
        timer.ring()
        await asyncio.wait_for(sleeper, 30)
        await asyncio.wait_for(timer.sleep(0.01), 30)

    asyncio.run(main())
