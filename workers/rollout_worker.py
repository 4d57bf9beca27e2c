"""A rollout worker: it runs and scores a prompt's group, and keeps the tokens until they are trained."""

import asyncio
import sys
import time
from typing import Any

from realsys import AsyncWorker, command
from realsys.clients.builtin import BuiltinServer
from realsys.clients.connection import Connections
from realsys.clients.generation import Router
from realsys.clients.server import Server
from realsys.dispatch.dispatcher import Report
from realsys.errors import ConfigError
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.dataset import open_datasets
from realsys.rollout.episode import SingleTurn, Workflow
from realsys.rollout.group import EpisodeEngine, Group, run_group
from realsys.rollout.prompts import Prompts
from realsys.rollout.rewards import RewardPool
from realsys.runs.config import Job, Sampling
from realsys.runs.peers import ALWAYS, MANAGER, enlist


class RolloutWorker(AsyncWorker):
    _connections: Connections | None = None
    _rewards: RewardPool | None = None

    async def configure(self, job: Job) -> None:
        self.settings = run = job.run
        self.data = open_datasets(run.data)
        for name, dataset in self.data.items():
            if dataset.digest != job.digests[f"data.{name}"]:
                raise ConfigError(f"{dataset.path} has changed since the run started")
        tokenizer = load_tokenizer(job.model_folder)
        self.prompts = Prompts(tokenizer, run.data, job.model_folder)
        self.workflow: Workflow = SingleTurn(tokenizer, self.prompts)
        self.groups: dict[str, asyncio.Task[Group]] = {}
        self._phases: dict[object, dict[str, Any]] = {}
        self._surveys: dict[int, dict[str, Any]] = {}
        self._problems = self._ended = 0
        self._shown: set[str] = set()
        self._connections = Connections(self._realsys_runtime.server.secret.http_token)
        self._rewards = RewardPool(run)
        await self._rewards.start()
        enlist(self, "add_rollout_worker")

    @command
    async def run(self, lease: str, epoch: int, row: int, attempt: int, server: dict[str, Any]) -> Report:
        """Carry out a lease. The answer hands it in."""
        run, route = self.settings, self._router(lease, self._server(**server))
        group = self._group("train", row, run.rollout.group_size, run.sampling, route, f"{epoch}/{attempt}", lease)
        self.groups[lease] = asyncio.create_task(group)
        return (await self.groups[lease]).report()

    @command
    async def episodes(self, lease: str) -> list[dict[str, Any]] | None:
        task = self.groups.get(lease)
        return [episode.plain() for episode in task.result().episodes] if task else None

    @command
    async def drop(self, lease: str) -> None:
        if task := self.groups.pop(lease, None):
            task.cancel()

    @command
    async def reset(self) -> None:
        while self.groups:
            self.groups.popitem()[1].cancel()

    @command
    async def survey(self, context: int) -> dict[str, Any]:
        """Of each dataset: its size, and the rows whose prompts are too long."""
        limit = min(context - 1, self.settings.data.max_prompt_tokens or context)
        if limit not in self._surveys:  # each new master asks
            self._surveys[limit] = {
                name: {
                    "rows": len(data),
                    "skipped": await asyncio.to_thread(self.prompts.too_long, data, limit),
                    "limit": limit,
                }
                for name, data in self.data.items()
            }
        return self._surveys[limit]

    @command
    async def evaluate(self, rows: list[int]) -> list[dict[str, Any]]:
        run = self.settings
        sampling, route = (
            run.sampling.model_copy(update={"temperature": run.eval.temperature}),
            self._router(None, None),
        )

        async def answer(row: int) -> dict[str, Any]:
            group = await self._group("eval", row, 1, sampling, route, "eval")
            line = {"row": row, "prompt": self.data["eval"][row][run.data.prompt_key]}
            if not group.episodes:
                return line | {"reward": None, "error": group.report()["error"]}
            episode, sample = group.episodes[0], group.episodes[0].samples[-1]
            shown = {"text": sample.text, "stop_reason": sample.stop_reason, "metrics": episode.metrics}
            return line | {"reward": episode.reward} | shown

        return await asyncio.gather(*map(answer, rows))

    @command
    async def doing(self) -> dict[str, Any]:
        groups = [each | {"seconds": time.monotonic() - each["since"]} for each in self._phases.values()]
        return {"progress": self._ended + self.prompts.surveyed, "groups": groups}

    @command
    async def dump_reward_stacks(self) -> None:
        assert self._rewards
        self._rewards.dump_stacks()

    async def teardown(self) -> None:
        if self._rewards:
            self._rewards.close()
        if self._connections:
            await self._connections.close()

    async def _group(
        self, data: str, row: int, size: int, sampling: Sampling, route: Router, key: str, lease: str | None = None
    ) -> Group:
        assert self._rewards
        keys = (f"{self.settings.seed}/{key}/{row}/{number}" for number in range(size))
        engines: list[Any] = [EpisodeEngine(route, self.settings.rollout.timeout, sampling, each) for each in keys]
        phase = self._phases[id(engines)] = {
            "lease": lease,
            "row": row,
            "phase": "generation",
            "since": time.monotonic(),
        }

        def scoring() -> None:
            phase.update(phase="reward", since=time.monotonic())

        try:
            group = await run_group(self.workflow, self._rewards, self.data[data][row], engines, scoring)
        finally:
            del self._phases[id(engines)]
        self._ended += 1
        for problem in group.problems:
            self._show(f"{self.data[data].where(row)}: an episode failed and is left out", problem)
        return group

    def _show(self, heading: str, problem: str) -> None:
        """The first few kinds of failure, and then ever fewer; the metrics count them all."""
        self._problems += 1
        new = problem not in self._shown and len(self._shown) < 10
        if new or (self._problems >= 128 and self._problems.bit_count() == 1):
            self._shown.add(problem)
            print(f"{heading} ({self._problems} so far): {problem}", file=sys.stderr)

    def _server(self, url: str, context: int) -> Server:
        assert self._connections
        return BuiltinServer(url, self._connections, self.settings.rollout.timeout, context)

    def _router(self, lease: str | None, server: Server | None) -> Router:
        """All requests of a group go to one server, which has their prefix, until that one fails."""
        asking = asyncio.Lock()

        async def route(failed: Server | None) -> Server:
            nonlocal server
            async with asking:
                if server is None or server is failed:
                    args = {"lease": lease, "avoid": failed and failed.url}
                    place = await self.peers.arequest(MANAGER, "route", args, None, ALWAYS)
                    server = server if server and server.url == place["url"] else self._server(**place)
                return server

        return route
