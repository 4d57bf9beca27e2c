"""HTTP to generation servers, and which failures are worth another try."""

import contextlib
import functools
import json
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from realsys.clients.slots import Slots, socket_budget
from realsys.errors import RealsysError


class Unavailable(RealsysError):
    """A retry, or another server, may succeed. `queued` means that the server may only have been busy."""

    def __init__(self, message: str, queued: bool = False) -> None:
        super().__init__(message)
        self.queued = queued


class Refused(RealsysError):
    """The same request would be refused again."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class Connections:
    """One pool for all servers. It is used and closed in one event loop."""

    def __init__(self, key: str | None, unix_socket: str | None = None) -> None:
        self._key, self._unix_socket = key, unix_socket
        self.slots = Slots(socket_budget())  # for generation; health checks and updates never wait behind it

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Created at first use, since a session is bound to the running event loop."""
        path = self._unix_socket
        connector = functools.partial(aiohttp.UnixConnector, path) if path else aiohttp.TCPConnector
        return aiohttp.ClientSession(
            connector=connector(limit=0, keepalive_timeout=3),  # uvicorn drops idle connections after 5 s
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            read_bufsize=1 << 24,  # this also limits the size of one server-sent event
        )

    async def close(self) -> None:
        await self._session.close()

    @contextlib.asynccontextmanager
    async def open(self, url: str, body: Any, timeout: float | None) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST of `body`, or a GET if that is None."""
        method, limit = "GET" if body is None else "POST", aiohttp.ClientTimeout(total=timeout)
        try:
            async with self._session.request(method, url, json=body, timeout=limit, allow_redirects=False) as reply:
                if (status := reply.status) != 200:
                    message = f"{url} answered {status}: {_reason(await reply.text(errors='replace'))}"
                    if status == 401:
                        message += "; set REALSYS_API_KEY to the server's key"
                    raise _failure(message, status)
                yield reply
        except TimeoutError:
            raise Unavailable(f"{url} did not answer in time") from None
        except aiohttp.ClientError as error:
            raise Unavailable(f"{url}: {str(error) or type(error).__name__}") from None

    async def call(self, url: str, body: Any, timeout: float | None) -> Any:
        async with self.open(url, body, timeout) as reply:
            content = await reply.read()
        return _parse(url, content) if content and reply.content_type == "application/json" else {}


async def events(reply: aiohttp.ClientResponse) -> AsyncIterator[dict[str, Any] | None]:
    """Server-sent events. Yields None for the built-in server's keep-alive, which says that a request is queued."""
    async for line in reply.content:
        if line == b": busy\n":
            yield None
        elif line.startswith(b"data: {") and line.endswith(b"\n"):
            event = _parse(str(reply.url), line[6:])
            if "error" in event or event.get("object") == "error":
                raise _failure(f"{reply.url}: {_reason(line[6:].decode(errors='replace'))}", _status_of(event))
            yield event


def _failure(message: str, status: int) -> Unavailable | Refused:
    if status < 500 and status not in (408, 429):
        return Refused(message, status)
    return Unavailable(message, queued=status in (429, 503))


def _status_of(event: dict[str, Any]) -> int:
    """The status of an error that came after a stream's 200. vLLM reports a dead engine this way, with 500."""
    match event:
        case {"error": {"code": int(status)}} | {"code": int(status)}:
            return status
    return 400


def _parse(url: str, content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        raise Refused(f"{url} answered with what is not JSON: {content[:80]!r}") from None


def _reason(text: str) -> str:
    with contextlib.suppress(ValueError):
        match json.loads(text):
            case {"error": {"message": str(message)}} | {"error": str(message)} | {"message": str(message)}:
                text = message
    return text.strip()[:1000]
