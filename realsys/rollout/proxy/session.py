"""The proxy's state for one episode."""

import asyncio
import contextvars
from typing import Any

from realsys.chat.messages import Message, Tool
from realsys.errors import ConfigError
from realsys.rollout.conversation import Conversation, Reply
from realsys.rollout.episode import WorkflowEngine


class Session:
    """Created in the episode's task. `ask` is called from the proxy's thread."""

    def __init__(self, engine: WorkflowEngine, max_turns: int) -> None:
        self.conversation, self.calls = Conversation(engine), 0
        self.failure: Exception | None = None
        self.histories: dict[str, list[Message]] = {}  # by the id of a response, for `previous_response_id`
        self._gconfig, self._max_turns = engine.gconfig, max_turns
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._running: set[asyncio.Task[Any] | None] = set()
        self._ended = False

    async def ask(self, messages: list[Message], tools: list[Tool], max_tokens: int | None, **asked: Any) -> Reply:
        """The agent may set the length, stop strings and output format. All other sampling settings are the run's."""
        self.calls += 1
        if self.calls > self._max_turns:
            raise ConfigError(f"the agent has made over {self._max_turns} calls (the workflow's max_turns)")
        own = self._gconfig
        budget = min(own.max_new_tokens, max_tokens or own.max_new_tokens)
        changes = {"max_new_tokens": budget, "min_new_tokens": min(own.min_new_tokens, budget)}
        changes |= {name: value for name, value in asked.items() if value is not None}
        gconfig = own.model_dump() | changes | {"stop": [*own.stop, *(asked.get("stop") or ())]}
        # Run with the episode's context variables, so that generation suspends the episode's timeout.
        work = self._context.copy().run(
            asyncio.run_coroutine_threadsafe, self._reply(messages, tools, gconfig), self._loop
        )
        return await asyncio.wrap_future(work)

    def end(self) -> None:
        self._ended = True
        for task in filter(None, self._running):
            task.cancel()

    async def _reply(self, messages: list[Message], tools: list[Tool], gconfig: Any) -> Reply:
        if self._ended:
            raise ConfigError("the episode has ended")
        self._running.add(task := asyncio.current_task())
        try:
            return await self.conversation.reply(messages, tools, gconfig)
        finally:
            self._running.discard(task)
