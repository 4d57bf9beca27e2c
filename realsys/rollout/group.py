"""Running and scoring the episodes of one row."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import dataclass

from realsys.clients.builtin import BuiltinClient, Router
from realsys.clients.messages import LLMRequest, LLMResponse
from realsys.control.errors import describe, explain
from realsys.dispatch.dispatcher import Report
from realsys.rollout.dataset import Row
from realsys.rollout.episode import Engine, Episode, Workflow
from realsys.rollout.rewards import RewardPool
from realsys.runs.config import Sampling


@dataclass
class EpisodeEngine:
    """What one episode generates through. Its seeds follow from `key`, so a run's samples don't depend on timing."""

    client: BuiltinClient
    route: Router
    gconfig: Sampling
    key: str
    turns: int = 0

    async def agenerate(self, request: LLMRequest) -> LLMResponse:
        self.turns += 1
        seed = int.from_bytes(hashlib.blake2b(f"{self.key}/{self.turns}".encode(), digest_size=7).digest())
        return await self.client.generate(request, seed, self.route)


@dataclass
class Group:
    episodes: list[Episode]  # those with a reward
    problems: list[str]  # one for each that failed

    def report(self) -> Report:
        samples = [sample for episode in self.episodes for sample in episode.samples]
        versions = (v for each in samples for v, sampled in zip(each.versions, each.loss_mask, strict=True) if sampled)
        return {
            "outcome": "finished" if self.episodes else "failed" if self.problems else "rejected",
            "oldest": min(versions, default=None),
            "failed_episodes": len(self.problems),
            "error": self.problems[-1] if self.problems else None,
        }


async def run_group(
    workflow: Workflow,
    rewards: RewardPool,
    row: Row,
    engines: list[Engine],
    on_scoring: Callable[[], None] = lambda: None,
) -> Group:
    """An episode for each engine. One that fails is left out: a failure is never a score."""
    results = await asyncio.gather(*(workflow.arun_episode(engine, row) for engine in engines), return_exceptions=True)
    problems = [explain(*describe(result)) for result in results if isinstance(result, BaseException)]
    episodes = [result for result in results if isinstance(result, Episode)]
    if unscored := [episode for episode in episodes if episode.reward is None]:
        on_scoring()
        problems += await rewards.score(row, unscored)
    return Group([episode for episode in episodes if episode.reward is not None], problems)
