"""A classic `verifiers` environment: its rollout loop calls the agents' proxy, and its rubric scores the group."""

import contextlib
import contextvars
import copy
import functools
import importlib
import importlib.util
import logging
import sys
import unittest.mock
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from realsys.chat.messages import spoken
from realsys.data.dataset import Row
from realsys.errors import ConfigError, RealsysError
from realsys.rollout.episode import Episode, WorkflowEngine
from realsys.rollout.joint_scoring import scored_jointly
from realsys.rollout.proxy.server import MODEL, Proxy
from realsys.rollout.proxy.session import Session
from realsys.rollout.user_code import Caller

_RUBRICS_LOG = logging.getLogger("verifiers.legacy.rubrics")


@dataclass
class _Rollout:
    state: Any
    session: Session
    error: BaseException | None = None  # of a reward function


_being_scored: contextvars.ContextVar[list[_Rollout]] = contextvars.ContextVar("being_scored")


class _SwallowedErrors(logging.Handler):
    """A rubric gives 0 for a reward function that raises, and only logs that. This finds the error again."""

    def emit(self, record: logging.LogRecord) -> None:
        if not (error := sys.exception()) or not error.__traceback__:
            return
        catcher = error.__traceback__.tb_frame
        if catcher.f_globals.get("__name__", "").startswith(_RUBRICS_LOG.name):  # not a handler of the environment's
            rollouts = _being_scored.get([])
            for rollout in [each for each in rollouts if each.state is catcher.f_locals.get("state")] or rollouts:
                rollout.error = rollout.error or error


_HANDLER = _SwallowedErrors(logging.WARNING)


class ClassicEnvironment:
    def __init__(self, make: Callable[[], Any]) -> None:
        import verifiers as vf

        _check_version()
        # An Environment installs handlers for SIGINT and SIGTERM, which would replace those that stop a run in order.
        with unittest.mock.patch(f"{vf.Environment.__module__}.signal"):
            self._environment = make()
        if not isinstance(self._environment, vf.Environment):
            raise ConfigError(f"environment: it should return a verifiers Environment, not {self._environment!r:.80}")
        self._parses_thoughts = isinstance(self._environment.parser, vf.ThinkParser)
        self._client: Any = None
        _RUBRICS_LOG.setLevel(logging.WARNING)
        _RUBRICS_LOG.addHandler(_HANDLER)

    @staticmethod
    def is_in(module: str) -> bool:
        try:
            return hasattr(importlib.import_module(module), "load_environment")
        except (ImportError, AttributeError) as error:
            if "verifiers" in str(error):
                _check_version()
            raise

    def rows(self, split: str, size: int | None) -> Iterable[Row]:
        environment = self._environment
        # Not `get_eval_dataset`, which falls back on the training rows.
        dataset = environment.build_dataset() if split == "train" else environment.build_eval_dataset()
        if dataset is None:
            raise ConfigError(f"split: the environment has no {split} dataset")
        return dataset.select(range(min(size or len(dataset), len(dataset))))

    async def run(self, engine: WorkflowEngine, row: Row, proxy: Proxy, max_turns: int) -> Episode:
        async with contextlib.AsyncExitStack() as after_scoring:
            rollout = await scored_jointly(self._roll_out(engine, row, proxy, max_turns, after_scoring), self._score)
        if rollout.error:
            raise rollout.error
        return rollout.session.conversation.episode(
            rollout.state["reward"], rollout.session.metrics | (rollout.state["metrics"] or {})
        )

    async def close(self) -> None:
        await Caller().call(self._environment._teardown)
        if self._client:
            await Caller().call(self._client.close)

    async def _roll_out(
        self, engine: WorkflowEngine, row: Row, proxy: Proxy, max_turns: int, after_scoring: contextlib.AsyncExitStack
    ) -> _Rollout:
        environment, prompt = self._environment, engine.messages(row)
        async with proxy.session(engine, max_turns) as (url, key, session):
            # An environment that asks for <think> tags looks for them in the content.
            session.splits_thoughts = not (self._parses_thoughts or any("<think>" in spoken(each) for each in prompt))
            given = (row | {"prompt": prompt}, self._client_for(url, key), MODEL)
            state = await Caller().call(
                functools.partial(environment.rollout, *given, copy.deepcopy(environment.sampling_args))
            )
            after_scoring.push_async_callback(Caller().call, functools.partial(environment.rubric.cleanup, state))
        # verifiers would go on to score both of these.
        if error := state.get("error"):
            raise error
        if state.get("timed_out"):
            raise RealsysError("the environment's rollout passed its timeout_seconds")
        return _Rollout(state, session)

    async def _score(self, rollouts: list[_Rollout]) -> None:
        async def score() -> None:
            _being_scored.set(rollouts)
            await self._environment.rubric.score_group([each.state for each in rollouts])

        if not _RUBRICS_LOG.isEnabledFor(logging.WARNING):
            raise ConfigError("logging is disabled, so a reward function's error could not be told from a score of 0")
        if self._environment.score_rollouts:
            await Caller().call(score)

    def _client_for(self, url: str, key: str) -> Any:
        import openai

        if not self._client:
            http = openai.DefaultAsyncHttpxClient(trust_env=False)  # HTTP_PROXY is not for calls to this process
            options: dict[str, Any] = {"timeout": None, "max_retries": 0}  # generation has its own of both
            self._client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=key, http_client=http, **options)
        return _client_class()(self._client.with_options(api_key=key))


@functools.cache
def _client_class() -> type:
    import verifiers as vf

    class _PolicyClient(vf.OpenAIChatCompletionsClient):
        async def to_native_tool(self, tool: Any) -> Any:
            """verifiers marks its tools strict. The proxy would then repair a bad call, which should be scored."""
            return await super().to_native_tool(tool.model_copy(update={"strict": None}))

        async def raise_from_native_response(self, response: Any) -> None:
            """An empty reply is an error to verifiers. Here it is scored, or nothing would discourage it."""
            if not response.usage.completion_tokens:
                raise vf.OverlongPromptError  # which ends the rollout as truncated

        async def from_native_response(self, response: Any) -> Any:
            converted = await super().from_native_response(response)
            converted.message.content = converted.message.content or response.choices[0].message.content
            return converted

    return _PolicyClient


def _check_version() -> None:
    if not importlib.util.find_spec("verifiers.legacy"):
        raise ConfigError("a classic environment needs verifiers 0.3.1: install realsys with its [verifiers] extra")
