"""Work beside the event loop's main line."""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_thread(call: Callable[[], T]) -> "asyncio.Future[T]":
    """Like asyncio.to_thread, but a call that never returns (a resolver, a dead mount) cannot hold up our exit."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(call())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(result)


async def first_of(*awaited: "asyncio.Future[Any]", timeout: float | None = None) -> None:
    """Waits until one of the futures is done, or for the timeout. None of them is cancelled."""
    await asyncio.wait(awaited, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)


def settle(future: "asyncio.Future[T]", value: T) -> None:
    """Gives a future its value, unless it has one."""
    if not future.done():
        future.set_result(value)


def next_multiple(period: float) -> Coroutine[Any, Any, None]:
    """Sleeps until the clock's next multiple of `period`, so that periodic tasks share one wake-up of the process."""
    return asyncio.sleep(_until_multiple(period))


def _until_multiple(period: float) -> float:
    return period - time.monotonic() % period


class Timer:
    """A periodic sleep that news can cut short."""

    def __init__(self) -> None:
        self._asleep: asyncio.Future[None] | None = None

    async def sleep(self, period: float) -> None:
        """Ends at `next_multiple(period)`, or when it is rung."""
        loop = asyncio.get_running_loop()
        self._asleep = loop.create_future()
        due = loop.call_later(_until_multiple(period), self.ring)
        try:
            await self._asleep
        finally:
            due.cancel()

    def ring(self) -> None:
        if self._asleep:
            settle(self._asleep, None)


class Tasks:
    """Tasks that last until their owner closes them."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def close(self) -> None:
        # Before Python 3.12, wait_for swallows a cancellation that arrives together with its result.
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running, timeout=0.1)
