"""OpenEnv's environments: on a server, or as a class in this process."""

import asyncio
import contextlib
import functools
import json
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from realsys.chat.messages import Message, Tool, calls_of, new_call_id
from realsys.chat.parser import Call
from realsys.config.base import Count, Positive, Section
from realsys.data.dataset import Row
from realsys.environments.openenv_actions import ActionSpace, InvalidAction, as_tool, fields_of, shown
from realsys.errors import ConfigError, RealsysError, needs
from realsys.loading import accepted_arguments
from realsys.rollout.conversation import Conversation
from realsys.rollout.episode import Episode, WorkflowEngine
from realsys.rollout.user_code import Caller, load_callable
from realsys.rollout.workflows.multi_turn import add_first_observation
from realsys.validation import validate

_RETRY_SECONDS = 0.05, 1.0  # the first and the longest pause after a full server has refused a session


def rows(size: int, seed: int = 0) -> list[Row]:
    """Rows for an environment that makes its own tasks: each has a `seed` for its `reset`."""
    return [{"seed": seed * 1_000_000 + index} for index in range(size)]


class _OpenEnvSettings(Section):
    url: Annotated[str, Field(pattern=r"^(http|ws)s?://")] | None = None
    environment: str | None = None
    args: dict[str, JsonValue] = {}
    max_turns: Count = 8
    timeout: Positive = 60.0

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if not self.url and not self.environment:
            raise ValueError("give url, environment or both")
        return self


class _OpenEnvSession:
    """One episode's client or environment, and the rewards that it has given."""

    def __init__(self, environment: Any, call: Callable[..., Awaitable[Any]]) -> None:
        self._environment, self._call = environment, call
        self._socket = None
        self.reward, self.done, self.invalid_actions = 0.0, False, 0

    async def reset(self, row: Row) -> Any:
        reset = self._method("reset")
        result = await self._call(reset, **accepted_arguments(reset, row))
        self._socket = getattr(self._environment, "_ws", None)
        return self._observation(result)

    async def step(self, action: Any) -> Any:
        result = await self._call(self._method("step"), action)
        # A client that has lost its connection makes another, whose environment has not been reset.
        if getattr(self._environment, "_ws", None) is not self._socket:
            raise ConnectionError("the connection to the environment was lost in mid-episode")
        self.reward, self.done = self.reward + float(result.reward or 0), bool(result.done)
        return self._observation(result)

    def _method(self, name: str) -> Callable[..., Any]:
        from openenv.core import EnvClient, Environment

        async def awaited(*args: Any, **kwargs: Any) -> Any:  # a client is async only when called on a loop
            return await getattr(self._environment, name)(*args, **kwargs)

        if isinstance(self._environment, EnvClient):
            return awaited
        is_async = getattr(type(self._environment), f"{name}_async") is not getattr(Environment, f"{name}_async")
        return getattr(self._environment, f"{name}_async" if is_async else name)

    def _observation(self, result: Any) -> Any:
        from openenv.core.client_types import StepResult

        return result.observation if isinstance(result, StepResult) else result

    async def close(self) -> None:
        from openenv.core import EnvClient

        is_client = isinstance(self._environment, EnvClient)
        await self._call(self._method("close") if is_client else self._environment.close)


