"""An HTTP server in its own thread, with authentication, body parsing and error responses."""

import asyncio
import hmac
import ipaddress
import socket
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ClassVar, TypeVar

from aiohttp import web
from pydantic import BaseModel, ConfigDict, model_validator

from realsys.addresses import url_host
from realsys.background import Background
from realsys.errors import ConfigError
from realsys.limits import MAX_BODY_BYTES, parse_json
from realsys.serving.api import callers
from realsys.validation import validate

_OPEN_PATHS = ("/health", "/health/", "/health_generate")
_ANTHROPIC_PATHS = ("/v1/messages", "/v1/messages/count_tokens")
_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
}

Handler = Callable[[web.Request], Awaitable[Any]]  # returns a response, or a value to send as JSON


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def body(self) -> dict[str, Any]:
        """The error's JSON, in a shape that both SGLang's and OpenAI's clients read."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.status}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_ERRORS.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class Body(BaseModel):
    """A null is the same as a key that is left out. An unknown key is refused, unless a subclass says otherwise."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=())

    UNSUPPORTED: ClassVar[tuple[str, ...]] = ()  # fields that are accepted only with a false or empty value
    BOOKKEEPING: ClassVar[tuple[str, ...]] = ()  # fields that are accepted and ignored

    @model_validator(mode="before")
    @classmethod
    def _given(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        for name in cls.UNSUPPORTED:
            if fields.get(name):
                raise ValueError(f"{name} is not supported by this server")
        dropped = cls.UNSUPPORTED + cls.BOOKKEEPING
        return {name: value for name, value in fields.items() if value is not None and name not in dropped}


class LenientBody(Body):
    model_config = ConfigDict(extra="ignore")


B = TypeVar("B", bound=Body)


async def read_json(request: web.Request) -> dict[str, Any]:
    try:
        fields = parse_json(await request.read() or b"{}")
    except ValueError as error:
        raise Refusal(400, f"the body is not JSON that can be read: {error}") from None
    if not isinstance(fields, dict | None):
        raise Refusal(400, "the body should be a JSON object")
    return fields or {}


async def read_body(request: web.Request, kind: type[B]) -> B:
    return validate(kind, await read_json(request))


def read_query(request: web.Request, kind: type[B]) -> B:
    return validate(kind, {key: {"true": True, "false": False}.get(v.lower(), v) for key, v in request.query.items()})


def given_keys(request: web.Request) -> list[str]:
    """The bearer token, and the header in which some of Anthropic's clients send their key."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return [token if scheme == "Bearer" else "", request.headers.get("X-Api-Key", "")]


def uninterrupted(handler: Handler) -> Handler:
    """Wrap a handler that changes the server's state, so that it completes even if its client disconnects."""
    running: set[asyncio.Future[Any]] = set()

    async def shielded(request: web.Request) -> Any:
        await request.read()
        running.add(task := asyncio.ensure_future(handler(request)))
        task.add_done_callback(running.discard)
        return await asyncio.shield(task)

    return shielded


def bind(host: str, port: int, key: str | None) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not key and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(f"others can reach {host}, so the server needs a key: set REALSYS_API_KEY or --api-key")
        return socket.create_server(address, family=family, backlog=4096)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"can't listen on {host}, port {port}: {getattr(error, 'strerror', error)}") from None


class HttpServer:
    def __init__(self, listener: socket.socket, key: str | None, *, name: str = "", own_keys: bool = False) -> None:
        """`name` is the host name that callers were given. With `own_keys`, each route checks a key by itself."""
        self.host, port = listener.getsockname()[:2]
        self.url = f"http://{url_host(self.host)}:{port}"
        self.background = Background("HTTP server")
        self._listener, self._key = listener, key
        self._name, self._own_keys = name, own_keys
        self._own_connections: weakref.WeakSet[asyncio.Transport] = weakref.WeakSet()
        self._runner: web.AppRunner | None = None

    def start(self, routes: dict[str, Handler]) -> None:
        """The keys of `routes` are such as "GET POST /flush_cache"."""
        self.background.run(self._listen(routes))

    def close(self, last: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Stop serving. The coroutine `last` runs after all handlers have ended."""
        if self._runner and not self.background.closed:
            self.background.run(self._runner.cleanup())
        self.background.close(last)
        self._listener.close()

    async def _listen(self, routes: dict[str, Handler]) -> None:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            try:
                self._admit(request)
                reply = await handler(request)
                return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)
            except Refusal as error:
                refusal = error
            except ConfigError as error:
                refusal = Refusal(400, str(error))
            except web.HTTPRequestEntityTooLarge:
                refusal = Refusal(413, f"the body is over {MAX_BODY_BYTES >> 20} MiB")
            except web.HTTPException as error:
                refusal = Refusal(error.status, f"{request.method} {request.path}: {error.reason}")
            headers = {"Retry-After": "1"} if refusal.status == 503 else None
            body = refusal.anthropic_body if request.path.endswith(_ANTHROPIC_PATHS) else refusal.body
            return web.json_response(body, status=refusal.status, headers=headers)

        app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
        for route, handler in routes.items():
            *methods, path = route.split()
            app.add_routes(web.route(method, path, handler) for method in methods)
        # A handler is cancelled when its client goes, which ends the generation too.
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=4096).start()

    def _admit(self, request: web.Request) -> None:
        if self._key:
            matches = (hmac.compare_digest(x.encode(errors="replace"), self._key.encode()) for x in given_keys(request))
            if request.path not in _OPEN_PATHS and not any(matches):
                raise Refusal(401, "the request lacks this server's key, as a bearer token")
        elif callers.from_web_page(request):
            raise Refusal(403, "a web page may not call a server that has no key")  # any page can reach loopback
        elif not self._own_keys:
            self._admit_without_key(request)
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)

    def _admit_without_key(self, request: web.Request) -> None:
        remedy = "start it with REALSYS_API_KEY to let others in"
        if not callers.names_this_machine(request.headers.get("Host", "localhost"), self._name):
            raise Refusal(403, f"a server without a key answers only to the Host localhost or {self.host}; {remedy}")
        if (connection := request.transport) not in self._own_connections:
            if not connection or not callers.is_own_user(*map(connection.get_extra_info, ("peername", "sockname"))):
                raise Refusal(403, f"a server without a key admits only the user who started it; {remedy}")
            self._own_connections.add(connection)
