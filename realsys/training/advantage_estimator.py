"""Giving each token of a batch its advantage, as the settings say."""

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
        self._settings, self._budget, self._process_group = settings, max_new_tokens, process_group
        self._stretch = settings.overlong_stretch(max_new_tokens)
        self._own = UserAdvantage(settings.advantage) if ":" in settings.advantage else None

    def by_group(self, groups: list[list[Episode]]) -> tuple[list[list[ScoredEpisode]], dict[str, float]]:
        """Their items have their advantages, unless a critic is to give them."""
        rewards, metrics = [[each.reward or 0.0 for each in group] for group in groups], {}
        if self._stretch:
            costs = [[advantages.overlong_penalty(e, self._budget, self._stretch) for e in group] for group in groups]
            rewards = [[a - b for a, b in zip(*pair, strict=True)] for pair in zip(rewards, costs, strict=True)]
            metrics["overlong_penalty"] = advantages.moments(
                [cost for group in costs for cost in group], self._process_group
            )[1]
        rewards = [without_rounding(group) for group in rewards]
        scored = [list(map(_rollout, *pair)) for pair in zip(groups, rewards, strict=True)]
        if self._settings.critic:
            return scored, metrics
        if self._own:
            found = list(map(self._own, rewards, groups))
        else:
            found = list(map(advantages.BY_GROUP[self._settings.advantage], rewards))
        if self._settings.normalize_advantages:
            found = advantages.normalised(found, self._process_group)
        for group, values in zip(scored, found, strict=True):
            for rollout, advantage in zip(group, values, strict=True):
                for item in rollout.items:
                    item.advantages = [advantage] * item.length
        return scored, metrics

    def by_critic(self, rollouts: list[ScoredEpisode]) -> dict[str, float]:
        """Once the items have their values. GAE runs through an episode, from each of its samples into the next."""
        critic, items = self._settings.critic, [item for rollout in rollouts for item in rollout.items]
        assert critic
        for rollout in (each for each in rollouts if each.items):
            rewards = [reward for item in rollout.items for reward in item.rewards or [0.0] * item.length]
            rewards[-1] += rollout.reward
            values = [value for item in rollout.items for value in item.values]
            found = iter(advantages.gae(rewards, values, critic.gamma, critic.lam))
            for item in rollout.items:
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


def _rollout(episode: Episode, reward: float) -> ScoredEpisode:
    items = [Item(sample) for sample in episode.samples if any(sample.loss_mask)]
    tokens = sum(item.length for item in items)
    for item in items:
        item.shares = [1 / tokens] * item.length
    return ScoredEpisode(items, reward)
