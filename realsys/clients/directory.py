"""The servers that a client knows, and which of them a request goes to."""

import asyncio
import collections
import contextlib
import functools
import time
from collections.abc import Callable

from realsys.background import in_thread
from realsys.clients.address import server_url
from realsys.clients.connection import Refused, Unavailable
from realsys.clients.server import ServerClient
from realsys.dispatch.prefix_affinity import PrefixAffinity, prefix_hashes
from realsys.errors import RealsysError

RECHECK_SECONDS = 2.0  # polled, since no event announces a new or recovered server
REMEMBERED_REQUESTS = 1 << 16


class ServerDirectory:
    def __init__(self, find: Callable[[], list[str]], make: Callable[[str], ServerClient]) -> None:
        self.servers: dict[str, ServerClient] = {}
        self.faults: dict[ServerClient, Exception] = {}  # each server's last error, until it is healthy again
        self.loads: collections.Counter[ServerClient] = collections.Counter()
        self._find, self._checked = find, -RECHECK_SECONDS
        self._make = functools.lru_cache(4096)(make)  # a name that lapses for a moment is still the same server
        self._rechecking: asyncio.Task[None] | None = None
        self._sticky: dict[str, ServerClient] = {}  # the server of each request id, oldest first
        self._affinity = PrefixAffinity(lambda server: (server.url, server.version))

    async def discover(self) -> list[ServerClient]:
        urls = map(server_url, await in_thread(self._find))
        self.servers = {url: self._make(url) for url in urls}
        return list(self.servers.values())

    async def reachable(self) -> list[ServerClient]:
        """The servers that can take an update. SGLang answers 503 to health while it is paused."""
        await asyncio.gather(*map(self._check, servers := await self.discover()))
        return [
            server for server in servers if server not in self.faults or getattr(self.faults[server], "queued", False)
        ]

    async def healthy(self) -> list[ServerClient]:
        return [server for server in await self.reachable() if not server.behind and server not in self.faults]

    def choose(self, rid: str, prompt: list[int]) -> ServerClient | None:
        """The server with `rid`'s earlier turns, or else with the prompt's prefix, or else the least loaded.

        If all have failed, the first to fail.
        """
        if time.monotonic() - self._checked >= RECHECK_SECONDS and (not self._rechecking or self._rechecking.done()):
            self._checked, self._rechecking = time.monotonic(), asyncio.create_task(self._recheck())
        current = [server for server in self.servers.values() if not server.behind]
        healthy = [server for server in current if server not in self.faults]
        chosen = self._sticky.pop(rid, None)
        if chosen not in healthy:
            first_to_fail = next((server for server in self.faults if server in current), None)
            chosen = min(healthy, key=self.loads.__getitem__, default=first_to_fail)
            if chosen and len(healthy) > 1:
                loads = {server: self.loads[server] for server in healthy}
                chosen = self._affinity.choose(prefix_hashes(prompt), chosen, loads[chosen], loads.get)
        if rid and chosen:
            self._sticky[rid] = chosen
            if len(self._sticky) > REMEMBERED_REQUESTS:
                del self._sticky[next(iter(self._sticky))]
        return chosen

    def mark_failed(self, server: ServerClient, fault: Exception) -> None:
        self.faults.pop(server, None)
        self.faults[server] = fault

    def describe_faults(self) -> str:
        behind = "{} lacks the latest weights; send them again"
        found = (behind.format(x.url) if x.behind else self.faults.get(x) for x in self.servers.values())
        return "; ".join(map(str, filter(None, found))) or f"too few have answered, of {len(self.servers)} known"

    async def _recheck(self) -> None:
        with contextlib.suppress(RealsysError):  # while the name store is down, keep the known servers
            await self.discover()
        await asyncio.gather(*(self._check(server) for server in self.servers.values() if server in self.faults))

    async def _check(self, server: ServerClient) -> None:
        try:
            await server.check()
            self.faults.pop(server, None)
        except (Unavailable, Refused) as error:
            self.mark_failed(server, error)
