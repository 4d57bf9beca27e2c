"""A run's episodes, from its rows to scored groups: what a rollout worker and `realsys eval` both do."""

import asyncio
import sys
import time
from typing import Any

from realsys.clients.generation import Router
from realsys.errors import ConfigError, printable
from realsys.models.chat import for_template
from realsys.models.tokenizer import load_tokenizer
from realsys.rollout.dataset import open_datasets
from realsys.rollout.deadline import Timed
from realsys.rollout.episode import Episode, Kit
from realsys.rollout.group import EpisodeEngine, Group, problem_of, run_group
from realsys.rollout.prompts import Prompts
from realsys.rollout.rewards import RewardPool
from realsys.rollout.user_code import Caller, load_callable
from realsys.rollout.workflows.choice import Workflows
from realsys.runs.config import RunConfig, Sampling


class Runner:
    def __init__(self, run: RunConfig, model_folder: str, host: str = "127.0.0.1", scratch: str = "") -> None:
        self._run, self.data = run, open_datasets(run.data)
        self._workflows = Workflows(run)
        self._should_accept = load_callable(run.rollout.should_accept) if run.rollout.should_accept else None
        tokenizer = load_tokenizer(model_folder, scratch)
        self._kit = Kit(tokenizer, Prompts(tokenizer, run.data, model_folder), run.data.chat_template_kwargs, host)
        self._rewards = RewardPool(run, len(self.data["train"]), tokenizer) if run.reward else None
        self._phases: dict[object, dict[str, Any]] = {}
        self._problems = self._ended = 0
        self._shown: set[str] = set()

    async def start(self) -> None:
        if self._rewards:
            await self._rewards.start()

    async def close(self) -> None:
        if self._rewards:
            self._rewards.close()
        await self._workflows.close()

    async def too_long(self, data: str, limit: int) -> list[int]:
        return await asyncio.to_thread(self._kit.prompts.too_long, self.data[data], limit)

    async def train_group(self, row: int, route: Router, key: str, lease: str) -> Group:
        """`key` tells this attempt's samples from those of every other at the row."""
        group = await self._group("train", row, self._run.rollout.group_size, self._run.sampling, route, key, lease)
        try:
            accepted = not group.episodes or await self._accepts(group.episodes)
        except Exception as error:
            problem = f"rollout.should_accept failed: {problem_of(error)}"
            self._show(self.data["train"].where(row), problem)
            return Group([], [*group.problems, problem])
        return group if accepted else Group([], group.problems, rejected=True)

    async def answers(self, data: str, row: int, route: Router) -> list[dict[str, Any]]:
        """A line for each of `eval.samples`."""
        count, line = self._run.eval.samples, {"row": row, "prompt": self._kit.prompts.prompt(self.data[data][row])}
        group = await self._group(data, row, count, self._run.eval_sampling, route, "eval")
        problems = group.problems + ["the workflow rejected it"] * count
        lines = [*map(_shown, group.episodes), *({"reward": None, "error": problem} for problem in problems)]
        return [line | each for each in lines[:count]]

    def doing(self) -> dict[str, Any]:
        groups = [each | {"seconds": time.monotonic() - each["since"]} for each in self._phases.values()]
        return {"progress": self._ended + self._kit.prompts.surveyed, "groups": groups}

    def dump_reward_stacks(self) -> None:
        if self._rewards:
            self._rewards.dump_stacks()

    async def _group(
        self, data: str, row: int, size: int, sampling: Sampling, route: Router, key: str, lease: str | None = None
    ) -> Group:
        run, keys = self._run, (f"{self._run.seed}/{key}/{row}/{number}" for number in range(size))
        engines = [EpisodeEngine(run, self._kit, route, sampling, each) for each in keys]
        phase: dict[str, Any] = {"lease": lease, "row": row, "phase": "generation", "since": time.monotonic()}
        self._phases[id(phase)] = phase
        began, started = time.time(), time.monotonic()

        def scoring() -> None:
            phase.update(phase="reward", since=time.monotonic())

        try:
            workflow = Timed(self._workflows, run.rollout.timeout, "rollout.timeout")
            group = await run_group(workflow, self._rewards, self.data[data][row], engines, scoring)
        finally:
            del self._phases[id(phase)]
        self._ended += 1
        scored = time.monotonic()
        played = phase["since"] if phase["phase"] == "reward" else scored
        generation = min(played - started, max(engine._seconds for engine in engines))  # an agent's calls may overlap
        group.times = began, generation, played - started - generation, scored - played
        for problem in group.problems:
            self._show(f"{self.data[data].where(row)}: an episode failed and is left out", problem)
        return group

    async def _accepts(self, episodes: list[Episode]) -> bool:
        if self._run.rejects_equal and len({episode.reward for episode in episodes}) < 2:
            return False
        if not self._should_accept:
            return True
        with Caller() as caller:
            verdict = await caller.within(
                self._run.rollout.reward_timeout, "rollout.reward_timeout", self._should_accept, episodes
            )
        if verdict is None:
            raise ConfigError("it should return True or False, not None")
        return bool(verdict)

    def _show(self, heading: str, problem: str) -> None:
        """The first few kinds of failure, and then ever fewer; the metrics count them all."""
        self._problems += 1
        new = problem not in self._shown and len(self._shown) < 10
        if new or (self._problems >= 128 and self._problems.bit_count() == 1):
            self._shown.add(problem)
            print(printable(f"{heading} ({self._problems} so far): {problem}"), file=sys.stderr)


def _shown(episode: Episode) -> dict[str, Any]:
    last = episode.samples[-1]
    line: dict[str, Any] = {"reward": episode.reward, "text": last.text, "stop_reason": last.stop_reason}
    line["metrics"] = episode.metrics
    line["tokens"] = sum(sum(sample.loss_mask) for sample in episode.samples)
    if episode._opening:  # an environment may have added to the row's prompt
        line["prompt"] = for_template(episode._opening, parts=False)[0]
    return line | ({"messages": for_template(episode.messages, parts=False)[0]} if episode.messages else {})
