"""An episode's timeout. It is suspended during generation, which has its own, and restarts after each response."""

import contextlib
import contextvars
from collections.abc import AsyncIterator, Iterator

from realsys.errors import RealsysError
from realsys.models.named import OnWait
from realsys.timeouts import PausableClock

_clock: contextvars.ContextVar[PausableClock | None] = contextvars.ContextVar("clock", default=None)


@contextlib.asynccontextmanager
async def episode_timeout(seconds: float, setting: str) -> AsyncIterator[None]:
    """`setting` is the option that the error names."""
    _clock.set(clock := PausableClock(restarts=True))
    try:
        async with clock.timeout(seconds) as limit:
            yield
    except TimeoutError:
        if not limit.expired():
            raise
        raise RealsysError(f"the episode neither generated nor ended for {seconds:g} s ({setting})") from None


def pause_counter() -> OnWait:
    """The current episode's `PausableClock.on_wait`. Outside an episode it does nothing."""
    clock = _clock.get()
    return clock.on_wait if clock else lambda change: None


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    on_wait = pause_counter()
    on_wait(+1)
    try:
        yield
    finally:
        on_wait(-1)
