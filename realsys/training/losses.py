"""The losses, per token: the decoupled PPO loss, the KL estimators, and the critic's."""

import torch
from torch import Tensor

from realsys import config


def decoupled_loss(
    current: Tensor,
    proximal: Tensor,
    behaviour: Tensor,
    advantage: Tensor,
    lengths: list[int],
    settings: config.TrainerConfig,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The clip holds the step near the proximal policy; a weight corrects for the older one that sampled.

    `lengths` are those of the samples. Also returns, by their metric's name, the tokens that were clipped or dropped.
    """
    change = current - proximal
    if settings.ratio == "sample":
        change = torch.cat([part.mean().expand_as(part) for part in change.split(lengths)])
    ratio, weight = change.exp(), (proximal - behaviour).exp()
    low, high = 1 - settings.clip, 1 + (settings.clip_high or settings.clip)
    surrogate = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(low, high))
    if settings.dual_clip:
        surrogate = torch.minimum(surrogate, settings.dual_clip * advantage.abs())
    kept = weight <= settings.importance_cap
    below, above = (ratio < low) & (advantage < 0), (ratio > high) & (advantage > 0)
    # The weight is selected before it multiplies: 0 times an overflowed one would be NaN, in the gradient too.
    return torch.where(kept, weight, 0.0) * surrogate, {
        "sampling/dropped_ratio": ~kept,
        "clip_ratio/low_mean": below,
        "clip_ratio/high_mean": above,
        "clip_ratio/region_mean": below | above,
    }


def kl_estimate(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference
    if estimator == "k3":
        return (-difference).expm1() + difference
    k2 = difference.square() / 2
    # k1's own gradient has a mean of 0, so it would not regularise. It takes k2's, whose mean is the KL's gradient.
    return k2 if estimator == "k2" else difference.detach() + (k2 - k2.detach())


def value_loss(values: Tensor, before: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Also returns the tokens at which the clip decides."""
    free = (values - returns).square()
    held = (values.clamp(before - clip, before + clip) - returns).square()
    return torch.maximum(free, held) / 2, held > free
