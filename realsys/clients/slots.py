"""The limit on requests in flight. The others wait in the client, where they hold no socket."""

import asyncio
import collections
import math
import resource

from realsys.launch.resources import raise_descriptor_limit

UNKNOWN_MAX_RUNNING = 512  # for a server that does not say how many sequences it decodes at once
_FEWEST = 16
_UNLIMITED_FILES = 1 << 16  # stands for a limit of infinity


def requests_in_flight(max_running: int | None, clients: int = 1) -> int:
    """One client's share of twice what a server decodes at once, so that the server's queue is never empty."""
    return max(_FEWEST, math.ceil(2 * (max_running or UNKNOWN_MAX_RUNNING) / clients))


def socket_budget() -> int:
    """How many requests this process can have open to all servers together: a third of the files that it may open.

    The soft limit is raised first, since the usual 1,024 is too few to keep several servers busy.
    """
    raise_descriptor_limit()
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return max(1, (_UNLIMITED_FILES if soft == resource.RLIM_INFINITY else soft) // 3)


class Slots:
    """A first-come, first-served semaphore whose size can change."""

    def __init__(self, size: int) -> None:
        self._size, self._taken = size, 0
        self._waiting = collections.deque[asyncio.Future[None]]()

    def resize(self, size: int) -> None:
        self._size = size
        self._admit()

    async def __aenter__(self) -> None:
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # the slot was granted just before the cancellation
                await self.__aexit__()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        self._taken -= 1
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._taken < self._size:
            if not (turn := self._waiting.popleft()).cancelled():
                self._taken += 1
                turn.set_result(None)
