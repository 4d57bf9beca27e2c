"""The proxy's state for one episode, and how an agent's request becomes a turn of its conversation."""

import asyncio
import contextvars
import json
from collections.abc import Coroutine
from typing import Any, TypeVar

from realsys.chat.messages import Message, Tool, call_schema, calls_of
from realsys.errors import ConfigError
from realsys.rollout.conversation import Conversation
from realsys.rollout.episode import WorkflowEngine
from realsys.serving.api.openai_bodies import ChatBody
from realsys.serving.api.openai_chat import ChatTurn, with_allowed_calls

T = TypeVar("T")


class Session:
    """Created in the episode's task. `ask` and `count` are called from the proxy's thread."""

    def __init__(self, engine: WorkflowEngine, max_turns: int) -> None:
        self.conversation, self.calls = Conversation(engine), 0
        self.failure: Exception | None = None
        self.histories: dict[str, list[Message]] = {}  # by the id of a response, for `previous_response_id`
        self.metrics: dict[str, float] = {}
        self.splits_thoughts = True  # if false, they stay in a reply's content, as the model wrote them
        self._engine = engine
        self._gconfig, self._can_guide, self._max_turns = engine.gconfig, engine.can_guide, max_turns
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._running: set[asyncio.Task[Any] | None] = set()
        self._ended = False

    async def ask(self, body: ChatBody) -> list[ChatTurn]:
        if body.max_tokens == 0:
            raise ConfigError("max_tokens should be at least 1")
        self.calls += body.n
        if self.calls > self._max_turns:
            raise ConfigError(f"the agent has made over {self._max_turns} calls (the workflow's max_turns)")
        return await self._in_episode(self._turns(body))

    async def count(self, body: ChatBody) -> int:
        """The tokens of a request's prompt, if it is encoded from its text."""

        async def encoded() -> list[int]:
            rendered = self._engine.chat_template.render_row(body.chat_messages, _tools(body), body.template_options)
            return await self._engine.aencode(rendered.text, rendered.images)

        return len(await self._in_episode(encoded()))

    def end(self) -> None:
        self._ended = True
        for task in filter(None, self._running):
            task.cancel()

    async def _in_episode(self, work: Coroutine[Any, Any, T]) -> T:
        """Run with the episode's context variables, so that generation suspends the episode's timeout."""
        return await asyncio.wrap_future(self._context.copy().run(asyncio.run_coroutine_threadsafe, work, self._loop))

    async def _turns(self, body: ChatBody) -> list[ChatTurn]:
        if self._ended:
            raise ConfigError("the episode has ended")
        self._running.add(task := asyncio.current_task())
        try:
            async with asyncio.TaskGroup() as group:
                turns = [group.create_task(self._turn(body, self._sampling(body))) for _ in range(body.n)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            self._running.discard(task)
        return [turn.result() for turn in turns]

    def _sampling(self, body: ChatBody) -> dict[str, Any]:
        """The agent may set the length, stop strings and output format. All other sampling settings are the run's."""
        own = self._gconfig
        budget = min(own.max_new_tokens, body.max_tokens or own.max_new_tokens)
        changes: dict[str, Any] = {"max_new_tokens": budget, "min_new_tokens": min(own.min_new_tokens, budget)}
        if body.is_guided:
            schema = json.loads(body.json_schema) if isinstance(body.json_schema, str) else body.json_schema
            changes |= {"regex": body.regex, "json_schema": schema}
        return own.model_dump() | changes | {"stop": [*own.stop, *body.stop]}

    async def _turn(self, body: ChatBody, gconfig: Any) -> ChatTurn:
        tools = _tools(body)
        reply = await self.conversation.reply(body.chat_messages, tools, gconfig, body.template_options)
        response = reply.response
        whole = {} if self.splits_thoughts else {"content": reply.text, "reasoning_content": None}
        message, broken = with_allowed_calls(body, reply.message | whole, reply.calls)
        if strict := [function for function in body.callable if function["strict"]]:
            self.metrics["tools/schema_violations"] = self.metrics.get("tools/schema_violations", 0) + len(broken)
            malformed = any(not call.name for call in reply.calls) and len(strict) == len(tools)
            meant = [each for each in strict if malformed or any(call.name == each["name"] for call in broken)]
            is_retry = gconfig["json_schema"] is not None
            if meant and not calls_of(message) and response.stop_reason == "stop" and self._can_guide and not is_retry:
                # `strict` promises valid arguments, so sample the call again under its schema.
                guided = {"json_schema": call_schema(meant), "regex": None, "ignore_eos": False}
                return await self._turn(body, gconfig | guided)
        # OpenAI leaves out a stop string that the caller gave. The run's own are part of what the model wrote.
        stop = reply.stop if reply.stop in body.stop else ""
        if stop and not body.include_stop_str_in_output:
            message["content"] = message["content"].removesuffix(stop)
        reply.may_return_as(message)
        return ChatTurn(message, response.stop_reason, len(response.input_tokens), len(response.output_tokens), stop)


def _tools(body: ChatBody) -> list[Tool]:
    return body.schemas if body.tool_choice != "none" else []
