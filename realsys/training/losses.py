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
    """PPO's clip against the proximal policy, times an importance weight for the older behaviour policy.

    `lengths` are the samples' token counts. Also returns masks of the clipped and dropped tokens, by metric name.
    """
    log_ratio = current - proximal
    if settings.ratio == "sample":
        log_ratio = torch.cat([part.mean().expand_as(part) for part in log_ratio.split(lengths)])
    ratio, weight = log_ratio.exp(), (proximal - behaviour).exp()
    low, high = 1 - settings.clip, 1 + (settings.clip_high or settings.clip)
    surrogate = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(low, high))
    if settings.dual_clip:
        surrogate = torch.minimum(surrogate, settings.dual_clip * advantage.abs())
    kept = weight <= settings.importance_cap
    below, above = (ratio < low) & (advantage < 0), (ratio > high) & (advantage > 0)
    # Mask the weight before multiplying: 0 times an infinite weight would make the loss and its gradient NaN.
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


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """PPO's clipped value loss. Also returns a mask of the tokens at which the clipped term is the larger."""
    unclipped = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return torch.maximum(unclipped, clipped) / 2, clipped > unclipped
