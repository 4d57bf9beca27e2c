"""The losses, per token: the policy's, the KL estimators, and the critic's."""

import torch
from torch import Tensor

from realsys import config
from realsys.config.training import ImportanceConfig


def policy_loss(
    current: Tensor,
    proximal: Tensor,
    behaviour: Tensor,
    advantage: Tensor,
    lengths: list[int],
    settings: config.TrainerConfig,
) -> tuple[Tensor, dict[str, Tensor]]:
    """A clipped term against the proximal policy, times an importance weight for the older behaviour policy.

    `lengths` are the samples' token counts. Also returns masks of the clipped and dropped tokens, by metric name.
    """
    if settings.is_supervised:
        return -advantage * current, {}
    ratio = _pooled(current - proximal, lengths, "geometric" if settings.ratio == "sample" else "token").exp()
    low, high = 1 - settings.clip, 1 + (settings.clip_high or settings.clip)
    if settings.algorithm == "cispo":  # the clip only bounds a factor, so every token keeps its gradient
        surrogate = -ratio.detach().clamp(low, high) * advantage * current
        below, above = (ratio < low) & (advantage != 0), (ratio > high) & (advantage != 0)
    else:
        surrogate = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(low, high))
        below, above = (ratio < low) & (advantage < 0), (ratio > high) & (advantage > 0)
    if settings.dual_clip:
        surrogate = torch.minimum(surrogate, settings.dual_clip * advantage.abs())
    weight, metrics = _importance_weight(proximal - behaviour, lengths, settings.importance)
    clipped = {"clip_ratio/low_mean": below, "clip_ratio/high_mean": above, "clip_ratio/region_mean": below | above}
    return weight * surrogate, metrics | clipped


def _importance_weight(
    log_ratio: Tensor, lengths: list[int], settings: ImportanceConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    weight = _pooled(log_ratio, lengths, settings.level).exp()
    inside = (weight >= settings.low) & (weight <= settings.high)
    if settings.mode == "truncate":
        return weight.clamp(settings.low, settings.high), {"sampling/truncated_ratio": ~inside}
    # Select, and don't multiply: 0 times an infinite weight would make the loss and its gradient NaN.
    return torch.where(inside, weight, 0.0), {"sampling/dropped_ratio": ~inside}


def _pooled(log_ratio: Tensor, lengths: list[int], level: str) -> Tensor:
    """At the levels `sequence` and `geometric`, each token gets its sample's sum or mean."""
    if level == "token":
        return log_ratio
    pool = torch.sum if level == "sequence" else torch.mean
    return torch.cat([pool(part).expand_as(part) for part in log_ratio.split(lengths)])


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
