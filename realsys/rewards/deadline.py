"""A reward's timeout. It stands still while the reward waits for a named model, which has deadlines of its own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class RewardClock:
    """Made in an event loop, whose `timeout`s it pauses."""

    def __init__(self) -> None:
        self._loop, self._waits = asyncio.get_running_loop(), 0
        self._left: dict[asyncio.Timeout, float] = {}  # each timeout's seconds, as of the last pause

    def on_wait(self, change: int) -> None:
        """Count a call that begins or ends. Safe from any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._count, change)

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        async with asyncio.timeout(None if self._waits else seconds) as limit:
            self._left[limit] = seconds
            try:
                yield limit
            finally:
                del self._left[limit]

    def _count(self, change: int) -> None:
        self._waits += change
        for limit in (each for each in self._left if not each.expired()):
            if (deadline := limit.when()) is not None:
                self._left[limit] = deadline - self._loop.time()
            limit.reschedule(None if self._waits else self._loop.time() + self._left[limit])
