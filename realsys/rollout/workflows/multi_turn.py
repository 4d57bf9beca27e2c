"""Turns between the model and tools or an environment."""

import asyncio
import contextlib
import functools
import inspect
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, model_validator

from realsys.chat.messages import Message, Tool, calls_of, function_of, new_call_id
from realsys.chat.parser import Call
from realsys.config.base import Count, Positive, Section
from realsys.data.dataset import Row
from realsys.data.templates import parts_of
from realsys.errors import ConfigError
from realsys.loading import accepted_arguments
from realsys.rewards.outcome import users_trace
from realsys.rollout.conversation import Conversation, Reply
from realsys.rollout.debugging import is_debugging, show_failure
from realsys.rollout.episode import Episode, WorkflowEngine
from realsys.rollout.observations import as_content, as_observed_messages, is_content
from realsys.rollout.outages import is_service_error
from realsys.rollout.user_code import Caller, TooSlow, load_callable, name_of
from realsys.validation import validate

T = TypeVar("T")

DEFAULT_MAX_TURNS = 8
_HOOKS = ("reset", "step", "get_reward", "close")


class _Settings(Section):
    tools: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = []
    environment: str | None = None
    max_turns: Count = DEFAULT_MAX_TURNS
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

    @property
    def has_tools(self) -> bool:
        """Whether the model is known to get tools, before any environment is made."""
        return bool(self._tools or (isinstance(self._make_environment, type) and _tool_names(self._make_environment)))

    @property
    def needs_prompt(self) -> bool:
        """Whether it is known, before any environment is made, that no `reset` will supply the prompt."""
        if isinstance(kind := self._make_environment, type):
            return not hasattr(kind, "reset") and not hasattr(kind, "__getattr__")
        return kind is None

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode:
        chat, messages = Conversation(engine), engine.messages(data)
        async with self._open_environment(engine, data, messages) as state:
            schemas = [*engine.tools(data)]
            listed = {function_of(schema)["name"] for schema in schemas}
            schemas += [self._schema(tool) for name, tool in state.tools.items() if name not in listed]
            for turns_left in reversed(range(self._settings.max_turns)):
                reply = await chat.reply(messages, schemas)
                if not (answers := await self._next_messages(state, reply, turns_left)):
                    break
                messages += [reply.message, *answers]
            get_reward = getattr(state.environment, "get_reward", None)
            own = await state.call(get_reward) if get_reward else None
        given = [reward for reward in (*state.rewards, own) if reward is not None]
        episode = chat.episode(sum(given) if given else None)
        episode.environment, episode.add_rewards = state.environment, get_reward is not None
        if own is not None:
            episode.metrics[f"rewards/{type(state.environment).__name__}/mean"] = own
        if answers is not None:  # cut off by max_turns or a full context
            episode.samples[-1].stop_reason = "length"
        if state.tools:
            episode.metrics["tools/call_frequency"] = state.calls
        if state.calls:
            episode.metrics["tools/failure_frequency"] = state.failed_calls / state.calls
        return episode

    @contextlib.asynccontextmanager
    async def _open_environment(
        self, engine: WorkflowEngine, data: Row, messages: list[Message]
    ) -> AsyncIterator[_EpisodeState]:
        """Make an environment for one episode, and add the observation from its `reset` to `messages`."""
        async with contextlib.AsyncExitStack() as stack:
            caller = stack.enter_context(Caller())
            call = functools.partial(caller.within, self._settings.timeout, "the workflow's timeout")
            environment: Any = await call(self._make_environment) if self._make_environment else None
            if hasattr(environment, "close"):
                stack.push_async_callback(call, environment.close)
            observation = None
            if hasattr(environment, "reset"):
                observation = await call(environment.reset, **_columns_for(environment.reset, data))
            await add_first_observation(messages, observation)
            tools = {name_of(tool): tool for tool in (*self._tools, *_methods(environment))}
            yield _EpisodeState(call, environment, tools)
            engine.keep_for_rewards(stack)

    async def _next_messages(self, state: _EpisodeState, reply: Reply, turns_left: int) -> list[Message] | None:
        """The tool results or observation for a reply. None if the episode is done, and empty if it is cut off."""
        if not reply.response.output_tokens:
            return []
        steps = hasattr(state.environment, "step")
        if reply.calls and (state.tools or not steps):
            if not turns_left:
                return []
            ids = iter(call["id"] for call in calls_of(reply.message))
            return [
                await self._use_tool(state, call, next(ids) if call.name else new_call_id()) for call in reply.calls
            ]
        if not steps:
            return None
        # Calls to the row's tools are the environment's to run.
        text = "\n".join(filter(None, [reply.text, *dict.fromkeys(call.text for call in reply.calls if call.name)]))
        match await state.call(state.environment.step, text):
            case (observation, reward, done):
                pass
            case (observation, reward, terminated, truncated, _):  # Gymnasium's
                done = terminated or truncated
            case other:
                raise ConfigError(f"an environment's step should return (observation, reward, done), not {other!r:.80}")
        state.rewards.append(reward)
        return None if done else await _converted(as_observed_messages, observation)

    async def _use_tool(self, state: _EpisodeState, call: Call, call_id: str) -> Message:
        state.calls += 1
        if call.error or call.name not in state.tools:
            state.failed_calls += 1
            result = f"Error: {call.error or f'the tool {call.name!r} is not available'}"
        else:
            result = await self._run_tool(state, call)
        return {
            "role": "tool",
            "name": call.name or "invalid_call",
            "tool_call_id": call_id,
            "content": await _converted(as_content, result),
        }

    async def _run_tool(self, state: _EpisodeState, call: Call) -> Any:
        settings = self._settings
        try:
            return await state.call(state.tools[call.name], **call.arguments)
        except Exception as error:
            if (settings.tool_timeouts if isinstance(error, TooSlow) else settings.tool_errors) == "fail":
                raise
            if is_service_error("".join(traceback.format_exception(error))):  # an outage is not the model's fault
                raise
            if is_debugging():
                await show_failure(f"the model is told that {call.name} failed", users_trace(error))
            state.failed_calls += 1
            return f"{type(error).__name__}: {error}"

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


