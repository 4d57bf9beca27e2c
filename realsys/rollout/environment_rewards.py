"""Rewards that take TRL's `environments`. They run in the rollout worker, since environments are live objects."""

import asyncio
from typing import Any

from realsys.models.named import NamedModels
from realsys.rewards.adapters import RewardAdapter, RewardInput
from realsys.rewards.loader import load_reward
from realsys.rewards.process import RewardSpecs
from realsys.rollout.user_code import Caller, TooSlow
from realsys.timeouts import PausableClock


class EnvironmentRewards:
    def __init__(self, settings: RewardSpecs, timeout: float, models: NamedModels) -> None:
        self._settings, self._timeout, self._models = settings, timeout, models
        self._loaded: dict[int, RewardAdapter] = {}
        self._loading = asyncio.Lock()

    async def score(self, environments: list[Any], rewards: list[int], group: bytes) -> list[list[dict[str, Any]]]:
        """Each reward's outcome for each answer, as a reward process gives them."""
        outcomes, clock = [], PausableClock()
        with Caller() as caller:
            for index in rewards:
                reward = await self._load(index)
                task = RewardInput.unpacked(group, self._models.reporting_to(clock.on_wait))
                task.environments = list(environments)
                (call,) = reward.calls(task)
                try:
                    async with clock.timeout(self._timeout) as limit:
                        result = await caller.call(call)
                    found = reward.outcomes(task, [result])
                except Exception as error:
                    too_slow = TooSlow(f"{reward.name} took over {self._timeout:g} s (rollout.reward_timeout)")
                    found = reward.outcomes(task, [too_slow if limit.expired() else error])
                outcomes.append([vars(each) for each in found])
        return outcomes

    async def _load(self, index: int) -> RewardAdapter:
        async with self._loading:
            if index not in self._loaded:
                self._loaded[index] = await asyncio.to_thread(load_reward, **self._settings[index])
        return self._loaded[index]
