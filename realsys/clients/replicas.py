"""Requests to a named model's servers. A request is repeated until a server answers it, through any restarts."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from realsys.clients.address import server_url
from realsys.clients.connection import Connections, Refused, Unavailable
from realsys.clients.generation import FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS
from realsys.clients.server import MAX_SILENCE_SECONDS
from realsys.clients.slots import Slots
from realsys.config import RolloutConfig
from realsys.config.named_models import NamedModelConfig
from realsys.errors import RealsysError
from realsys.models.named import ModelCallFailed, ModelUnavailable

MAX_SERVER_ERRORS = 3  # for one request, from servers that are otherwise well
_SAME_OUTAGE_SECONDS = 30.0  # a request that comes so soon after the last has failed keeps that one's deadline

FindReplica = Callable[[int], Awaitable[str]]  # the URL of the server with this index, once it is up


class Replicas:
    """Used and closed in one event loop."""

    def __init__(
        self, settings: NamedModelConfig, limits: RolloutConfig, find: FindReplica | None = None, key: str = ""
    ) -> None:
        """`find` and `key` are for servers that the run has started. That key is never sent to a `url`."""
        self._url = settings.url and server_url(settings.url)
        self._find, self._count, self._limits = find, settings.count, limits
        self._connections = Connections(settings.api_key if self._url else key)
        self._slots = Slots(2 * settings.count * settings.max_running)  # twice, so that no server's queue is empty
        self._down_since: float | None = None
        self._requests, self._last_request = 0, 0.0
        self._lookups: dict[int, asyncio.Future[str]] = {}
        self._loads = collections.Counter[int]()
        self._last_answer = 0.0
        self._problem = "no server is up"

    @property
    def waiting_since(self) -> float | None:
        """When the outage began that requests now wait out, if there is one."""
        return self._down_since if self._requests else None

    async def close(self) -> None:
        await self._connections.close()

    async def call(self, path: str, body: Any) -> Any:
        """Raises Refused, ModelCallFailed or ModelUnavailable."""
        with self._counted():
            async with self._slots, self._connections.slots:
                return await self._call(path, body)

    @contextlib.contextmanager
    def _counted(self) -> Iterator[None]:
        if not self._requests and time.monotonic() - self._last_request > _SAME_OUTAGE_SECONDS:
            self._down_since = None
        self._requests += 1
        try:
            yield
        finally:
            self._requests, self._last_request = self._requests - 1, time.monotonic()

    async def _call(self, path: str, body: Any) -> Any:
        pause, errors = FIRST_PAUSE_SECONDS, 0
        while True:
            index, url = await self._choose()
            self._loads[index] += 1
            try:
                reply = await self._ask(url, path, body)
                self._last_answer, self._down_since = time.monotonic(), None
                return reply
            except Refused as error:
                if self._url or error.status != 401:  # with 401, another server has taken the port of a dead one
                    self._down_since = None
                    raise
                self._note_down(index, url, error)
            except Unavailable as error:
                if error.queued or not await self._is_up(url):
                    self._note_down(index, url, error)
                elif (errors := errors + 1) == MAX_SERVER_ERRORS:
                    raise ModelCallFailed(str(error)) from None
            finally:
                self._loads[index] -= 1
            await asyncio.sleep(pause)
            pause = min(2 * pause, MAX_PAUSE_SECONDS)

    async def _choose(self) -> tuple[int, str]:
        """The least busy of the servers that are up, with its index."""
        if self._url:
            return 0, self._url
        assert self._find
        for index in range(self._count):
            if index not in self._lookups:
                self._lookups[index] = asyncio.ensure_future(self._find(index))
        lookups = dict(self._lookups)
        if not any(each.done() for each in lookups.values()):
            await asyncio.wait(lookups.values(), timeout=MAX_PAUSE_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        while not (found := [index for index, each in lookups.items() if each.done()]):
            await asyncio.wait(lookups.values(), timeout=self._seconds_left(), return_when=asyncio.FIRST_COMPLETED)
        index = min(found, key=self._loads.__getitem__)
        try:
            return index, lookups[index].result()
        except RealsysError as error:  # the run is ending
            self._lookups.pop(index, None)
            raise ModelUnavailable(str(error)) from None

    def _note_down(self, index: int, url: str, error: Exception) -> None:
        """Have the server looked up again. Raises ModelUnavailable once the outage has lasted too long."""
        if (lookup := self._lookups.get(index)) and lookup.done() and not lookup.exception() and lookup.result() == url:
            del self._lookups[index]
        self._problem = str(error)
        self._seconds_left()

    def _seconds_left(self) -> float:
        """Of an outage that has just been seen. All requests share one deadline, so later ones don't each wait anew."""
        self._down_since, seconds = self._down_since or time.monotonic(), self._limits.outage_timeout
        if (left := self._down_since + seconds - time.monotonic()) <= 0:
            waited = f"it has been down for {seconds:g} s (rollout.outage_timeout): " if seconds else ""
            raise ModelUnavailable(waited + self._problem)
        return left

    async def _ask(self, url: str, path: str, body: Any) -> Any:
        """The deadline runs from the last answer to any request, so that a long queue is no failure."""
        request = asyncio.create_task(self._connections.call(url + path, body, None))
        started, timeout = time.monotonic(), self._limits.timeout
        try:
            while not (await asyncio.wait([request], timeout=min(MAX_SILENCE_SECONDS, timeout)))[0]:
                if time.monotonic() - max(started, self._last_answer) >= timeout:
                    raise ModelUnavailable(f"{url} has answered nothing for {timeout:g} s (rollout.timeout)")
                if not await self._is_up(url) and not request.done():  # a host that vanishes closes no connection
                    raise Unavailable(f"{url} is silent", queued=True)
            return request.result()
        finally:
            request.cancel()

    async def _is_up(self, url: str) -> bool:
        try:
            with contextlib.suppress(Refused):  # it may have no such route
                await self._connections.call(f"{url}/health", None, min(MAX_SILENCE_SECONDS, self._limits.timeout))
        except Unavailable:
            return False
        return True
