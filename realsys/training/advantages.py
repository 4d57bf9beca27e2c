"""From rewards to advantages: by comparison within a group, or by GAE against a critic."""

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
    std = statistics.stdev(rewards) if len(rewards) > 1 else 0.0
    return [each / (std + EPSILON) for each in centred(rewards)]


def leave_one_out(rewards: list[float]) -> list[float]:
    return [each * len(rewards) / max(1, len(rewards) - 1) for each in centred(rewards)]


BY_GROUP: dict[str, Callable[[list[float]], list[float]]] = {
    "grpo": standardised,
    "dr_grpo": centred,
    "rloo": leave_one_out,
}


def normalised(parts: list[list[float]], process_group: ProcessGroup) -> list[list[float]]:
    """Normalise to mean 0 and standard deviation 1, over all the values of all ranks."""
    count, mean, squares = moments([value for part in parts for value in part], process_group)
    # Centred groups have a mean of 0, up to rounding error. Round that error away: zero advantages must stay
    # exactly 0, so that their samples need no forward pass.
    mean, std = round(mean, 12), math.sqrt(squares / max(1, count - 1))
    return [[(value - mean) / (std + EPSILON) for value in part] for part in parts]


def moments(values: list[float], process_group: ProcessGroup) -> tuple[int, float, float]:
    """Over all ranks: the count, the mean, and the sum of squared deviations."""
    counts, sums = zip(*process_group.all_gather([len(values), math.fsum(values)]), strict=True)
    mean = math.fsum(sums) / max(1, sum(counts))
    return sum(counts), mean, sum(process_group.all_gather(sum((value - mean) ** 2 for value in values)))


def gae(rewards: list[float], values: list[float], gamma: float, lam: float) -> list[float]:
    """GAE over an episode's sampled tokens. A truncated episode is not bootstrapped, since it has a reward too."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        advantage = reward + gamma * next_value - value + gamma * lam * advantage
        advantages.append(advantage)
        next_value = value
    return advantages[::-1]


def overlong_penalty(episode: Episode, budget: int, stretch: int) -> float:
    """DAPO's penalty: it rises from 0 to 1 over the last `stretch` tokens of `budget`, in the longest turn."""
    longest = max((length for sample in episode.samples for length in sample.turn_lengths), default=0)
    return min(1.0, max(0.0, (longest - budget + stretch) / stretch)) if stretch else 0.0
