"""An episode's deadline. It runs from the last answer, and stands still during generation, which has its own."""

import asyncio
import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass

from realsys.data.dataset import Row
from realsys.errors import RealsysError
from realsys.rollout.episode import Episode, Workflow, WorkflowEngine


@dataclass
class _Clock:
    limit: asyncio.Timeout
    seconds: float
    generating: int = 0

    def count(self, change: int) -> None:
        self.generating += change
        with contextlib.suppress(RuntimeError):  # the episode has ended, or is being ended
            self.limit.reschedule(None if self.generating else asyncio.get_running_loop().time() + self.seconds)


_clock: contextvars.ContextVar[_Clock | None] = contextvars.ContextVar("clock", default=None)


@dataclass
class Timed:
    workflow: Workflow
    seconds: float
    setting: str = "timeout"

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode | None:
        try:
            async with asyncio.timeout(self.seconds) as limit:
                _clock.set(_Clock(limit, self.seconds))
                return await self.workflow.arun_episode(engine, data)
        except TimeoutError:
            if not limit.expired():
                raise
            raise RealsysError(
                f"the episode neither generated nor ended for {self.seconds:g} s ({self.setting})"
            ) from None


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    if clock := _clock.get():
        clock.count(+1)
    try:
        yield
    finally:
        if clock:
            clock.count(-1)
