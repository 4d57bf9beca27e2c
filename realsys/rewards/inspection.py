"""What a config's rewards are called, and what they take. Finding the latter imports them in a separate process."""

import collections

from realsys.config import RewardConfig
from realsys.data.checks import Needs
from realsys.rewards.process import RewardSpecs, inspect_rewards


def reward_specs(rewards: list[RewardConfig]) -> RewardSpecs:
    """The arguments of `load_reward`, with the name that each reward has in the metrics."""
    seen: collections.Counter[str] = collections.Counter()
    settings = []
    for reward in rewards:
        seen[name := reward.name or reward.path.rpartition(":")[2]] += 1
        name = name if seen[name] == 1 else f"{name}_{seen[name]}"
        settings.append({"path": reward.path, "name": name, "form": reward.form, "args": reward.args})
    return settings


def needed_columns(rewards: list[RewardConfig], has_models: bool = False) -> Needs:
    """Import the rewards, in a process that ends at once. Returns the columns that they require.

    In a run that has named models, a parameter called `models` gets those, and is no column.
    """
    settings = reward_specs(rewards)
    found = zip(settings, inspect_rewards(settings) if rewards else [], strict=True)
    needs = [(f"the reward {reward['name']}", columns) for reward, each in found for columns in each["needs"]]
    return [(who, columns) for who, columns in needs if not (has_models and columns == ["models"])]


def take_models(rewards: list[RewardConfig]) -> bool:
    """Whether any of the rewards names `models`, as a parameter or as a key of its `**kwargs`."""
    return bool(rewards) and any(each["models"] for each in inspect_rewards(reward_specs(rewards)))
