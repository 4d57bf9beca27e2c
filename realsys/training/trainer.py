"""One step on a batch of groups: advantages, the passes without a gradient, and an update for each minibatch."""

import collections
import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from realsys import config
from realsys.config.training import DEFAULT_MICRO_BATCH_TOKENS
from realsys.models.cuda.transfer import upload
from realsys.rollout.episode import Episode
from realsys.training.accumulator import MetricAccumulator
from realsys.training.advantage_estimator import AdvantageEstimator, ScoredEpisode
from realsys.training.critic import Critic
from realsys.training.losses import decoupled_loss, kl_estimate, value_loss
from realsys.training.network import Network
from realsys.training.optimizer import Optimizer
from realsys.training.packing import MicroBatch, Scores
from realsys.training.policy import Policy, Reference
from realsys.training.user_functions import UserLoss


@dataclass
class _Minibatch:
    """The counts are of all ranks, and include samples that need no pass."""

    batches: list[MicroBatch]
    tokens: int
    episodes: int


class Trainer:
    def __init__(
        self,
        policy: Policy,
        settings: config.TrainerConfig,
        temperature: float,
        max_new_tokens: int = config.Sampling.model_fields["max_new_tokens"].default,
    ) -> None:
        self.policy, self._settings, self._temperature, self._budget = policy, settings, temperature, max_new_tokens
        self.passes = 0
        self.midway = False  # whether the weights hold part of a step
        # Another thread may read the weights and Adam's state until this returns: only an update writes them.
        self.before_update: Callable[[], None] = lambda: None
        self._advantages = AdvantageEstimator(settings, max_new_tokens, policy.process_group)
        self._own_loss = UserLoss(settings.loss) if settings.loss else None
        self._reference = Reference(policy) if settings.kl_coef else None
        self._estimator = settings.kl_estimator or ("k1" if settings.critic else "k3")
        self.optimizer = Optimizer(policy, settings.lr, settings)
        self.critic = self.critic_optimizer = None
        if settings.critic:
            self.critic = Critic(policy, settings)
            self.critic_optimizer = Optimizer(self.critic, settings.critic.lr, settings)

    @property
    def networks(self) -> set[Network]:
        return {each for each in (self.policy, self.critic, self._reference and self._reference.network) if each}

    def step(
        self, groups: list[list[Episode]], lr_scale: float = 1.0, numbers: list[int] | None = None
    ) -> Generator[None, None, dict[str, float]]:
        """Yields after each micro-batch, equally often on all ranks, and returns the metrics.

        `groups` are this rank's, and `numbers` their places in the whole batch.
        """
        process_group, numbers = self.policy.process_group, numbers or list(range(len(groups)))
        count, accumulator = (
            min(self._settings.minibatches, sum(process_group.all_gather(len(groups)))),
            MetricAccumulator(),
        )
        scored, metrics = self._advantages.by_group(groups)
        minibatches = []
        for index in range(count):
            chosen = (group for number, group in zip(numbers, scored, strict=True) if number % count == index)
            minibatches.append((yield from self._prepare([each for group in chosen for each in group])))
        for index, minibatch in enumerate(minibatches):
            for batch in minibatch.batches:
                yield from self._survey(batch, index == 0, accumulator)
        optimizers = {"grad_norm": self.optimizer}
        if self.critic_optimizer:
            optimizers["critic/grad_norm"] = self.critic_optimizer
            metrics |= self._advantages.by_critic([each for group in scored for each in group])
        norms = collections.defaultdict(list)
        for minibatch in minibatches:
            for optimizer in optimizers.values():
                optimizer.zero_grad()
            for batch in minibatch.batches:
                self._backward(batch, minibatch, accumulator)
                yield from self._passed()
                if self.critic:
                    self._critic_backward(batch, minibatch, accumulator)
                    yield from self._passed()
            self.before_update()
            self.midway = True
            for name, optimizer in optimizers.items():
                norms[name].append(optimizer.update(lr_scale))
        self.midway = False
        sums, counts = accumulator.totals(process_group)
        metrics |= {name: sums[name] / counts[name] for name in counts}
        metrics |= {"loss": sums["loss"] / count, "skipped_updates": 0}
        for name, found in norms.items():
            finite = [norm for norm in found if math.isfinite(norm)]
            metrics[name] = sum(finite) / len(finite) if finite else math.nan
            metrics["skipped_updates"] += count - len(finite)
        return metrics | {"learning_rate": self._settings.lr * lr_scale}

    def _prepare(self, rollouts: list[ScoredEpisode]) -> Generator[None, None, _Minibatch]:
        """Samples with no advantage need no pass, unless the loss has a term that does without one."""
        settings, process_group = self._settings, self.policy.process_group
        passed = items = [item for rollout in rollouts for item in rollout.items]
        if not settings.passes_all:
            passed = [item for item in items if item.advantages[0]]
            passed = (
                passed if any(process_group.all_gather(bool(passed))) else items[:1]
            )  # one is enough for the metrics
        for _ in self.policy.encode_images(passed):
            yield from self._passed()
        batches = self.policy.micro_batches(passed, settings.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS)
        tokens, episodes = zip(
            *process_group.all_gather([sum(item.length for item in items), len(rollouts)]), strict=True
        )
        return _Minibatch(batches, sum(tokens), sum(episodes))

    def _survey(self, batch: MicroBatch, first: bool, accumulator: MetricAccumulator) -> Iterator[None]:
        """What must be known of the weights before any update. No yield is inside `no_grad`, which would leak out."""
        settings = self._settings
        # The first minibatch meets those weights anyway, but a KL term in the rewards is needed before it.
        if not first or (self.critic and self._reference):
            with torch.no_grad():
                batch.proximal = self.policy.logprobs(batch, self._temperature)
            yield from self._passed()
        if self._reference:
            batch.reference = self._reference.logprobs(batch, self._temperature)
            yield from self._passed()
        if self.critic:
            with torch.no_grad():
                batch.scatter("values", self.critic.values(batch))
            if batch.reference is not None and batch.proximal is not None and not batch.is_dummy:
                anchor = batch.proximal.unshaped_logprobs
                if not settings.decoupled:
                    anchor = anchor + self._behaviour(batch, batch.proximal) - batch.proximal.logprobs
                kl = kl_estimate(anchor, batch.reference, self._estimator)
                batch.scatter("rewards", -settings.kl_coef * kl)
                accumulator.add({"kl": kl})
            yield from self._passed()

    def _backward(self, batch: MicroBatch, minibatch: _Minibatch, accumulator: MetricAccumulator) -> None:
        settings, device = self._settings, self.policy.device
        if batch.is_dummy:
            (self.policy.logprobs(batch, self._temperature)[0].sum() * 0).backward()
            return
        advantage = batch.gather("advantages", device)
        shares = batch.gather("shares", device) if settings.average == "episodes" else None
        scores = self.policy.logprobs(batch, self._temperature, entropy_grad=settings.entropy_coef > 0)
        before = batch.proximal or Scores(*(each.detach() for each in scores))
        current, entropy = scores.logprobs, scores.entropy
        proximal, behaviour = before.logprobs, self._behaviour(batch, before)
        given = current, proximal if settings.decoupled else behaviour, behaviour, advantage, batch.lengths
        losses, noted = (self._own_loss(*given), {}) if self._own_loss else decoupled_loss(*given, settings)
        if batch.reference is not None and not self.critic:
            noted["kl"] = kl_estimate(scores.unshaped_logprobs, batch.reference, self._estimator)
            losses = losses + settings.kl_coef * noted["kl"]
        if shares is not None:
            loss = (losses * shares).sum() / minibatch.episodes
        else:
            count = minibatch.tokens if settings.average == "tokens" else minibatch.episodes * self._budget
            loss = losses.sum() / count
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * entropy.sum() / minibatch.tokens
        loss.backward()
        drift = (proximal - behaviour).abs()
        accumulator.add(noted | {"loss": loss, "entropy": entropy, "sampling/sampling_logp_difference/mean": drift})

    def _behaviour(self, batch: MicroBatch, proximal: Scores) -> Tensor:
        """The sampler's log-probabilities. SGLang's are from before truncation, whose mass the trainer supplies."""
        recorded = batch.gather("behaviour", self.policy.device)
        if batch.shaping is None:
            return recorded
        untruncated = upload(batch.shaping.recorded_untruncated, self.policy.device)
        return torch.where(untruncated, recorded + proximal.logprobs - proximal.unshaped_logprobs, recorded)

    def _critic_backward(self, batch: MicroBatch, minibatch: _Minibatch, accumulator: MetricAccumulator) -> None:
        assert self.critic and self._settings.critic
        if batch.is_dummy:
            (self.critic.values(batch).sum() * 0).backward()
            return
        before, returns = (batch.gather(name, self.critic.device) for name in ("values", "returns"))
        losses, clipped = value_loss(self.critic.values(batch), before, returns, self._settings.critic.clip)
        (losses.sum() / minibatch.tokens).backward()
        accumulator.add({"critic/loss": losses, "critic/clip_ratio": clipped})

    def _passed(self) -> Iterator[None]:
        self.passes += 1
        yield
