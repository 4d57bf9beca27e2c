"""The pool of reward processes: which one scores a group, and which group fails when one has to be killed.

A group's sync rewards have a process to themselves. The async rewards of many groups share one. If that blocks or dies,
the group at fault is unknown, so each of its groups is scored again alone.
"""

import asyncio
import contextlib
import contextvars
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from realsys.models.named import NO_MODELS, NamedModels
from realsys.rewards.process import RewardInfo, RewardProcess, RewardSpecs

Outcomes = list[list[dict[str, Any]]] | str  # each reward's outcome for each answer, or why there are none

_queue_seconds: contextvars.ContextVar[list[float] | None] = contextvars.ContextVar("queue_seconds", default=None)


@contextlib.contextmanager
def queue_times() -> Iterator[list[float]]:
    """Collects the seconds for which each group that is scored in the block waits for a free process."""
    token = _queue_seconds.set(seconds := list[float]())
    try:
        yield seconds
    finally:
        _queue_seconds.reset(token)


@dataclass(eq=False)
class _Request:
    overlapped: bool = False  # another group used the process at the same time


class RewardProcessPool:
    """Processes start on demand. The timeout runs from when a process starts on a group."""

    def __init__(self, settings: RewardSpecs, limit: int, timeout: float, models: NamedModels = NO_MODELS) -> None:
        self._settings, self._limit, self._timeout, self._models = settings, limit, timeout, models
        self._slots = asyncio.Semaphore(limit)
        self._all: list[RewardProcess] = []
        self._idle: list[RewardProcess] = []
        self._shared: dict[RewardProcess, set[_Request]] = {}  # the shared processes that still accept groups
        self._timeout_error = f"the reward took over {timeout:g} s (rollout.reward_timeout), and its process was killed"
        self._closed = False

    async def start(self) -> RewardInfo:
        self._idle.append(process := self._take())
        return await process.ready()

    def close(self) -> None:
        self._closed = True
        for process in self._all:
            process.end()

    def dump_stacks(self) -> None:
        for process in self._all:
            process.dump_stack()

    async def score_alone(self, rewards: list[int], group: bytes) -> Outcomes:
        asked = time.monotonic()
        async with self._slots:
            if (waits := _queue_seconds.get()) is not None:
                waits.append(time.monotonic() - asked)
            process, reply = self._take(), None
            try:
                await process.ready()
                async with process.clock.timeout(self._timeout):
                    reply = await process.ask(rewards, group)
            except TimeoutError:
                return self._timeout_error
            finally:
                if not reply:
                    process.end()
            if not reply:
                return _ended(process)
            self._idle.append(process)
            return reply["outcomes"]

    async def score_shared(self, rewards: list[int], group: bytes) -> Outcomes:
        process = self._least_busy()
        reply, blocked = None, False
        request = _Request()
        requests = self._shared[process]
        requests.add(request)
        for each in requests:
            each.overlapped |= len(requests) > 1
        try:
            await process.ready()
            async with process.clock.timeout(self._timeout * 1.1 + 0.5):  # a healthy process times out first, by itself
                reply = await process.ask(rewards, group, self._timeout)
        except TimeoutError:
            blocked = True
        finally:
            requests.remove(request)
            if not reply or not reply["outcomes"]:  # an abandoned call may have left a thread or a child running
                self._shared.pop(process, None)
            if blocked or (process not in self._shared and not requests):
                process.end()
        if reply:
            return reply["outcomes"] or self._timeout_error
        if request.overlapped:
            return await self.score_alone(rewards, group)
        return self._timeout_error if blocked else _ended(process)

    def _least_busy(self) -> RewardProcess:
        """Groups spread over the processes first, since an async reward may compute too."""
        for process in [each for each in self._shared if not each.alive]:
            del self._shared[process]
            process.end()
        if all(self._shared.values()) and len(self._shared) < self._limit:
            self._shared[self._take()] = set()
        return min(self._shared, key=lambda each: len(self._shared[each]))

    def _take(self) -> RewardProcess:
        if self._closed:
            raise asyncio.CancelledError
        while self._idle:
            if (process := self._idle.pop()).alive:
                return process
            process.end()  # it died while idle, so no row is at fault
        self._all = [*(each for each in self._all if each.code is None), RewardProcess(self._settings, self._models)]
        return self._all[-1]


def _ended(process: RewardProcess) -> str:
    return f"the reward's process ended, with code {process.code}"
