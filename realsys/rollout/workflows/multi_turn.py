"""Turns between the model and tools or an environment."""

import contextlib
import functools
import inspect
import json
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator

from realsys.chat.messages import Message
from realsys.config.base import Count, Positive, Section
from realsys.data.dataset import Row
from realsys.errors import ConfigError
from realsys.loading import accepted_arguments
from realsys.rollout.conversation import Conversation, Reply, Tool
from realsys.rollout.episode import Episode, WorkflowEngine
from realsys.rollout.outages import is_service_error
from realsys.rollout.user_code import Caller, TooSlow, load_callable, name_of
from realsys.validation import validate

_HOOKS = ("reset", "step", "get_reward", "close")


class _Settings(Section):
    tools: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = []
    environment: str | None = None
    max_turns: Count = 8
    timeout: Positive = 60.0
    tool_errors: Literal["tell", "fail"] = "tell"
    tool_timeouts: Literal["tell", "fail"] = "fail"

    @model_validator(mode="after")
    def _has_tools_or_environment(self) -> Self:
        if not self.tools and not self.environment:
            raise ValueError("give tools, an environment or both")
        return self


@dataclass
class _EpisodeState:
    call: Callable[..., Awaitable[Any]]  # calls user code under the workflow's timeout
    environment: Any
    tools: dict[str, Callable[..., Any]]
    rewards: list[Any] = field(default_factory=list)
    calls: int = 0
    failed_calls: int = 0


class MultiTurn:
    def __init__(self, **args: Any) -> None:
        self._settings = settings = validate(_Settings, args)
        self._tools = [load_callable(spec) for spec in settings.tools]
        self._make_environment = load_callable(settings.environment) if settings.environment else None
        self._schemas: dict[Any, Tool] = {}
        if len({self._schema(tool)["function"]["name"] for tool in self._tools}) < len(self._tools):
            raise ConfigError("two tools have the same name")

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode:
        chat, messages = Conversation(engine), engine.messages(data)
        async with self._open_environment(data, messages) as state:
            schemas = [self._schema(tool) for tool in state.tools.values()]
            for turns_left in reversed(range(self._settings.max_turns)):
                reply = await chat.reply(messages, schemas)
                if not (answers := await self._next_messages(state, reply, turns_left)):
                    break
                messages += [reply.message, *answers]
            if hasattr(state.environment, "get_reward"):
                state.rewards.append(await state.call(state.environment.get_reward))
        given = [reward for reward in state.rewards if reward is not None]
        episode = chat.episode(sum(given) if given else None)
        if answers is not None:  # cut off by max_turns or a full context
            episode.samples[-1].stop_reason = "length"
        if state.tools:
            episode.metrics["tools/call_frequency"] = state.calls
        if state.calls:
            episode.metrics["tools/failure_frequency"] = state.failed_calls / state.calls
        return episode

    @contextlib.asynccontextmanager
    async def _open_environment(self, data: Row, messages: list[Message]) -> AsyncIterator[_EpisodeState]:
        """Make an environment for one episode, and add the observation from its `reset` to `messages`."""
        with Caller() as caller:
            call = functools.partial(caller.within, self._settings.timeout, "the workflow's timeout")
            environment: Any = await call(self._make_environment) if self._make_environment else None
            try:
                if hasattr(environment, "reset"):
                    _add_first_observation(
                        messages, await call(environment.reset, **_columns_for(environment.reset, data))
                    )
                if not messages:
                    raise ConfigError("the row has no prompt, and the environment's reset gave none")
                yield _EpisodeState(
                    call, environment, {name_of(tool): tool for tool in (*self._tools, *_methods(environment))}
                )
            finally:
                if hasattr(environment, "close"):
                    await call(environment.close)

    async def _next_messages(self, state: _EpisodeState, reply: Reply, turns_left: int) -> list[Message] | None:
        """The tool results or observation for a reply. None if the episode is done, and empty if it is cut off."""
        if not reply.response.output_tokens:
            return []
        if calls := reply.message.get("tool_calls"):
            return [await self._use_tool(state, call) for call in calls] if turns_left else []
        if not hasattr(state.environment, "step"):
            return None
        match await state.call(state.environment.step, reply.text):
            case (observation, reward, done):
                pass
            case (observation, reward, terminated, truncated, _):  # Gymnasium's
                done = terminated or truncated
            case other:
                raise ConfigError(f"an environment's step should return (observation, reward, done), not {other!r:.80}")
        state.rewards.append(reward)
        return None if done else _as_messages(observation)

    async def _use_tool(self, state: _EpisodeState, call: dict[str, Any]) -> Message:
        name, settings = call["function"]["name"], self._settings
        state.calls += 1
        try:
            result = await state.call(state.tools[name], **json.loads(call["function"]["arguments"]))
        except Exception as error:
            if (settings.tool_timeouts if isinstance(error, TooSlow) else settings.tool_errors) == "fail":
                raise
            if is_service_error("".join(traceback.format_exception(error))):  # an outage is not the model's fault
                raise
            state.failed_calls += 1
            result = f"{type(error).__name__}: {error}"
        return {"role": "tool", "name": name, "tool_call_id": call["id"], "content": _as_text(result)}

    def _schema(self, tool: Callable[..., Any]) -> Tool:
        from transformers.utils import get_json_schema

        if (key := getattr(tool, "__func__", tool)) not in self._schemas:
            try:
                self._schemas[key] = get_json_schema(tool)
            except Exception as error:  # get_json_schema's two error types have no common base
                raise ConfigError(
                    f"the tool {name_of(tool)} needs type hints, and a docstring with `Args:` ({error})"
                ) from None
        return self._schemas[key]


def _methods(environment: Any) -> list[Callable[..., Any]]:
    """As in TRL, an environment's public methods are tools, unless it has `step`."""
    if environment is None or hasattr(environment, "step"):
        return []
    functions = inspect.getmembers(type(environment), inspect.isfunction)
    return [getattr(environment, name) for name, _ in functions if not name.startswith("_") and name not in _HOOKS]


def _columns_for(reset: Callable[..., Any], row: Row) -> dict[str, Any]:
    try:
        inspect.signature(reset).bind(**(columns := accepted_arguments(reset, row)))
    except TypeError as error:
        raise ConfigError(f"the environment's reset is given the row's columns, {', '.join(row)}: {error}") from None
    return columns


def _add_first_observation(messages: list[Message], observation: Any) -> None:
    observation = observation[0] if isinstance(observation, tuple) else observation  # Gymnasium adds an `info`
    if isinstance(observation, str) and messages and messages[-1]["role"] == "user":
        content = messages[-1]["content"]
        messages[-1]["content"] += observation if isinstance(content, str) else [{"type": "text", "text": observation}]
    elif observation is not None:
        messages += _as_messages(observation)


def _as_messages(observation: Any) -> list[Message]:
    listed = isinstance(observation, list) and observation
    if listed and all(isinstance(each, dict) and "role" in each for each in observation):
        return observation
    return [{"role": "user", "content": _as_text(observation)}]


def _as_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return text.encode(errors="replace").decode()  # a program's output may hold undecodable bytes
