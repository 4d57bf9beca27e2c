"""What a rollout worker holds for each source: its rows, and the prompts, workflows and rewards that they get."""

import functools
import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from realsys.clients.slots import requests_in_flight
from realsys.config import DataSource, RunConfig
from realsys.data.dataset import Dataset
from realsys.data.demonstrations import Demonstrations
from realsys.data.prompts import Prompts
from realsys.data.sources import open_source
from realsys.models.named import NamedModels
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.episode import Workflow, WorkflowContext
from realsys.rollout.scoring import GroupScorer
from realsys.rollout.workflows.choice import Workflows
from realsys.rollout.workflows.demonstration import Demonstration

Shared = TypeVar("Shared")


@dataclass
class SourceTask:
    source: DataSource
    dataset: Dataset
    context: WorkflowContext
    workflows: Workflow
    rewards: GroupScorer | None
    too_long: Callable[[Dataset, int], list[int]]  # finds the rows that are over a number of tokens


class Tasks(dict[str, SourceTask]):
    """By `DataSource.key`. Sources with equal settings share a workflow's instance, and their reward processes."""

    def __init__(
        self,
        run: RunConfig,
        model_folder: str,
        host: str,
        scratch: str,
        function_rows: Mapping[str, str],
        models: NamedModels,
    ) -> None:
        self._models = models
        self._shared: dict[tuple[str, ...], Any] = {}
        self._model_folder, self._host, self._tokenizer = model_folder, host, load_tokenizer(model_folder, scratch)
        datasets = {source.key: open_source(source, function_rows) for source in run.sources}
        rows = sum(len(datasets[source.key]) for source in run.train_sources.values() if source.weight != 0)
        super().__init__({source.key: self._task(source, datasets[source.key], rows) for source in run.sources})

    @property
    def contexts(self) -> list[WorkflowContext]:
        return self._of_kind(WorkflowContext)

    @property
    def scorers(self) -> list[GroupScorer]:
        return self._of_kind(GroupScorer)

    async def close(self) -> None:
        for scorer in self.scorers:
            scorer.close()
        for workflows in self._of_kind(Workflows):
            await workflows.close()

    def _task(self, source: DataSource, dataset: Dataset, training_rows: int) -> SourceTask:
        run = source.run
        data = repr(run.data)
        context = self._once(("prompts", data), lambda: self._context(run))
        if source.is_supervised:
            rows = Demonstrations(context.prompts, run.data, run.trainer.assistant_only)
            return SourceTask(source, dataset, context, Demonstration(rows), None, rows.too_long)
        workflows = self._once(("workflow", repr(run.workflow)), lambda: Workflows(run))
        rewards = None
        if run.reward:
            scorer = functools.partial(GroupScorer, run, training_rows, context.prompts.template, self._models)
            rewards = self._once(("reward", data, repr(run.reward)), scorer)
        return SourceTask(source, dataset, context, workflows, rewards, context.prompts.too_long)

    def _context(self, run: RunConfig) -> WorkflowContext:
        context = WorkflowContext(self._tokenizer, Prompts(self._tokenizer, run.data, self._model_folder), self._host)
        servers, workers = (run.workers[name].count for name in ("generation_server", "rollout_worker"))
        # Twice the requests that may be in flight, since agents spend part of their time in tools.
        context.max_agents = 2 * requests_in_flight(servers * run.server.max_running, clients=workers)
        context.can_guide = importlib.util.find_spec("llguidance") is not None and run.server.backend == "builtin"
        context.models = self._models
        return context

    def _once(self, key: tuple[str, ...], make: Callable[[], Shared]) -> Shared:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _of_kind(self, kind: type[Shared]) -> list[Shared]:
        return [part for part in self._shared.values() if isinstance(part, kind)]
