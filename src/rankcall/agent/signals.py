"""Signals that tell this launcher to stop."""

import asyncio
import logging
import signal
import time
from collections.abc import Iterable

from rankcall.wire.background import settle

log = logging.getLogger(__name__)

# Schedulers send these to every process of a job before a time limit. The original launchers die of them.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)
DUPLICATE_WITHIN = 0.5  # A wrapper such as `timeout` passes on the Ctrl-C that the terminal has also sent us.


class Signals:
    def __init__(self, names: Iterable[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self.first: asyncio.Future[signal.Signals] = self._loop.create_future()
        self.insistent: asyncio.Future[None] = self._loop.create_future()  # Ctrl-C once more: no grace period.
        self._first_at = 0.0
        for number in {signal.SIGINT, signal.SIGTERM, *WARNINGS, *(signal.Signals[name] for name in names)}:
            # nohup and a shell's background job start us with a signal ignored, and mean it.
            if signal.getsignal(number) is not signal.SIG_IGN:
                self._loop.add_signal_handler(number, self._receive, number)

    def _receive(self, number: signal.Signals) -> None:
        log.debug("received %s", number.name)
        if not self.first.done():
            self._first_at = time.monotonic()
            self.first.set_result(number)
        elif number is signal.SIGINT and time.monotonic() - self._first_at > DUPLICATE_WITHIN:
            settle(self.insistent, None)
