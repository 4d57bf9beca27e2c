"""Computes each token's advantage, with the estimator that the config names."""

import itertools
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from realsys import config
from realsys.distributed import ProcessGroup
from realsys.errors import ConfigError
from realsys.rewards.rounding import without_rounding
from realsys.rollout.episode import Episode, as_json
from realsys.training import advantages
from realsys.training.accumulator import MetricAccumulator
from realsys.training.packing import Item
from realsys.training.user_functions import UserAdvantage


@dataclass
class ScoredEpisode:
    """An episode in a step: its samples that have a loss, and its reward after any penalty."""

    items: list[Item]
    reward: float
    penalty: float
    budget: int  # its source's `max_new_tokens`
    origin: list[int]  # the rank that fetched it, the index of its group there, and its own index in the group


class AdvantageEstimator:
    def __init__(
        self, settings: config.TrainerConfig, sources: Mapping[str, config.Sampling], process_group: ProcessGroup
    ) -> None:
        self._settings, self._sources, self._process_group = settings, sources, process_group
        own = settings.own_functions.get("advantage")
        self.user_advantage = UserAdvantage(own) if own else None

    def prepare(self, groups: list[list[Episode]], extras: Collection[str]) -> list[list[ScoredEpisode]]:
        """The step's form of each episode, still without advantages. Its items get the fields named in `extras`."""
        scored = [
            [self._scored(each, [self._process_group.rank, at, index], extras) for index, each in enumerate(group)]
            for at, group in enumerate(groups)
        ]
        for group in scored:
            for episode, reward in zip(group, without_rounding([each.reward for each in group]), strict=True):
                episode.reward = reward
        return scored

    def _scored(self, episode: Episode, origin: list[int], extras: Collection[str]) -> ScoredEpisode:
        sampling, settings = self._sources[episode.source], self._settings
        if missing := [name for name in extras if getattr(episode, name) is None]:
            raise ConfigError(f"your advantage or loss takes `{missing[0]}`, which these episodes were saved without")
        given = {name: as_json(getattr(episode, name)) for name in extras}
        temperature, items, turns = 1.0 if settings.is_supervised else sampling.temperature, [], 0
        for sample in (each for each in episode.samples if any(each.loss_mask)):
            if settings.distill and "teacher_logprobs" not in sample.per_token:
                raise ConfigError("trainer.distill needs per_token['teacher_logprobs'], and a sample has none")
            items.append(Item(sample, temperature=temperature, first_turn=turns, extras=given))
            turns += len(sample.turn_lengths)
        tokens, budget = sum(item.length for item in items), sampling.max_new_tokens
        for item in items:
            item.shares = [1 / tokens] * item.length
        penalty = advantages.overlong_penalty(episode, budget, settings.overlong_buffer(budget))
        return ScoredEpisode(items, (episode.reward or 0.0) - penalty, penalty, budget, origin)

    def by_group(
        self, groups: list[list[Episode]], scored: list[list[ScoredEpisode]], accumulator: MetricAccumulator
    ) -> dict[str, float]:
        """Set each item's advantages from its group's rewards. With a critic, `by_critic` sets them later instead."""
        settings, episodes, metrics = self._settings, list(itertools.chain(*scored)), {}
        if settings.penalises_length:
            metrics["overlong_penalty"] = advantages.moments([e.penalty for e in episodes], self._process_group)[1]
        if settings.critic:
            return metrics
        # For each episode: one number, or a list with one for each token.
        found = [value for pair in zip(groups, scored, strict=True) for value in self._of_group(*pair, accumulator)]
        if settings.normalize_advantages:
            if any(self._process_group.all_gather(any(isinstance(value, list) for value in found))):
                found = advantages.normalised(list(map(_for_each_token, found, episodes)), self._process_group)
            else:
                (found,) = advantages.normalised([found], self._process_group)
        for original, episode, value in zip(itertools.chain(*groups), episodes, found, strict=True):
            original.advantage = statistics.fmean(value or [0.0]) if isinstance(value, list) else value
            values = iter(_for_each_token(value, episode))
            for item in episode.items:
                item.advantages = list(itertools.islice(values, item.length))
        return metrics

    def _of_group(self, group: list[Episode], scored: list[ScoredEpisode], accumulator: MetricAccumulator) -> list[Any]:
        rewards = [episode.reward for episode in scored]
        if self.user_advantage:
            given = [None if each.reward is None else reward for each, reward in zip(group, rewards, strict=True)]
            return self.user_advantage(given, group, [episode.items for episode in scored], accumulator)
        if self._settings.advantage == "none":  # a demonstration is to be imitated; a teacher's term is added later
            return [float(self._settings.is_supervised)] * len(group)
        return advantages.BY_GROUP[str(self._settings.advantage)](rewards)

    def by_critic(self, episodes: list[ScoredEpisode]) -> dict[str, float]:
        """GAE, once the items have their values. It runs across all the samples of an episode, as one trajectory."""
        critic, items = self._settings.critic, [item for episode in episodes for item in episode.items]
        assert critic
        for episode in (each for each in episodes if each.items):
            rewards = [reward for item in episode.items for reward in item.rewards or [0.0] * item.length]
            rewards[-1] += episode.reward
            values = [value for item in episode.items for value in item.values]
            found = iter(advantages.gae(rewards, values, critic.gamma, critic.lam))
            for item in episode.items:
                item.advantages = [next(found) for _ in item.values]
                item.returns = [a + value for a, value in zip(item.advantages, item.values, strict=True)]
        count, error, errors = advantages.moments(
            [value for item in items for value in item.advantages], self._process_group
        )
        _, mean, returns = advantages.moments([value for item in items for value in item.returns], self._process_group)
        if self._settings.normalize_advantages:
            scaled = advantages.normalised([item.advantages for item in items], self._process_group)
            for item, values in zip(items, scaled, strict=True):
                item.advantages = values
        explained = 1 - errors / (returns + 1e-8 * count) if count else 0.0
        return {"critic/value": mean - error, "critic/explained_variance": explained}

    def send_back(self, trained: list[ScoredEpisode], groups: list[list[Episode]]) -> None:
        """Set `Episode.advantage` on the rank that fetched each episode, where the rank that trained it found that."""
        outgoing = [list[Any]() for _ in range(self._process_group.size)]
        for episode in (each for each in trained if each.items):
            rank, *place = episode.origin
            outgoing[rank].append([*place, statistics.fmean(a for item in episode.items for a in item.advantages)])
        for group, index, advantage in itertools.chain(*self._process_group.all_to_all(outgoing)):
            groups[group][index].advantage = advantage


def _for_each_token(value: float | list[float], episode: ScoredEpisode) -> list[float]:
    return value if isinstance(value, list) else [value] * sum(item.length for item in episode.items)
