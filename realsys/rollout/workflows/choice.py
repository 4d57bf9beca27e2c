"""A run's workflows, made from its config, and which of them a row gets."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any, SupportsFloat

from realsys import config
from realsys.data.checks import check_rows, missing_column
from realsys.data.dataset import Dataset, Row
from realsys.data.rows import BadRow
from realsys.data.templates import own_prompt
from realsys.errors import ConfigError, naming, suggestion
from realsys.loading import load_object
from realsys.rewards.outcome import is_reserved_metric
from realsys.rollout.episode import Episode, Sample, WorkflowEngine
from realsys.rollout.user_code import load_callable
from realsys.rollout.workflows.single_turn import SingleTurn

_BUILT_IN = {
    "single_turn": "realsys.rollout.workflows.single_turn:SingleTurn",
    "multi_turn": "realsys.rollout.workflows.multi_turn:MultiTurn",
    "agent": "realsys.rollout.workflows.agent:Agent",
    "openenv": "realsys.environments.openenv:OpenEnv",
    "verifiers": "realsys.environments.verifiers:Verifiers",
}


class Workflows:
    """A workflow that passes each row to the workflow that the row names."""

    def __init__(self, run: config.RunConfig) -> None:
        self._run, self._instances = run, {name: _make(*each) for name, each in _configured(run).items()}

    async def arun_episode(self, engine: WorkflowEngine, data: Row) -> Episode | None:
        workflow = self._instances[_name_for(data, self._run)]
        # Copy the row, since the whole group shares it and a workflow may append to its prompt.
        episode = await workflow.arun_episode(engine, data if isinstance(workflow, SingleTurn) else copy.deepcopy(data))
        if isinstance(episode, Episode):
            _check_episode(episode)
        return episode

    async def close(self) -> None:
        for workflow in self._instances.values():
            if hasattr(workflow, "close") and inspect.isawaitable(closing := workflow.close()):
                await closing


def _check_episode(episode: Episode) -> None:
    """Fail an episode that would break the trainer or metrics.jsonl, and prefix metrics that clash with ours."""
    for name, value in episode.metrics.items():
        if not isinstance(name, str) or not isinstance(value, SupportsFloat):
            raise ConfigError(f"an episode's metrics should be numbers by name, not {name!r:.40}: {value!r:.40}")
    episode.metrics = {
        f"workflow/{name}" if is_reserved_metric(name) else name: float(value)
        for name, value in episode.metrics.items()
    }
    if any(isinstance(sample, Sample) and not len(sample.prompt_ids) for sample in episode.samples):
        raise ConfigError("a sample needs at least one id in prompt_ids")


def check_workflows(run: config.RunConfig, datasets: Iterable[Dataset], evaluated: bool = False) -> bool:
    """Check the workflows before a run, and return whether one is known to have tools.

    A user's class is imported but not instantiated, as that has side effects.
    """

    def check(index: int, row: Row) -> None:
        name = _name_for(row, run)
        path = workflows[name][1].path
        if getattr(made[name], "needs_prompt", False) and own_prompt(row, run.data) is None:
            raise BadRow(missing_column(row, f"data.prompt_key, which {path} needs", [run.data.prompt_key]))
        if path == "single_turn" and not run.reward and (run.trainer.needs_reward or evaluated):
            raise BadRow("is a single turn, so reward must be given")

    workflows = _configured(run)
    made = {name: _make(key, each, instantiate=each.path in _BUILT_IN) for name, (key, each) in workflows.items()}
    for name, (key, settings) in workflows.items():
        with naming(key, settings.path):
            getattr(made[name], "check_service", lambda: None)()
    if run.rollout.should_accept:
        with naming("rollout.should_accept", run.rollout.should_accept):
            signature = inspect.signature(load_callable(run.rollout.should_accept))
            try:
                signature.bind([])
            except TypeError as error:
                raise ConfigError(f"it should take one argument, a group's episodes ({error})") from None
    for dataset in datasets if run.own_workflows else ():
        check_rows(dataset, check)
    return any(getattr(workflow, "has_tools", False) for workflow in made.values())


def _configured(run: config.RunConfig) -> dict[str | None, tuple[str, config.WorkflowConfig]]:
    """Maps each workflow's name, or None for the default, to its key in the config and its settings."""
    named: dict[Any, Any] = {name: (f"workflows.{name}", settings) for name, settings in run.workflows.items()}
    return {None: ("workflow", run.workflow or config.WorkflowConfig(path="single_turn")), **named}


def _name_for(row: Row, run: config.RunConfig) -> str | None:
    if not run.workflows or (name := row.get(run.rollout.workflow_key)) in (None, ""):
        return None
    if str(name) not in run.workflows:
        raise BadRow(
            f"names the workflow {name!r:.60}, which is not in workflows{suggestion(str(name), run.workflows)}"
        )
    return str(name)


def _make(key: str, settings: config.WorkflowConfig, instantiate: bool = True) -> Any:
    if ":" not in settings.path and settings.path not in _BUILT_IN:
        hint = suggestion(settings.path, _BUILT_IN)
        raise ConfigError(f"{key}: {settings.path!r} is neither file.py:Class, module:Class nor built in{hint}")
    with naming(key, settings.path):
        kind = load_object(_BUILT_IN.get(settings.path, settings.path))
        if not isinstance(kind, type) or not inspect.iscoroutinefunction(getattr(kind, "arun_episode", None)):
            raise ConfigError(f"{settings.path} should be a class with `async def arun_episode(self, engine, data)`")
        try:
            inspect.signature(kind).bind(**settings.args)
        except TypeError as error:
            raise ConfigError(f"its args don't fit {kind.__name__}: {error}") from None
        return kind(**settings.args) if instantiate else None
