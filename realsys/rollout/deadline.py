"""An episode's timeout. It is suspended during generation, which has its own, and restarts after each response."""

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field

from realsys.errors import RealsysError


@dataclass
class _Clock:
    limit: asyncio.Timeout
    seconds: float
    pauses: int = 0  # the `clock_stopped` blocks that are open
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    def count(self, change: int) -> None:
        self.pauses += change
        with contextlib.suppress(RuntimeError):  # the episode has ended, or has already timed out
            self.limit.reschedule(None if self.pauses else asyncio.get_running_loop().time() + self.seconds)


_clock: contextvars.ContextVar[_Clock | None] = contextvars.ContextVar("clock", default=None)


@contextlib.asynccontextmanager
async def episode_timeout(seconds: float, setting: str) -> AsyncIterator[None]:
    """`setting` is the option that the error names."""
    try:
        async with asyncio.timeout(seconds) as limit:
            _clock.set(_Clock(limit, seconds))
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise RealsysError(f"the episode neither generated nor ended for {seconds:g} s ({setting})") from None


def pause_counter() -> Callable[[int], None]:
    """For the current episode: a function that begins a pause with +1, and ends it with -1, from any thread."""
    clock = _clock.get()

    def count(change: int) -> None:
        if clock and not clock.loop.is_closed():
            clock.loop.call_soon_threadsafe(clock.count, change)

    return count


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    if clock := _clock.get():
        clock.count(+1)
    try:
        yield
    finally:
        if clock:
            clock.count(-1)
