"""Lets a workflow score the episodes of a group together, as a rubric that compares them needs."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from realsys.rollout.deadline import clock_stopped
from realsys.rollout.debugging import end_turn

T = TypeVar("T")


@dataclass
class _GroupBarrier:
    running: int
    results: list[Any] = field(default_factory=list)  # in the episodes' order, with None for one that has no result
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    scoring: asyncio.Task[None] | None = None


_barrier: contextvars.ContextVar[_GroupBarrier | None] = contextvars.ContextVar("barrier", default=None)


@contextlib.contextmanager
def one_group(size: int) -> Iterator[None]:
    """The `size` tasks that are started in the block are one group's episodes."""
    token = _barrier.set(_GroupBarrier(size))
    try:
        yield
    finally:
        _barrier.reset(token)


async def scored_jointly(work: Awaitable[T], score: Callable[[list[T]], Coroutine[Any, Any, None]]) -> T:
    """Await `work`, and then one call of `score` with the results of all of the group's episodes that did not fail.

    Every episode of the group must call this, once. The episode's timeout is also the deadline for `score`.
    """
    group = _barrier.get() or _GroupBarrier(1)
    place = len(group.results)
    group.results.append(None)
    try:
        group.results[place] = result = await work
    finally:
        group.running -= 1
        if not group.running:
            group.ended.set()
    await end_turn()
    with clock_stopped():  # each of the other episodes has a timeout of its own
        await group.ended.wait()
    group.scoring = group.scoring or asyncio.create_task(score([each for each in group.results if each is not None]))
    await group.scoring
    return result
