"""Computes each token's advantage, with the estimator that the config names."""

from dataclasses import dataclass

from realsys import config
from realsys.distributed import ProcessGroup
from realsys.rewards.rounding import without_rounding
from realsys.rollout.episode import Episode
from realsys.training import advantages
from realsys.training.packing import Item
from realsys.training.user_functions import UserAdvantage


@dataclass
class ScoredEpisode:
    """An episode in a step: its samples that have a loss, and its reward after any penalty."""

    items: list[Item]
    reward: float


class AdvantageEstimator:
    def __init__(self, settings: config.TrainerConfig, max_new_tokens: int, process_group: ProcessGroup) -> None:
        self._settings, self._max_new_tokens, self._process_group = settings, max_new_tokens, process_group
        self._stretch = settings.overlong_buffer(max_new_tokens)
        self._user_advantage = UserAdvantage(settings.advantage) if ":" in settings.advantage else None

    def by_group(self, groups: list[list[Episode]]) -> tuple[list[list[ScoredEpisode]], dict[str, float]]:
        """Set each item's advantages from its group's rewards. With a critic, `by_critic` sets them later instead."""
        rewards, metrics = [[each.reward or 0.0 for each in group] for group in groups], {}
        if self._stretch:
            penalties = [
                [advantages.overlong_penalty(e, self._max_new_tokens, self._stretch) for e in group] for group in groups
            ]
            rewards = [[a - b for a, b in zip(*pair, strict=True)] for pair in zip(rewards, penalties, strict=True)]
            metrics["overlong_penalty"] = advantages.moments(
                [penalty for group in penalties for penalty in group], self._process_group
            )[1]
        rewards = [without_rounding(group) for group in rewards]
        scored = [list(map(_scored_episode, *pair)) for pair in zip(groups, rewards, strict=True)]
        if self._settings.critic:
            return scored, metrics
        if self._user_advantage:
            found = list(map(self._user_advantage, rewards, groups))
        else:
            found = list(map(advantages.BY_GROUP[self._settings.advantage], rewards))
        if self._settings.normalize_advantages:
            found = advantages.normalised(found, self._process_group)
        for group, values in zip(scored, found, strict=True):
            for episode, advantage in zip(group, values, strict=True):
                for item in episode.items:
                    item.advantages = [advantage] * item.length
        return scored, metrics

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
        return {"critic/value": mean - error, "critic/explained_variance": 1 - errors / (returns + 1e-8 * count)}


def _scored_episode(episode: Episode, reward: float) -> ScoredEpisode:
    items = [Item(sample) for sample in episode.samples if any(sample.loss_mask)]
    tokens = sum(item.length for item in items)
    for item in items:
        item.shares = [1 / tokens] * item.length
    return ScoredEpisode(items, reward)
