"""Generating on a set of servers, and updating their weights."""

import asyncio
import atexit
import contextlib
import logging
import os
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from realsys.background import Background
from realsys.clients.address import server_url
from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections, Refused, Unavailable
from realsys.clients.directory import ServerDirectory
from realsys.clients.generation import generate
from realsys.clients.messages import GenerationFailed, LLMRequest, LLMResponse
from realsys.clients.server import ServerClient
from realsys.clients.sglang import SGLangServer
from realsys.clients.vllm import VLLMServer
from realsys.errors import ConfigError, RealsysError, suggestion
from realsys.name_resolve import open_store
from realsys.protocol import WeightsRefused

if TYPE_CHECKING:
    from realsys.clients.broadcast import Broadcaster

BACKENDS: dict[str, type[ServerClient]] = {"builtin": BuiltinServer, "sglang": SGLangServer, "vllm": VLLMServer}
_ASK_AGAIN_SECONDS = 0.25

_log = logging.getLogger("realsys")


class ServersNotReady(RealsysError, TimeoutError):
    pass


def make_client(
    backend: str = "builtin",
    addresses: str | Iterable[str] | None = None,
    *,
    name_store: Any = None,
    name: str = "servers",
    api_key: str | None = None,
    timeout: float = 600.0,
) -> "LLMClient":
    """The servers are `addresses`, or those under `name` in `name_store`, which is a store or its URL.

    `timeout` is how long a request may go without progress, and how long each call of an update may take.
    """
    if backend not in BACKENDS:
        raise ConfigError(f"there is no backend {backend!r}{suggestion(str(backend), BACKENDS)}")
    if not timeout > 0:
        raise ConfigError(f"timeout should be over 0, not {timeout}")
    urls = list(map(server_url, addresses.split(",") if isinstance(addresses, str) else addresses or ()))
    if bool(urls) == (name_store is not None):
        raise ConfigError("give either addresses or name_store")
    owned = contextlib.ExitStack()
    store = owned.enter_context(open_store(name_store)) if isinstance(name_store, str) else name_store
    find = urls.copy if urls else lambda: store.get_subtree(name)
    return LLMClient(BACKENDS[backend], find, api_key or os.environ.get("REALSYS_API_KEY"), timeout, owned)


