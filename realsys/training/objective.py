"""GRPO's advantages, and the decoupled PPO loss."""

import statistics
from typing import NamedTuple

import torch
from torch import Tensor

EPSILON = 1e-4


def group_advantages(rewards: list[float]) -> list[float]:
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = statistics.fmean(rewards), statistics.stdev(rewards)
    return [(reward - mean) / (spread + EPSILON) for reward in rewards]


class TokenLosses(NamedTuple):
    loss: Tensor
    clipped_low: Tensor
    clipped_high: Tensor
    dropped: Tensor


def decoupled_loss(
    current: Tensor, proximal: Tensor, behaviour: Tensor, advantage: Tensor, clip: float, cap: float
) -> TokenLosses:
    """Per token. The clip holds the step near the proximal policy; a weight corrects for the older one that sampled."""
    ratio, weight = (current - proximal).exp(), (proximal - behaviour).exp()
    kept = weight <= cap
    surrogate = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - clip, 1 + clip))
    # The weight is selected before it multiplies: 0 times an overflowed one would be NaN, in the gradient too.
    loss = torch.where(kept, weight, 0.0) * surrogate
    return TokenLosses(loss, (ratio < 1 - clip) & (advantage < 0), (ratio > 1 + clip) & (advantage > 0), ~kept)