class OpenEnv:
    def __init__(self, **args: Any) -> None:
        self._settings = settings = validate(_OpenEnvSettings, args)
        with needs("openenv"):
            from openenv.core import EnvClient, Environment, GenericEnvClient

        kind: Any = load_callable(settings.environment) if settings.environment else GenericEnvClient
        if not isinstance(kind, type) or not issubclass(kind, EnvClient if settings.url else Environment):
            raise ConfigError(
                "environment should be a subclass of OpenEnv's EnvClient with url, or else of Environment"
            )
        self._actions = ActionSpace.of_class(kind)
        if not self._actions and not settings.url:
            raise ConfigError(f"{kind.__name__}.step needs a type hint for its action")
        timeout = accepted_arguments(kind, {"message_timeout_s": settings.timeout})
        self._make = functools.partial(
            kind, **({"base_url": settings.url} | timeout if settings.url else {}) | settings.args
        )
        # As OpenEnv's server does, run one at a time of a class that has not declared its instances independent.
        self._only_one = None if getattr(kind, "SUPPORTS_CONCURRENT_SESSIONS", True) else asyncio.Lock()
        self._queue, self._closed = asyncio.Lock(), asyncio.Event()
        self._open, self._last_closed = 0, 0.0

    def check_service(self) -> None:
        """Called before a run, and not in its workers, which may start during an outage."""
        if self._settings.url:
            try:
                served = self._served_actions()
            except (OSError, ValueError, KeyError) as error:
                raise ConfigError(f"url: no OpenEnv server answers at {self._settings.url} ({error})") from None
            self._actions = self._actions or served

    @property
    def has_tools(self) -> bool:
        return bool(self._actions and not self._actions.text_field)

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode:
        chat, messages = Conversation(engine), engine.messages(data)
        async with self._session(engine, data) as (session, observation):
            actions = self._actions = self._actions or await asyncio.to_thread(self._served_actions)
            await add_first_observation(messages, shown(observation) or None)
            tools = [] if actions.text_field else await _mcp_tools(session) if actions.is_mcp else [actions.tool]
            is_cut_off = True
            for _ in range(self._settings.max_turns):
                reply = await chat.reply(messages, tools)
                if not reply.response.output_tokens:
                    break
                if field := actions.text_field:
                    observed = await _act(session, actions, {field: reply.message["content"].strip()})
                    answers = [{"role": "user", "content": observed}]
                else:
                    ids = iter(call["id"] for call in calls_of(reply.message))
                    answers = [await _use_tool(session, actions, call, ids) for call in reply.calls if not session.done]
                if session.done or not answers:
                    is_cut_off = False
                    break
                messages += [reply.message, *answers]
        episode = chat.episode(session.reward, {"done": session.done, "invalid_actions": session.invalid_actions})
        episode.add_rewards = True
        if is_cut_off:
            episode.samples[-1].stop_reason = "length"
        return episode

    @contextlib.asynccontextmanager
    async def _session(self, engine: WorkflowEngine, row: Row) -> AsyncIterator[tuple[_OpenEnvSession, Any]]:
        """Yield a session and its first observation. Episodes queue while the server is full, as by default one is."""
        async with contextlib.AsyncExitStack() as stack:
            if self._only_one:
                with engine.timeout_paused():
                    await stack.enter_async_context(self._only_one)
            caller = stack.enter_context(Caller())
            call = functools.partial(caller.within, self._settings.timeout, "the workflow's timeout")
            if self._queue.locked() or not (opened := await self._try_to_open(call, row, stack)):
                with engine.timeout_paused():
                    opened = await self._wait_to_open(call, row, stack)
            self._open += 1
            try:
                yield opened
            finally:
                self._open, self._last_closed = self._open - 1, time.monotonic()

    async def _try_to_open(
        self, call: Callable[..., Awaitable[Any]], row: Row, stack: contextlib.AsyncExitStack
    ) -> tuple[_OpenEnvSession, Any] | None:
        async with contextlib.AsyncExitStack() as attempt:
            session = _OpenEnvSession(await call(self._make), call)
            attempt.push_async_callback(session.close)
            try:
                observation = await session.reset(row)
            except RuntimeError as error:
                if "at capacity" in str(error):
                    return None
                raise
            stack.callback(self._closed.set)
            stack.push_async_exit(attempt.pop_all())
        return session, observation

    async def _wait_to_open(
        self, call: Callable[..., Awaitable[Any]], row: Row, stack: contextlib.AsyncExitStack
    ) -> tuple[_OpenEnvSession, Any]:
        """The deadline runs only while this process has no session, since each of those has deadlines of its own."""
        pause, began, limit = _RETRY_SECONDS[0], time.monotonic(), self._settings.timeout
        async with self._queue:
            while not (opened := await self._try_to_open(call, row, stack)):
                if not self._open and time.monotonic() - max(began, self._last_closed) > limit:
                    raise ConnectionError(f"the OpenEnv server has had no free session for {limit:g} s")
                self._closed.clear()
                with contextlib.suppress(TimeoutError):  # other processes' sessions end without an event
                    await asyncio.wait_for(self._closed.wait(), pause)
                pause = _RETRY_SECONDS[0] if self._closed.is_set() else min(2 * pause, _RETRY_SECONDS[1])
        return opened

    def _served_actions(self) -> ActionSpace:
        url = f"{re.sub('^ws', 'http', str(self._settings.url)).rstrip('/')}/schema"
        headers: Any = self._settings.args.get("headers") or {}
        with urllib.request.urlopen(
            urllib.request.Request(url, headers=headers), timeout=self._settings.timeout
        ) as got:
            return ActionSpace(json.load(got)["action"])


async def _mcp_tools(session: _OpenEnvSession) -> list[Tool]:
    from openenv.core import ListToolsAction

    listing = fields_of(await session.step(ListToolsAction()))
    if not listing.get("tools"):
        raise RealsysError(f"the environment lists no tools: {listing!r:.200}")
    return [as_tool(each["name"], each["description"], each["input_schema"]) for each in listing["tools"]]


async def _use_tool(session: _OpenEnvSession, actions: ActionSpace, call: Call, ids: Iterator[str]) -> Message:
    from openenv.core import CallToolAction

    if call.error:
        session.invalid_actions += 1
        content = f"Error: {call.error}"
    elif actions.is_mcp:
        content = shown(await session.step(CallToolAction(tool_name=call.name, arguments=call.arguments)))
    else:
        content = await _act(session, actions, call.arguments)
    call_id = next(ids) if call.name else new_call_id()
    return {"role": "tool", "name": call.name or "invalid_call", "tool_call_id": call_id, "content": content}


async def _act(session: _OpenEnvSession, actions: ActionSpace, fields: dict[str, Any]) -> Any:
    try:
        action = actions.action(fields)
    except InvalidAction as error:
        session.invalid_actions += 1
        return f"Error: {error}"
    return shown(await session.step(action))
