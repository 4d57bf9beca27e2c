"""The HTTP server beside an engine: it has a thread of its own, and the dialects supply its routes."""

import asyncio
import contextlib
import hmac
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from aiohttp import web

from realsys.control.security import url_host
from realsys.models.loading import end_tokens
from realsys.serving.engine import Engine
from realsys.serving.sequence import Sequence

MAX_BODY_BYTES = 32 << 20
MAX_WAITING = 16384


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Frontend:
    def __init__(self, engine: Engine, tokenizer: Any, wake: Callable[[], None]) -> None:
        self.engine, self.tokenizer, self._wake = engine, tokenizer, wake
        self.end_tokens = end_tokens(engine.model, tokenizer)
        self._listeners: dict[Sequence, tuple[asyncio.Event, int | None]] = {}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="realsys-http", daemon=True)
        self._runner: web.AppRunner | None = None

    def start(self, routes: list[web.RouteDef], host: str, token: str) -> str:
        """Listen on a free port, for callers with the bearer `token`. Returns the URL."""

        @web.middleware
        async def guard(request: web.Request, handler: Any) -> web.StreamResponse:
            try:
                given = request.headers.get("Authorization", "").encode(errors="replace")
                if request.path != "/health" and not hmac.compare_digest(given, f"Bearer {token}".encode()):
                    raise Refusal(401, "the request lacks this run's bearer token")
                return await handler(request)
            except Refusal as refusal:
                return web.json_response({"error": {"message": str(refusal)}}, status=refusal.status)

        async def listen() -> None:
            app = web.Application(middlewares=[guard], client_max_size=MAX_BODY_BYTES)
            app.add_routes(routes)
            # A handler is cancelled when its client goes, which ends the generation too.
            self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
            await self._runner.setup()
            await web.SockSite(self._runner, listener, backlog=4096).start()

        listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(listen(), self._loop).result(30)
        return f"http://{url_host(host)}:{listener.getsockname()[1]}"

    def close(self) -> None:
        if self._runner:
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result(30)
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(30)
        self._loop.close()

    @contextlib.contextmanager
    def generating(self, sequences: list[Sequence], interval: int | None) -> Iterator[asyncio.Event]:
        """Run all of `sequences` or none. The event is set when one ends, and after every `interval` tokens."""
        if self.engine.version is None:
            raise Refusal(503, "the server does not hold the run's weights yet; try again")
        if len(self.engine.waiting) + len(sequences) > MAX_WAITING:
            raise Refusal(503, f"the queue of {MAX_WAITING} requests is full; try again")
        try:
            for sequence in sequences:
                self.engine.check(sequence)
        except ValueError as error:
            raise Refusal(400, str(error)) from None
        news = asyncio.Event()
        self._listeners.update(dict.fromkeys(sequences, (news, interval)))
        self.engine.waiting.extend(sequences)
        self._wake()
        try:
            yield news
        finally:
            for sequence in sequences:
                sequence.cancelled = True
                del self._listeners[sequence]

    def announce(self, sequences: list[Sequence]) -> None:
        """Tell the handlers of a step's results. Called from the engine's thread."""
        due = set()
        for sequence in sequences:
            news, interval = self._listeners.get(sequence, (None, None))
            if news and (sequence.finish or (interval and len(sequence.output) % interval == 0)):
                due.add(news)
        if due:
            self._loop.call_soon_threadsafe(_set_all, due)


def _set_all(events: set[asyncio.Event]) -> None:
    for event in events:
        event.set()
