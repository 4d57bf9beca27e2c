"""Which process scores a group, and who is to blame when one has to be killed.

Sync rewards have a process to themselves. Async ones of many groups share one; if that blocks or dies, nobody can tell
whose fault it was, so each of its groups is scored again alone.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from realsys.rewards.process import Found, RewardProcess, RewardSpecs

Result = list[list[dict[str, Any]]] | str  # each reward's outcome for each answer, or why there are none


@dataclass(eq=False)
class _Guest:
    had_company: bool = False


class RewardProcessPool:
    """They are started as they are needed. The timeout runs from when one takes a group up."""

    def __init__(self, settings: RewardSpecs, limit: int, timeout: float) -> None:
        self._settings, self._limit, self._timeout = settings, limit, timeout
        self._slots = asyncio.Semaphore(limit)
        self._all: list[RewardProcess] = []
        self._idle: list[RewardProcess] = []
        self._shared: dict[RewardProcess, set[_Guest]] = {}  # those that take more groups
        self._late = f"the reward took over {timeout:g} s (rollout.reward_timeout), and its process was killed"
        self._closed = False

    async def start(self) -> Found:
        self._idle.append(process := self._take())
        return await process.ready()

    def close(self) -> None:
        self._closed = True
        for process in self._all:
            process.end()

    def dump_stacks(self) -> None:
        for process in self._all:
            process.dump_stack()

    async def alone(self, rewards: list[int], group: bytes) -> Result:
        async with self._slots:
            process, reply = self._take(), None
            try:
                await process.ready()
                async with asyncio.timeout(self._timeout):
                    reply = await process.ask(rewards, group)
            except TimeoutError:
                return self._late
            finally:
                if not reply:
                    process.end()
            if not reply:
                return _ended(process)
            self._idle.append(process)
            return reply["outcomes"]

    async def together(self, rewards: list[int], group: bytes) -> Result:
        process, guest, reply, blocked = self._least_busy(), _Guest(), None, False
        (guests := self._shared[process]).add(guest)
        for each in guests:
            each.had_company |= len(guests) > 1
        try:
            await process.ready()
            async with asyncio.timeout(self._timeout * 1.1 + 0.5):  # a process that is well keeps the deadline itself
                reply = await process.ask(rewards, group, self._timeout)
        except TimeoutError:
            blocked = True
        finally:
            guests.remove(guest)
            if not reply or not reply["outcomes"]:  # what was given up may have left a thread or a child running
                self._shared.pop(process, None)
            if blocked or (process not in self._shared and not guests):
                process.end()
        if reply:
            return reply["outcomes"] or self._late
        if guest.had_company:
            return await self.alone(rewards, group)
        return self._late if blocked else _ended(process)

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
            process.end()  # its death is no fault of this row
        self._all = [*(each for each in self._all if each.code is None), RewardProcess(self._settings)]
        return self._all[-1]


def _ended(process: RewardProcess) -> str:
    return f"the reward's process ended, with code {process.code}"
