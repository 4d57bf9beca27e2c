"""A `verifiers.v1` taskset. Its harness calls verifiers' own server, which relays each call to the agents' proxy."""

import asyncio
import contextlib
import functools
import itertools
import os
import uuid
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from realsys.data.dataset import Row
from realsys.errors import ConfigError, RealsysError
from realsys.rollout.episode import Episode, WorkflowEngine
from realsys.rollout.proxy.server import MODEL, Proxy, new_key
from realsys.rollout.user_code import Caller


def is_taskset(name: str) -> bool:
    from verifiers.v1.utils.loaders import import_taskset

    try:
        return bool(import_taskset(name))
    except ModuleNotFoundError:
        return False


class TasksetEnvironment:
    """`args` are verifiers' `[env]` block."""

    def __init__(self, name: str, args: dict[str, Any]) -> None:
        import verifiers.v1 as vf

        try:
            config = vf.resolve_env_config(args | {"taskset": args.get("taskset", {}) | {"id": name}})
        except ValidationError as error:
            problems = (f"args.{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise ConfigError("\n".join(problems)) from None
        for role, agent in config:
            if (
                isinstance(agent, vf.AgentConfig)
                and agent.runtime.type == "prime"
                and "runtime" not in args.get(role, {})
            ):
                raise ConfigError(
                    f"args.{role}.runtime must be given, such as {{type: docker}}, {{type: subprocess}} or "
                    "{type: prime}. verifiers' default rents remote sandboxes, and opens a tunnel to this machine"
                )
        self._environment = vf.load_environment(config)
        self._serving: asyncio.Task[None] | None = None
        self._stack = contextlib.AsyncExitStack()
        # verifiers reads a key from a variable, and keeps a client for each variable. So episodes reuse them.
        self._free_variables: list[str] = []

    def rows(self, split: str, size: int | None) -> Iterable[Row]:
        if split != "train":
            raise ConfigError("split: a taskset has its own settings for that, under args.taskset")
        if self._environment.taskset.INFINITE and not size:
            raise ConfigError("size must be given, since the taskset is infinite")
        tasks = itertools.islice(self._environment.taskset, size)
        return ({"task": task.data.model_dump(mode="json")} for task in tasks)

    async def run(self, engine: WorkflowEngine, row: Row, proxy: Proxy, max_turns: int) -> Episode:
        if "task" not in row:
            raise ConfigError("a taskset's rows have a 'task': take them from realsys.environments.verifiers:rows")
        variable = self._free_variables.pop() if self._free_variables else f"REALSYS_{uuid.uuid4().hex}_API_KEY"
        try:
            async with proxy.session(engine, max_turns, os.environ.setdefault(variable, new_key())) as (
                url,
                _,
                session,
            ):
                result = await Caller().call(functools.partial(self._run_episode, row["task"], url, variable))
        finally:
            self._free_variables.append(variable)
        trace = _policy_trace(result, variable)
        scores = {name: reward.score for name, reward in trace.rewards.items() if reward is not None}
        metrics = {name: value for name, value in trace.metrics.items() if value is not None}
        return session.conversation.episode(trace.reward if scores else None, session.metrics | scores | metrics)

    async def close(self) -> None:
        await Caller().call(self._stack.aclose)
        for variable in self._free_variables:
            os.environ.pop(variable, None)

    async def _run_episode(self, data: dict[str, Any], url: str, variable: str) -> Any:
        import verifiers.v1 as vf

        environment = self._environment
        self._serving = self._serving or asyncio.create_task(self._stack.enter_async_context(environment.serving()))
        await asyncio.shield(self._serving)
        kind = type(environment.taskset).task_type()
        task = kind(kind.data_type().model_validate(data), environment.config.taskset.task)
        client = vf.EvalClientConfig(base_url=f"{url}/v1", api_key_var=variable)
        return await environment.run_episode(task, vf.ModelContext(model=MODEL, client=client))


def _policy_trace(result: Any, variable: str) -> Any:
    """The one run that called the proxy. After an error, even one that was retried, its calls have no true reward."""
    if errors := [*result.errors, *(error for trace in result.traces for error in trace.errors)]:
        raise RealsysError(f"the environment failed:\n{errors[0].traceback or ''}{errors[0].type}: {errors[0].message}")
    if not result.ok or any(getattr(trace, "is_timeout", False) for trace in result.traces):
        raise RealsysError(f"the environment did not finish: {[trace.stop_condition for trace in result.traces]}")
    ours = [trace for trace in result.traces if trace.agent.config.client.api_key_var == variable]
    if len(ours) != 1 or not ours[0].agent.trainable:
        raise ConfigError(
            f"an episode has one reward, so one trainable agent should use the policy, not "
            f"{[trace.agent.name for trace in ours]}. Give each other one its own args.<agent>.client"
        )
    return ours[0]
