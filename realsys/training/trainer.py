"""One step on a batch of groups: advantages, the passes without a gradient, and an update for each minibatch."""

import collections
import math
import statistics
from collections.abc import Generator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from realsys.rollout.episode import Episode
from realsys.runs import config
from realsys.training import advantages
from realsys.training.critic import Critic
from realsys.training.objective import decoupled_loss, kl_estimate, value_loss
from realsys.training.optimizer import Optimizer
from realsys.training.own import OwnAdvantage, OwnLoss
from realsys.training.packing import Item, Pack
from realsys.training.policy import Policy, Reference


@dataclass
class _Rollout:
    """An episode, as the step sees it."""

    items: list[Item]
    reward: float


@dataclass
class _Minibatch:
    """The counts include samples that need no pass."""

    batches: list[Pack]
    tokens: int
    episodes: int


class _Tally:
    """Means per token. The sums stay on the device until the step's end."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._counts = collections.Counter[str]()

    def add(self, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self._sums[name].append(value.detach().sum())
            self._counts[name] += value.numel()

    def total(self, name: str) -> float:
        return sum(torch.stack(self._sums[name]).tolist())

    def means(self) -> dict[str, float]:
        return {name: self.total(name) / count for name, count in self._counts.items()}


class Trainer:
    def __init__(
        self,
        policy: Policy,
        settings: config.Trainer,
        temperature: float,
        max_new_tokens: int = config.Sampling.model_fields["max_new_tokens"].default,
    ) -> None:
        self.policy, self._settings, self._temperature, self._budget = policy, settings, temperature, max_new_tokens
        self.passes = 0
        self.midway = False  # whether the weights hold part of a step
        self._stretch = settings.overlong_stretch(max_new_tokens)
        self._own_advantage = OwnAdvantage(settings.advantage) if ":" in settings.advantage else None
        self._own_loss = OwnLoss(settings.loss) if settings.loss else None
        self._reference = Reference(policy) if settings.kl_coef else None
        self._estimator = settings.kl_estimator or ("k1" if settings.critic else "k3")
        self.optimizer = Optimizer(policy, settings.lr, settings)
        self.critic = self.critic_optimizer = None
        if settings.critic:
            self.critic = Critic(policy, settings)
            self.critic_optimizer = Optimizer(self.critic, settings.critic.lr, settings)

    def step(self, groups: list[list[Episode]], lr_scale: float = 1.0) -> Generator[None, None, dict[str, float]]:
        """Yields after each micro-batch, and returns the metrics."""
        count, tally = min(self._settings.minibatches, len(groups)), _Tally()
        scored, metrics = self._score(groups)
        minibatches = []
        for index in range(count):
            minibatches.append((yield from self._prepare([each for group in scored[index::count] for each in group])))
        for index, minibatch in enumerate(minibatches):
            for batch in minibatch.batches:
                yield from self._survey(batch, index == 0, tally)
        if self._settings.critic:
            metrics |= self._estimate([each for group in scored for each in group], self._settings.critic)
        optimizers = {"grad_norm": self.optimizer, "critic/grad_norm": self.critic_optimizer}
        norms = collections.defaultdict(list)
        for minibatch in minibatches:
            for optimizer in filter(None, optimizers.values()):
                optimizer.zero_grad()
            for batch in minibatch.batches:
                self._backward(batch, minibatch, tally)
                yield self._count_pass()
                if self.critic:
                    self._critic_backward(batch, minibatch, tally)
                    yield self._count_pass()
            self.midway = True
            for name, optimizer in optimizers.items():
                if optimizer:
                    norms[name].append(optimizer.update(lr_scale))
        self.midway = False
        metrics |= tally.means() | {"loss": tally.total("loss") / count, "skipped_updates": 0}
        for name, found in norms.items():
            finite = [norm for norm in found if math.isfinite(norm)]
            metrics[name] = sum(finite) / len(finite) if finite else math.nan
            metrics["skipped_updates"] += count - len(finite)
        return metrics | {"learning_rate": self._settings.lr * lr_scale}

    def _score(self, groups: list[list[Episode]]) -> tuple[list[list[_Rollout]], dict[str, float]]:
        """Each episode's reward and samples. Unless a critic is to give the advantages, the samples have theirs."""
        rewards, metrics = [[each.reward or 0.0 for each in group] for group in groups], {}
        if self._stretch:
            costs = [[advantages.overlong_penalty(e, self._budget, self._stretch) for e in group] for group in groups]
            rewards = [[a - b for a, b in zip(*pair, strict=True)] for pair in zip(rewards, costs, strict=True)]
            metrics["overlong_penalty"] = statistics.fmean(cost for group in costs for cost in group)
        scored = [list(map(_rollout, *pair)) for pair in zip(groups, rewards, strict=True)]
        if self.critic:
            return scored, metrics
        if self._own_advantage:
            found = list(map(self._own_advantage, rewards, groups))
        else:
            found = list(map(advantages.BY_GROUP[self._settings.advantage], rewards))
        if self._settings.normalize_advantages:
            found = advantages.normalised(found)
        for group, values in zip(scored, found, strict=True):
            for rollout, advantage in zip(group, values, strict=True):
                for item in rollout.items:
                    item.advantages = [advantage] * item.length
        return scored, metrics

    def _prepare(self, rollouts: list[_Rollout]) -> Generator[None, None, _Minibatch]:
        """Samples with no advantage need no pass, unless the loss has a term that does without one."""
        settings = self._settings
        passed = items = [item for rollout in rollouts for item in rollout.items]
        if not (self.critic or settings.kl_coef or settings.entropy_coef or settings.loss):
            passed = [item for item in items if item.advantages[0]] or items[:1]  # one is enough for the metrics
        for _ in self.policy.look(passed):
            yield self._count_pass()
        batches = self.policy.micro_batches(passed, settings.micro_batch_tokens)
        return _Minibatch(batches, sum(item.length for item in items), len(rollouts))

    def _survey(self, batch: Pack, first: bool, tally: _Tally) -> Iterator[None]:
        """What must be known of the weights before any update. No yield is inside `no_grad`, which would leak out."""
        settings = self._settings
        # The first minibatch meets those weights anyway, but a KL term in the rewards is needed before it.
        if not first or (self.critic and self._reference):
            with torch.no_grad():
                batch.proximal = self.policy.logprobs(batch, self._temperature)[0]
            yield self._count_pass()
        if self._reference:
            batch.reference = self._reference.logprobs(batch, self._temperature)
            yield self._count_pass()
        if self.critic:
            with torch.no_grad():
                batch.scatter("values", self.critic.values(batch))
            if batch.reference is not None and batch.proximal is not None:
                anchor = batch.proximal if settings.decoupled else batch.gather("behaviour", self.policy.device)
                kl = kl_estimate(anchor, batch.reference, self._estimator)
                batch.scatter("rewards", -settings.kl_coef * kl)
                tally.add({"kl": kl})
            yield self._count_pass()

    def _estimate(self, rollouts: list[_Rollout], critic: config.training.Critic) -> dict[str, float]:
        """GAE runs through an episode's sampled tokens, from each of its samples into the next."""
        items = [item for rollout in rollouts for item in rollout.items]
        for rollout in (each for each in rollouts if each.items):
            rewards = [reward for item in rollout.items for reward in item.rewards or [0.0] * item.length]
            rewards[-1] += rollout.reward
            values = [value for item in rollout.items for value in item.values]
            found = iter(advantages.gae(rewards, values, critic.gamma, critic.lam))
            for item in rollout.items:
                item.advantages = [next(found) for _ in item.values]
                item.returns = [a + value for a, value in zip(item.advantages, item.values, strict=True)]
        errors = torch.tensor([value for item in items for value in item.advantages])
        returns = torch.tensor([value for item in items for value in item.returns])
        if self._settings.normalize_advantages:
            for item, scaled in zip(items, advantages.normalised([each.advantages for each in items]), strict=True):
                item.advantages = scaled
        return {
            "critic/value": float((returns - errors).mean()),
            "critic/explained_variance": float(1 - errors.var(correction=0) / (returns.var(correction=0) + 1e-8)),
        }

    def _backward(self, batch: Pack, minibatch: _Minibatch, tally: _Tally) -> None:
        settings, device = self._settings, self.policy.device
        # Before the pass: a copy to the device waits for whatever is running there.
        behaviour, advantage = batch.gather("behaviour", device), batch.gather("advantages", device)
        shares = batch.gather("shares", device) if settings.average == "episodes" else None
        current, entropy = self.policy.logprobs(batch, self._temperature, entropy_grad=settings.entropy_coef > 0)
        proximal = current.detach() if batch.proximal is None else batch.proximal
        given = current, proximal if settings.decoupled else behaviour, behaviour, advantage, batch.lengths
        losses, noted = (self._own_loss(*given), {}) if self._own_loss else decoupled_loss(*given, settings)
        if batch.reference is not None and not self.critic:
            noted["kl"] = kl_estimate(current, batch.reference, self._estimator)
            losses = losses + settings.kl_coef * noted["kl"]
        if shares is not None:
            loss = (losses * shares).sum() / minibatch.episodes
        else:
            loss = losses.sum() / (
                minibatch.tokens if settings.average == "tokens" else minibatch.episodes * self._budget
            )
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * entropy.sum() / minibatch.tokens
        loss.backward()
        drift = (proximal - behaviour).abs()
        tally.add(noted | {"loss": loss, "entropy": entropy, "sampling/sampling_logp_difference/mean": drift})

    def _critic_backward(self, batch: Pack, minibatch: _Minibatch, tally: _Tally) -> None:
        assert self.critic and self._settings.critic
        before, returns = (batch.gather(name, self.critic.device) for name in ("values", "returns"))
        losses, clipped = value_loss(self.critic.values(batch), before, returns, self._settings.critic.clip)
        (losses.sum() / minibatch.tokens).backward()
        tally.add({"critic/loss": losses, "critic/clip_ratio": clipped})

    def _count_pass(self) -> None:
        self.passes += 1


def _rollout(episode: Episode, reward: float) -> _Rollout:
    items = [Item(sample) for sample in episode.samples if any(sample.loss_mask)]
    tokens = sum(item.length for item in items)
    for item in items:
        item.shares = [1 / tokens] * item.length
    return _Rollout(items, reward)
