"""The HTTP server that a rollout worker's agents call."""

import contextlib
import hashlib
import secrets
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiohttp import web

from realsys.errors import RealsysError
from realsys.rollout.episode import WorkflowEngine
from realsys.rollout.proxy.session import Session
from realsys.serving.api.http import Handler, HttpServer, Refusal, bind, read_body
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.openai_chat import finished_completion
from realsys.serving.api.openai_responses import respond

MODEL = "policy"


class _AgentChatBody(ChatBody):
    UNSUPPORTED = ("logprobs", "functions", "chat_template", "guided_choice", "guided_grammar")
    BOOKKEEPING = (*ChatBody.BOOKKEEPING, "store", "verbosity")


class Proxy:
    def __init__(self, host: str) -> None:
        self._sessions: dict[bytes, Session] = {}  # by the key's hash, so that timing can't leak a key
        self._http = HttpServer(bind(host, 0, "each episode has its own"), None, own_keys=True)
        self.url = f"{self._http.url}/v1"
        routes = {
            "POST /v1/chat/completions": _complete,
            "POST /v1/responses": _respond,
            "GET /v1/models": _models,
            "GET POST /{rest:.*}": _unknown,
        }
        self._http.start({route: self._for_episode(handler) for route, handler in routes.items()})

    @contextlib.contextmanager
    def session(self, engine: WorkflowEngine, max_turns: int) -> Iterator[tuple[str, Session]]:
        """Yield an episode's API key and session. A failed call fails the episode, even if the agent catches it."""
        key, session = f"sk-{secrets.token_hex(24)}", Session(engine, max_turns)
        self._sessions[_hashed(f"Bearer {key}")] = session
        try:
            yield key, session
        finally:
            del self._sessions[_hashed(f"Bearer {key}")]
            session.end()
        if session.failure:
            raise RealsysError(f"a call of the agent failed: {session.failure}")

    def close(self) -> None:
        self._http.close()

    def _for_episode(self, handler: Callable[[web.Request, Session], Awaitable[Any]]) -> Handler:
        async def handle(request: web.Request) -> Any:
            if not (session := self._sessions.get(_hashed(request.headers.get("Authorization", "")))):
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


async def _models(request: web.Request, session: Session) -> dict[str, Any]:
    return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "realsys"}]}


async def _unknown(request: web.Request, session: Session) -> None:
    raise Refusal(404, f"an agent has /v1/chat/completions and /v1/responses, not {request.path:.80}")


def _hashed(header: str) -> bytes:
    return hashlib.sha256(header.encode(errors="replace")).digest()
