"""Timeouts that pause while their work waits for something that has a deadline of its own."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator


class PausableClock:
    """Made in the event loop whose `timeout`s it pauses.

    After a pause a timeout goes on with the seconds that it had left, or with `restarts` has all of them again.
    """

    def __init__(self, restarts: bool = False) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()
        self._restarts, self._pauses = restarts, 0
        self._seconds: dict[asyncio.Timeout, float] = {}  # what each timeout gets when the pause ends

    def on_wait(self, change: int) -> None:
        """Begin a pause with +1, and end it with -1. Pauses may overlap. Safe from any thread."""
        if threading.current_thread() is self._thread:
            self._count(change)
        else:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._count, change)

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(None if self._pauses else seconds) as limit:
            self._seconds[limit] = seconds
            try:
                yield limit
            finally:
                del self._seconds[limit]

    def _count(self, change: int) -> None:
        self._pauses += change
        for limit in (each for each in self._seconds if not each.expired()):
            if not self._restarts and (deadline := limit.when()) is not None:
                self._seconds[limit] = deadline - self._loop.time()
            limit.reschedule(None if self._pauses else self._loop.time() + self._seconds[limit])