def _tool_names(kind: type) -> list[str]:
    """As in TRL, an environment's public methods are tools, unless it has `step`."""
    functions = [] if hasattr(kind, "step") else inspect.getmembers(kind, inspect.isfunction)
    return [name for name, _ in functions if not name.startswith("_") and name not in _HOOKS]


def _methods(environment: Any) -> list[Callable[..., Any]]:
    return [] if hasattr(environment, "step") else [getattr(environment, x) for x in _tool_names(type(environment))]


def _columns_for(reset: Callable[..., Any], row: Row) -> dict[str, Any]:
    try:
        inspect.signature(reset).bind(**(columns := accepted_arguments(reset, row)))
    except TypeError as error:
        raise ConfigError(f"the environment's reset is given the row's columns, {', '.join(row)}: {error}") from None
    return columns


async def add_first_observation(messages: list[Message], observation: Any) -> None:
    observation = observation[0] if isinstance(observation, tuple) else observation  # Gymnasium adds an `info`
    if observation is None:
        if not messages:
            raise ConfigError("the row has no prompt (data.prompt_key), and no environment's reset gave one")
        return
    new = await _converted(as_observed_messages, observation)
    if not (is_content(observation) and messages and messages[-1]["role"] == "user"):
        messages += new
    elif isinstance(observation, str) and isinstance(messages[-1]["content"], str):
        messages[-1]["content"] += observation
    else:
        messages[-1]["content"] = parts_of(messages[-1]) + parts_of(new[0])


async def _converted(convert: Callable[[Any], T], value: Any) -> T:
    """Compressing an image would hold up the other episodes on this event loop."""
    return convert(value) if isinstance(value, str) else await asyncio.to_thread(convert, value)
