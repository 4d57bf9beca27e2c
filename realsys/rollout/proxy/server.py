"""The HTTP server that a rollout worker's agents call."""

import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from aiohttp import web

from realsys.clients.slots import Slots
from realsys.errors import RealsysError
from realsys.rollout.episode import WorkflowEngine
from realsys.rollout.proxy.session import Session
from realsys.serving.api import anthropic
from realsys.serving.api.http import Handler, HttpServer, Refusal, bind, given_keys, read_body
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.openai_chat import finished_completion
from realsys.serving.api.openai_responses import respond

MODEL = "policy"


class _AgentChatBody(ChatBody):
    UNSUPPORTED = ("logprobs", "functions", "chat_template", "guided_choice", "guided_grammar")
    BOOKKEEPING = (*ChatBody.BOOKKEEPING, "store", "verbosity")


def new_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


class Proxy:
    """It starts to listen at the first session, and runs at most the engine's `max_agents` sessions at once."""

    def __init__(self) -> None:
        self._sessions: dict[bytes, Session] = {}  # by the key's hash, so that timing can't leak a key
        self._http: HttpServer | None = None
        self._slots = Slots(0)

    @contextlib.asynccontextmanager
    async def session(
        self, engine: WorkflowEngine, max_turns: int, key: str = ""
    ) -> AsyncIterator[tuple[str, str, Session]]:
        """Yield the server's address, and an episode's API key and session.

        A failed call fails the episode, even if the agent catches it.
        """
        self._slots.resize(engine.max_agents)
        async with contextlib.AsyncExitStack() as stack:
            with engine.timeout_paused():  # waiting for a free slot is not a stall
                await stack.enter_async_context(self._slots)
            self._http = self._http or self._listen(engine.host)
            key = key or new_key()
            self._sessions[_hashed(key)] = session = Session(engine, max_turns)
            stack.callback(session.end)
            stack.callback(self._sessions.pop, _hashed(key))
            yield self._http.url, key, session
        if session.failure:
            raise RealsysError(f"a call of the agent failed: {session.failure}")

    def close(self) -> None:
        if self._http:
            self._http.close()

    def _listen(self, host: str) -> HttpServer:
        http = HttpServer(bind(host, 0, "each episode has its own"), None, own_keys=True)
        routes = {
            "POST /v1/chat/completions": _complete,
            "POST /v1/responses": _respond,
            # Anthropic's client adds /v1 to its base URL, where OpenAI's does not. So an agent's one URL serves both.
            "POST /{root:v1|v1/v1}/messages": _message,
            "POST /{root:v1|v1/v1}/messages/count_tokens": _count_tokens,
            "GET /v1/models": _models,
            "GET POST /{rest:.*}": _unknown,
        }
        http.start({route: self._for_episode(handler) for route, handler in routes.items()})
        return http

    def _for_episode(self, handler: Callable[[web.Request, Session], Awaitable[Any]]) -> Handler:
        async def handle(request: web.Request) -> Any:
            sessions = (self._sessions.get(_hashed(key)) for key in given_keys(request))
            if not (session := next(filter(None, sessions), None)):
                raise Refusal(401, "the key is not that of a running episode")
            try:
                return await handler(request, session)
            except Exception as error:
                session.failure = session.failure or error
                raise Refusal(400, str(error)) from None  # the client would repeat a call after a 500

        return handle


async def _complete(request: web.Request, session: Session) -> Any:
    body = await read_body(request, _AgentChatBody)
    return finished_completion(body, await session.ask(body))


async def _respond(request: web.Request, session: Session) -> Any:
    return await respond(request, session.ask, session.histories)


async def _message(request: web.Request, session: Session) -> Any:
    return await anthropic.respond(request, session.ask)


async def _count_tokens(request: web.Request, session: Session) -> Any:
    return await anthropic.count_tokens(request, session.count)


async def _models(request: web.Request, session: Session) -> dict[str, Any]:
    return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "realsys"}]}


async def _unknown(request: web.Request, session: Session) -> None:
    raise Refusal(404, f"an agent has /v1/chat/completions, /v1/responses and /v1/messages, not {request.path:.80}")


def _hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
