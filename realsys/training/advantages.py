"""From rewards to advantages: by comparison within a group, or by GAE against a critic."""

import itertools
import math
import statistics
from collections.abc import Callable

from realsys.distributed import ProcessGroup
from realsys.rollout.episode import Episode

EPSILON = 1e-4


def centred(rewards: list[float]) -> list[float]:
    if len(set(rewards)) < 2:  # exactly 0, whatever the mean rounds to
        return [0.0] * len(rewards)
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardised(rewards: list[float]) -> list[float]:
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [each / (spread + EPSILON) for each in centred(rewards)]


def leave_one_out(rewards: list[float]) -> list[float]:
    return [each * len(rewards) / max(1, len(rewards) - 1) for each in centred(rewards)]


BY_GROUP: dict[str, Callable[[list[float]], list[float]]] = {
    "grpo": standardised,
    "dr_grpo": centred,
    "rloo": leave_one_out,
}


def normalised(parts: list[list[float]], process_group: ProcessGroup) -> list[list[float]]:
    """To a mean of 0 and a spread of 1 over all the parts of all ranks together."""
    count, mean, squares = moments([value for part in parts for value in part], process_group)
    # Centred groups have a mean of 0 but for rounding, which would cost those without a signal a pass.
    mean, spread = round(mean, 12), math.sqrt(squares / max(1, count - 1))
    return [[(value - mean) / (spread + EPSILON) for value in part] for part in parts]


def moments(values: list[float], process_group: ProcessGroup) -> tuple[int, float, float]:
    """Over all ranks: the count, the mean, and the sum of squared deviations."""
    counts, sums = zip(*process_group.all_gather([len(values), math.fsum(values)]), strict=True)
    mean = math.fsum(sums) / max(1, sum(counts))
    return sum(counts), mean, sum(process_group.all_gather(sum((value - mean) ** 2 for value in values)))


def gae(rewards: list[float], values: list[float], gamma: float, lam: float) -> list[float]:
    """Over one episode's sampled tokens. Nothing follows the last, even if it was cut off: the episode is scored."""
    advantages, advantage, following = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * following - value + gamma * lam * advantage
        advantages.append(advantage)
        following = value
    return advantages[::-1]


def overlong_penalty(episode: Episode, budget: int, stretch: int) -> float:
    """It grows to 1 over the budget's last `stretch` tokens. Each turn has that budget, so the longest counts."""
    turns = (run for sample in episode.samples for sampled, run in itertools.groupby(sample.loss_mask) if sampled)
    longest = max((len(list(turn)) for turn in turns), default=0)
    return min(1.0, max(0.0, (longest - budget + stretch) / stretch))
