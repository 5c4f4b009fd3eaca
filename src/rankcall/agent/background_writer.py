"""Writing that may block (a full pipe, a dead mount, a user's hook) without blocking the agent."""

import queue
import threading
from collections.abc import Callable


class BackgroundWriter:
    """Runs chores in order on a thread of its own."""

    def __init__(self, on_error: Callable[[Exception], None] = lambda error: None) -> None:
        self._chores: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._on_error = on_error
        threading.Thread(target=self._work, daemon=True).start()

    def put(self, chore: Callable[[], object]) -> None:
        self._chores.put(chore)

    @property
    def is_idle(self) -> bool:
        return self._chores.empty()

    def drain(self, timeout: float | None) -> bool:
        """Waits for the chores so far, and says whether they were done in time."""
        done = threading.Event()
        self.put(done.set)
        return done.wait(timeout)

    def _work(self) -> None:
        while True:
            try:
                self._chores.get()()
            except Exception as error:
                self._on_error(error)
