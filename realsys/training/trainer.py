"""One step of GRPO on a batch of groups."""

import collections
import math
from collections.abc import Generator

import torch
from torch import Tensor

from realsys.rollout.episode import Episode
from realsys.runs import config
from realsys.training.objective import decoupled_loss, group_advantages
from realsys.training.packing import Item, Pack, masked
from realsys.training.policy import Policy

_MEANS = (
    "entropy",
    "sampling/sampling_logp_difference/mean",
    "sampling/dropped_ratio",
    "clip_ratio/low_mean",
    "clip_ratio/high_mean",
)


class Trainer:
    def __init__(self, policy: Policy, settings: config.Trainer, temperature: float) -> None:
        self.policy, self._settings, self._temperature = policy, settings, temperature
        self.passes = 0
        self.midway = False  # whether the weights hold part of a step
        self._parameters = list(policy.master.parameters())
        self.optimizer = torch.optim.AdamW(
            self._parameters, settings.lr, weight_decay=settings.weight_decay, fused=True
        )

    def step(self, groups: list[list[Episode]]) -> Generator[None, None, dict[str, float]]:
        """Yields after each micro-batch, and returns the metrics."""
        count = min(self._settings.minibatches, len(groups))
        minibatches = [self._prepare(groups[index::count]) for index in range(count)]
        # The first minibatch meets the weights as they were before the step; the others are scored with them now.
        proximal: dict[Pack, Tensor] = {}
        for batch in (batch for batches, _ in minibatches[1:] for batch in batches):
            with torch.no_grad():
                proximal[batch] = self.policy.logprobs(batch, self._temperature)[0]
            self.passes += 1
            yield
        sums: dict[str, float] = collections.defaultdict(float)
        norms = []
        for batches, tokens in minibatches:
            self.optimizer.zero_grad(set_to_none=False)
            for batch in batches:
                for name, value in self._backward(batch, proximal.get(batch), tokens).items():
                    sums[name] += value
                self.passes += 1
                yield
            self.midway = True
            norms.append(self._update())
        self.midway = False
        finite = [norm for norm in norms if math.isfinite(norm)]
        metrics = {name: sums[name] / max(1, sums["tokens"]) for name in _MEANS}
        return metrics | {
            "clip_ratio/region_mean": metrics["clip_ratio/low_mean"] + metrics["clip_ratio/high_mean"],
            "loss": sums["loss"] / count,
            "grad_norm": sum(finite) / len(finite) if finite else math.nan,
            "skipped_updates": count - len(finite),
            "learning_rate": self._settings.lr,
        }

    def _prepare(self, groups: list[list[Episode]]) -> tuple[list[Pack], int]:
        """A minibatch's micro-batches, and its count of tokens. Samples with no advantage count, but need no pass."""
        items = [
            Item(sample, advantage)
            for group in groups
            for episode, advantage in zip(group, group_advantages([each.reward or 0.0 for each in group]), strict=True)
            for sample in episode.samples
            if any(sample.loss_mask)
        ]
        passed = [item for item in items if item.advantage] or items[:1]  # one is enough for the metrics
        tokens = sum(sum(item.sample.loss_mask) for item in items)
        return self.policy.micro_batches(passed, self._settings.micro_batch_tokens), tokens

    def _backward(self, batch: Pack, proximal: Tensor | None, tokens: int) -> dict[str, float]:
        current, entropy = self.policy.logprobs(batch, self._temperature)
        proximal = current.detach() if proximal is None else proximal
        given = [(value, item.advantage) for item in batch.items for value in masked(item.sample.logprobs, item.sample)]
        behaviour, advantage = torch.tensor(given, device=current.device).T
        anchor = proximal if self._settings.decoupled else behaviour
        each = decoupled_loss(current, anchor, behaviour, advantage, self._settings.clip, self._settings.importance_cap)
        loss = each.loss.sum() / tokens
        loss.backward()
        values = (entropy, (proximal - behaviour).abs(), each.dropped, each.clipped_low, each.clipped_high)
        sums = {name: float(value.sum()) for name, value in zip(_MEANS, values, strict=True)}
        return sums | {"loss": loss.item(), "tokens": len(given)}

    def _update(self) -> float:
        """Returns the gradient's norm. One that is not finite changes nothing."""
        norm = float(torch.nn.utils.clip_grad_norm_(self._parameters, self._settings.max_grad_norm, foreach=True))
        if math.isfinite(norm):
            self.optimizer.step()
            self.policy.refresh()
        return norm