class LLMClient:
    """Made by `make_client`. It works in a thread of its own, so any thread and any event loop may call it."""

    def __init__(
        self,
        kind: type[ServerClient],
        find: Callable[[], list[str]],
        key: str | None,
        timeout: float,
        owned: contextlib.ExitStack,
    ) -> None:
        def make(url: str) -> ServerClient:
            server = kind(url, self._connections, timeout)
            server.behind = self._updated  # a new server still has the weights that it started with
            return server

        self._kind, self._timeout, self._owned = kind, timeout, owned
        self._background = Background("client")
        self._connections, self._known_servers = Connections(key), ServerDirectory(find, make)
        self._version, self._updated, self._updating = 0, False, asyncio.Lock()
        self._broadcaster: Broadcaster | None = None
        self._group_options: dict[str, Any] = {}
        atexit.register(self.close)

    def get_healthy_servers(self) -> list[str]:
        """The URLs of the servers that answer now, and have missed no update."""
        return [server.url for server in self._background.run(self._known_servers.healthy())]

    def select_server(self) -> str:
        """The URL of the healthy server on which this client has the fewest requests."""

        async def select() -> str:
            if not (healthy := await self._known_servers.healthy()):
                raise ServersNotReady(f"no server is healthy: {self._known_servers.describe_faults()}")
            return min(healthy, key=self._known_servers.loads.__getitem__).url

        return self._background.run(select())

    def wait_until_servers_ready(self, timeout: float | None = None, count: int | None = None) -> list[str]:
        """Wait until `count` servers are healthy, or all that are known. Returns their URLs."""
        return self._background.run(self._wait(self._timeout if timeout is None else timeout, count))

    async def agenerate(self, request: LLMRequest) -> LLMResponse:
        """An interrupted generation is continued until it is complete, on another server if need be."""
        return await self._background.arun(self._generate(request))

    async def aupdate_weights_from_disk(self, path: str | os.PathLike[str], version: int | None = None) -> int:
        """`path` is a model's folder that the servers can read. Returns the version, by default the next."""

        async def send(servers: list[ServerClient], number: int) -> list[BaseException | None]:
            return await asyncio.gather(*(each.load(folder, number) for each in servers), return_exceptions=True)

        folder = os.path.abspath(path)
        return await self._background.arun(self._update(send, version))

    async def ainit_weight_update_group(
        self, backend: str | None = None, *, host: str | None = None, port: int = 0
    ) -> None:
        """Form a process group with the servers. The first distributed update calls this if needed."""
        from realsys.weights.transports.process_group import sending_device

        device = sending_device()

        async def form() -> None:
            async with self._updating:
                self._group_options = {"device": device, "backend": backend, "host": host, "port": port}
                await self._close_group()
                try:
                    await self._group_of(await self._reachable())
                except (Unavailable, Refused) as error:
                    raise WeightsRefused(f"the process group can't be formed: {error}") from None

        await self._background.arun(form())

    async def aupdate_weights_from_distributed(
        self, weights: Any, version: int | None = None, *, bucket_bytes: int = 256 << 20
    ) -> int:
        """`weights` is a module, or whole tensors by name. They must not change until this returns."""
        from realsys.weights.transports.process_group import named_tensors, sending_device

        async def send(servers: list[ServerClient], number: int) -> list[BaseException | None]:
            for last in (False, True):  # a server may have gone, or come back without the group
                try:
                    await (await self._group_of(servers)).send(tensors, number, bucket_bytes)
                    break
                except (Unavailable, Refused) as error:
                    await self._close_group()
                    if last:
                        return [error] * len(servers)
                    servers[:] = await self._reachable()
                except asyncio.CancelledError:
                    await self._close_group()
                    raise
            return [None] * len(servers)

        tensors = named_tensors(weights)
        self._group_options.setdefault("device", sending_device(tensors.values()))
        return await self._background.arun(self._update(send, version))

    def get_version(self) -> int:
        """The version that this client last gave the servers, or 0."""
        return self._version

    async def aset_version(self, version: int, *, notify_servers: bool = True) -> None:
        """Renumber the servers' weights. Without `notify_servers`, another rank has told the servers already."""

        async def relabel() -> None:
            async with self._updating:
                if version == self._version:
                    return
                self._version = version
                for server in await self._known_servers.reachable():
                    if not notify_servers:  # the server's next tokens will show whether it is behind
                        server.version, server.behind = version, False
                    elif not server.behind:
                        await server.relabel(version)

        checked_version(version)
        await self._background.arun(relabel())

    def close(self) -> None:
        async def last() -> None:
            await self._close_group()
            await self._connections.close()

        atexit.unregister(self.close)
        self._background.close(last)
        self._owned.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def _wait(self, timeout: float, count: int | None) -> list[str]:
        known_servers = self._known_servers
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while len(healthy := await known_servers.healthy()) < (count or len(known_servers.servers) or 1):
                    if refusal := next((x for x in known_servers.faults.values() if isinstance(x, Refused)), None):
                        raise ConfigError(str(refusal))
                    await asyncio.sleep(_ASK_AGAIN_SECONDS)
                return [server.url for server in healthy]
        raise ServersNotReady(f"the servers were not ready in {timeout:g} s: {known_servers.describe_faults()}")

    async def _generate(self, request: LLMRequest) -> LLMResponse:
        known_servers, using = self._known_servers, list[ServerClient]()

        def leave() -> None:
            if using:
                known_servers.loads[using.pop()] -= 1

        async def route(prompt: list[int], failed: ServerClient | None) -> ServerClient:
            leave()
            if failed:
                known_servers.mark_failed(failed, Unavailable(f"{failed.url} failed a request"))
            if not known_servers.servers:
                await known_servers.discover()
            deadline = time.monotonic() + self._timeout
            while not (server := known_servers.choose(request.rid, prompt)):
                if time.monotonic() > deadline:
                    raise GenerationFailed(
                        f"no server could be used for {self._timeout:g} s: {known_servers.describe_faults()}"
                    )
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
            using.append(server)
            known_servers.loads[server] += 1
            return server

        try:
            return await generate(request, route, self._timeout)
        finally:
            leave()

    async def _update(
        self, send: Callable[[list[ServerClient], int], Awaitable[list[BaseException | None]]], version: int | None
    ) -> int:
        """Fails only if no server takes the update. A server that misses it gets no requests until a later one."""
        async with self._updating:
            number = self._version + 1 if version is None else checked_version(version)
            servers = await self._reachable()
            errors = await send(servers, number)
            outcomes = dict(zip(servers, errors, strict=True))
            if all(errors):
                raise WeightsRefused(f"no server took version {number}: {errors[0]}")
            self._version, self._updated = number, True
            for server in self._known_servers.servers.values():
                error = outcomes.get(server, self._known_servers.faults.get(server, "it is new"))
                was_behind = server.behind
                server.behind = bool(error)
                if error and not was_behind:
                    _log.warning("%s is out of rotation, since it missed version %d: %s", server.url, number, error)
            return number

    async def _reachable(self) -> list[ServerClient]:
        if not (servers := await self._known_servers.reachable()):
            raise WeightsRefused(f"no server can be reached: {self._known_servers.describe_faults()}")
        return servers

    async def _group_of(self, servers: list[Any]) -> "Broadcaster":
        from realsys.clients.broadcast import Broadcaster

        if not issubclass(self._kind, SGLangServer):
            raise ConfigError("vLLM takes no weights over a torch process group; update it from a folder")
        if not self._broadcaster or self._broadcaster.servers != servers:
            await self._close_group()
            self._broadcaster = Broadcaster(list(servers))
            try:
                await self._broadcaster.open(**self._group_options)
            except Exception:
                await self._close_group()
                raise
        return self._broadcaster

    async def _close_group(self) -> None:
        if broadcaster := self._broadcaster:
            self._broadcaster = None
            await broadcaster.close()


def checked_version(version: int) -> int:
    if type(version) is not int or not 0 <= version < 10**18:
        raise ConfigError(f"a version should be a whole number from 0, not {version!r:.40}")
    return version
