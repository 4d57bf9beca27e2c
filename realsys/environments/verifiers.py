"""Environments of the `verifiers` package, which has two APIs: the classic one with rubrics, and v1's tasksets."""

import importlib
import importlib.util
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import JsonValue

from realsys.config.base import Count, Section
from realsys.data.dataset import Row
from realsys.environments.verifiers_classic import ClassicEnvironment
from realsys.environments.verifiers_tasksets import TasksetEnvironment, is_taskset
from realsys.errors import ConfigError, needs
from realsys.rollout.episode import Episode, WorkflowEngine
from realsys.rollout.proxy.server import Proxy
from realsys.rollout.user_code import load_callable
from realsys.validation import validate


class _VerifiersSettings(Section):
    environment: str
    args: dict[str, JsonValue] = {}
    max_turns: Count = 256


class _VerifiersRows(_VerifiersSettings):
    split: Literal["train", "eval"]
    size: Count | None


def rows(environment: str, args: Any = None, split: str = "train", size: int | None = None) -> Iterable[Row]:
    """The environment's own dataset, or its first `size` rows."""
    settings = validate(_VerifiersRows, {"environment": environment, "args": args or {}, "split": split, "size": size})
    return _load(settings).rows(settings.split, settings.size)


class Verifiers:
    def __init__(self, **args: Any) -> None:
        self._settings = validate(_VerifiersSettings, args)
        self._environment, self._proxy = _load(self._settings), Proxy()

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode:
        episode = await self._environment.run(engine, data, self._proxy, self._settings.max_turns)
        episode.add_rewards = True
        return episode

    async def close(self) -> None:
        try:
            await self._environment.close()
        finally:
            self._proxy.close()


def _load(settings: _VerifiersSettings) -> ClassicEnvironment | TasksetEnvironment:
    with needs("verifiers"):
        importlib.import_module("verifiers")
    if ":" in (name := settings.environment):
        return ClassicEnvironment(lambda: load_callable(name)(**settings.args))
    module = name.rpartition("/")[2].partition("@")[0].replace("-", "_")  # an id on the hub is owner/name@version
    if not importlib.util.find_spec(module):
        if not is_taskset(name):  # some ship inside verifiers
            raise ConfigError(f"the environment {name!r} is not installed: there is no module {module}")
    elif ClassicEnvironment.is_in(module):
        return ClassicEnvironment(lambda: load_callable(f"{module}:load_environment")(**settings.args))
    return TasksetEnvironment(name, settings.args)
