"""A training step, from top to bottom: fetch the samples, compute advantages, and update once for each minibatch.

The step is a generator that yields after each forward or backward pass, so the worker can answer commands meanwhile.
"""

import collections
import functools
import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from realsys import config
from realsys.config.training import DEFAULT_MICRO_BATCH_TOKENS
from realsys.control.panel import Panel
from realsys.models.cpu.cores import Cores
from realsys.models.cuda.transfer import upload
from realsys.profiling import phase
from realsys.protocol import Batch
from realsys.rollout.episode import Episode
from realsys.training.accumulator import MetricAccumulator
from realsys.training.advantage_estimator import AdvantageEstimator, ScoredEpisode
from realsys.training.balance import assign_to_ranks, rebalance
from realsys.training.critic import Critic
from realsys.training.fetch import fetch_groups
from realsys.training.losses import kl_estimate, policy_loss, value_loss
from realsys.training.metrics import StepResult, batch_metrics, update_metrics
from realsys.training.network import Network
from realsys.training.optimizer import Optimizer
from realsys.training.packing import Item, MicroBatch, PackedRow, Scores, Trunk, dummy_batch
from realsys.training.policy import Policy, Reference
from realsys.training.saving import StepSaver
from realsys.training.user_functions import UserLoss


def train_step(
    trainer: "Trainer",
    job: config.Job,
    panel: Panel,
    cores: Cores,
    batch: Batch,
    lr_scale: float,
    wait_for_writes: Callable[[], None] | None,
) -> Generator[None, None, StepResult]:
    """All ranks run this together. The batch says which rollout worker has each of its groups."""
    run, process_group = job.run, trainer.policy.process_group
    step, leases = batch["step"], batch["groups"]

    # Each rank fetches only its own groups, so no process holds the whole batch.
    owners = assign_to_ranks([lease["tokens"] for lease in leases], run.trainer.minibatches, process_group.size)
    indices = [index for index, owner in enumerate(owners) if owner == process_group.rank]
    own_leases = [leases[index] for index in indices]
    with phase("fetch"):
        fetched = fetch_groups(panel, own_leases, run.replays_routing and trainer.policy.routers.replay, trainer.extras)
    lost = [lease["id"] for lease, group in zip(own_leases, fetched, strict=True) if group is None]
    if missing := [lease for of_rank in process_group.all_gather(lost) for lease in of_rank]:
        return StepResult(missing=missing)
    groups = [group or [] for group in fetched]
    of_batch = batch_metrics(step, groups, process_group)
    if process_group.rank == 0:
        assert of_batch["staleness/max"] <= run.rollout.max_staleness, "the staleness bound is broken"

    saver = StepSaver(leases, dict(zip(indices, groups, strict=True)), run.rollout.max_saved_bytes, trainer.extras)
    with cores.recording(batch.get("threads")) as threads:
        of_updates = yield from trainer.step(groups, lr_scale, indices, wait_for_writes)

    with phase("save rollouts"):
        of_batch |= saver.save(run, {**batch, "threads": threads}, process_group)
    if job.colocated_servers:  # servers on the same GPUs wake up next, so every rank must have freed its memory
        torch.cuda.empty_cache()
        process_group.all_gather(None)
    return StepResult(batch_metrics=of_batch, update_metrics=of_updates)


@dataclass
class _Minibatch:
    """The counts are totals over all ranks, and include the samples that were left out for their zero advantage."""

    batches: list[MicroBatch]
    tokens: int
    episodes: int
    budget: int  # the sum of the episodes' `max_new_tokens`


class Trainer:
    def __init__(self, policy: Policy, settings: config.TrainerConfig, sources: Mapping[str, config.Sampling]) -> None:
        """`sources` has each source's sampling settings, by its name."""
        self.policy, self._settings = policy, settings
        self.passes = 0  # forward and backward passes so far, which show the watchdog that a step is progressing
        self.partly_updated = False  # true from a step's first update until its last has ended
        self._advantages = AdvantageEstimator(settings, sources, policy.process_group)
        self._user_loss = UserLoss(settings.own_functions["loss"]) if settings.loss else None
        functions = filter(None, (self._advantages.user_advantage, self._user_loss))
        # The fields of an episode that are fetched only because a function of the user's names them.
        self.extras = sorted({name for function in functions for name in function.extras})
        self._reference = Reference(policy) if settings.kl_coef else None
        self._kl_estimator = settings.kl_estimator or ("k1" if settings.critic else "k3")
        self.optimizer = Optimizer(policy, settings.lr, settings)
        self.critic = self.critic_optimizer = None
        if settings.critic:
            self.critic = Critic(policy, settings)
            self.critic_optimizer = Optimizer(self.critic, settings.critic.lr, settings)

    @property
    def networks(self) -> set[Network]:
        return {each for each in (self.policy, self.critic, self._reference and self._reference.network) if each}

    def step(
        self,
        groups: list[list[Episode]],
        lr_scale: float = 1.0,
        indices: list[int] | None = None,
        wait_for_writes: Callable[[], None] | None = None,
    ) -> Generator[None, None, dict[str, float]]:
        """Update the weights on this rank's `groups`, whose positions in the whole batch are `indices`.

        Yields after each pass, equally often on all ranks, and returns the updates' metrics.
        Another thread may read the weights and Adam's state until `wait_for_writes` returns: only updates change them.
        """
        settings, process_group = self._settings, self.policy.process_group
        indices = indices or list(range(len(groups)))
        count = min(self._settings.minibatches, sum(process_group.all_gather(len(groups))))
        metrics = MetricAccumulator()

        # Advantages from the rewards.
        scored = self._advantages.prepare(groups, self.extras)
        if (own := self._advantages.user_advantage) and own.names & {"entropy", "proximal_logprobs"}:
            yield from self._score([item for group in scored for episode in group for item in episode.items])
        with phase("advantages"):
            advantage_metrics = self._advantages.by_group(groups, scored, metrics)
        if settings.mask_truncated:
            scored = [
                [each for each, episode in zip(*pair, strict=True) if not episode.is_truncated]
                for pair in zip(scored, groups, strict=True)
            ]

        # Split the groups into minibatches, even out the ranks' tokens in each, and pack it into micro-batches.
        minibatches, own_episodes = [], []
        for number in range(count):
            chosen = {index: group for index, group in zip(indices, scored, strict=True) if index % count == number}
            with phase("balance and pack"):
                episodes = rebalance(chosen, process_group, self._settings.needs_every_sample)
                minibatches.append((yield from self._pack(episodes)))
            own_episodes += episodes

        # The passes that need the weights from before any update: proximal and reference log-probabilities, values.
        for number, minibatch in enumerate(minibatches):
            with phase("passes without gradient"):
                yield from self._no_grad_passes(minibatch.batches, number == 0, metrics)
        optimizers = {"grad_norm": self.optimizer}
        if self.critic_optimizer:
            optimizers["critic/grad_norm"] = self.critic_optimizer
            advantage_metrics |= self._advantages.by_critic(own_episodes)

        # For each minibatch: accumulate the gradients of its micro-batches, then update.
        grad_norms = collections.defaultdict(list)
        for minibatch in minibatches:
            for optimizer in optimizers.values():
                optimizer.zero_grad()
            yield from self._gradient_passes(minibatch, metrics)
            if wait_for_writes:
                wait_for_writes()
            self.partly_updated = True
            for name, optimizer in optimizers.items():
                with phase("optimizer"):
                    grad_norms[name].append(optimizer.update(lr_scale))
        self.partly_updated = False

        for batch in (batch for minibatch in minibatches for batch in minibatch.batches):
            if batch.distilled is not None:  # read only now, so that no pass waits for the GPU
                batch.scatter("advantages", batch.distilled)
        if settings.critic or settings.distill:
            self._advantages.send_back(own_episodes, groups)
        sums, counts = metrics.totals(process_group)
        advantage_metrics |= self.policy.routers.take_load(process_group)
        return update_metrics(advantage_metrics, sums, counts, grad_norms, count, self._settings.lr * lr_scale)

    def _pack(self, episodes: list[ScoredEpisode]) -> Generator[None, None, _Minibatch]:
        """Samples with zero advantage are left out, unless a term of the loss does not depend on the advantage."""
        settings, process_group = self._settings, self.policy.process_group
        trained = items = [item for episode in episodes for item in episode.items]
        if not settings.needs_every_sample:
            trained = [item for item in items if any(item.advantages)]
            if not any(process_group.all_gather(bool(trained))):
                trained = items[:1]  # one sample is enough for the metrics
        batches = yield from self._micro_batches(trained)
        own = [sum(item.length for item in items), len(episodes), sum(episode.budget for episode in episodes)]
        totals = map(sum, zip(*process_group.all_gather(own), strict=True))
        return _Minibatch(batches or [dummy_batch()], *totals)  # with every episode masked, the gradient is 0

    def _micro_batches(self, items: list[Item]) -> Generator[None, None, list[MicroBatch]]:
        for _ in self.policy.encode_images(items):
            self.passes += 1
            yield
        budget = self._settings.micro_batch_tokens or DEFAULT_MICRO_BATCH_TOKENS
        trunk_tokens = sys.maxsize if self._settings.trunk_tokens is None else self._settings.trunk_tokens
        return self.policy.micro_batches(items, budget, trunk_tokens)

    def _sweep(
        self,
        batches: list[MicroBatch],
        run: Callable[[MicroBatch], None],
        forward_trunk: Callable[[Trunk], None],
        backward_trunk: Callable[[Trunk], None] | None = None,
    ) -> Iterator[None]:
        """`run` each micro-batch, between the forward and the backward pass of its trunks. Yields after each pass.

        Without `backward_trunk`, gradients are off in each pass. They are on at each yield, which is the caller's turn.
        """
        held: list[Trunk] = []

        def one_pass(function: Callable[[Any], None], row: PackedRow) -> Iterator[None]:
            with torch.set_grad_enabled(backward_trunk is not None):
                function(row)
            self.passes += 1
            yield

        def keep_only(trunks: tuple[Trunk, ...]) -> Iterator[None]:
            while held and held[-1] not in trunks:
                if backward_trunk:
                    yield from one_pass(backward_trunk, held[-1])
                held.pop().outputs.clear()

        try:
            for batch in batches:
                yield from keep_only(batch.trunks)
                for trunk in batch.trunks[len(held) :]:
                    held.append(trunk)
                    yield from one_pass(forward_trunk, trunk)
                yield from one_pass(run, batch)
            yield from keep_only(())
        finally:  # a checkpointed graph refers to its trunk, in a cycle that Python's collector can't see
            for trunk in held:
                trunk.outputs.clear()

    def _score(self, items: list[Item]) -> Iterator[None]:
        """A forward pass for a user's advantage, on the rank that has the whole group."""

        def score(batch: MicroBatch) -> None:
            scores = self.policy.logprobs(batch, batch.temperature)
            batch.scatter("entropy", scores.entropy)
            batch.scatter("proximal", scores.logprobs)

        batches = yield from self._micro_batches(items)
        yield from self._sweep(batches, score, self.policy.forward_trunk)

    def _no_grad_passes(self, batches: list[MicroBatch], first: bool, metrics: MetricAccumulator) -> Iterator[None]:
        settings = self._settings

        def proximal(batch: MicroBatch) -> None:
            batch.proximal = self.policy.logprobs(batch, batch.temperature)

        def reference(batch: MicroBatch) -> None:
            assert self._reference
            batch.reference = self._reference.logprobs(batch, batch.temperature)

        def values(batch: MicroBatch) -> None:
            assert self.critic
            batch.scatter("values", self.critic.values(batch))
            if batch.reference is not None and batch.proximal is not None and not batch.is_dummy:
                kl = kl_estimate(self._anchor(batch, batch.proximal), batch.reference, self._kl_estimator)
                batch.scatter("rewards", -settings.kl_coef * kl)
                metrics.add({"kl": kl})

        # The first minibatch gets its proximal log-probabilities from its training pass, since no update precedes it.
        # PPO's KL penalty goes into the rewards, however, and so needs them earlier.
        reads_proximal = self._user_loss or not settings.is_supervised
        if (reads_proximal and not first) or (self.critic and self._reference):
            yield from self._sweep(batches, proximal, self.policy.forward_trunk)
        if self._reference:
            yield from self._sweep(batches, reference, self._reference.forward_trunk)
        if self.critic:
            yield from self._sweep(batches, values, self.critic.forward_trunk)

    def _gradient_passes(self, minibatch: _Minibatch, metrics: MetricAccumulator) -> Iterator[None]:
        """The critic follows the policy, so that only one of them holds a trunk's activations."""

        def forward_trunk(trunk: Trunk) -> None:
            with self.policy.routers.measuring(trunk, metrics):
                self.policy.forward_trunk(trunk)

        with phase("forward and backward"):
            run = functools.partial(self._backward, minibatch=minibatch, metrics=metrics)
            yield from self._sweep(minibatch.batches, run, forward_trunk, self.policy.backward_trunk)
        if self.critic:
            with phase("critic forward and backward"):
                run = functools.partial(self._critic_backward, minibatch=minibatch, metrics=metrics)
                yield from self._sweep(minibatch.batches, run, self.critic.forward_trunk, self.critic.backward_trunk)

    def _backward(self, batch: MicroBatch, minibatch: _Minibatch, metrics: MetricAccumulator) -> None:
        settings, device = self._settings, self.policy.device
        if batch.is_dummy:
            (self.policy.logprobs(batch, batch.temperature)[0].sum() * 0).backward()
            return
        advantage = batch.gather("advantages", device)
        shares = batch.gather("shares", device) if settings.average == "episodes" else None
        entropy_grad = bool(settings.entropy_coef or (self._user_loss and "entropy" in self._user_loss.names))
        with self.policy.routers.measuring(batch, metrics):
            scores = self.policy.logprobs(batch, batch.temperature, entropy_grad)
        before = batch.proximal or Scores(*(each.detach() for each in scores))
        current, entropy = scores.logprobs, scores.entropy
        proximal = behaviour = before.logprobs
        if not settings.is_supervised:
            behaviour = self._behaviour(batch, before)
            metrics.add({"sampling/sampling_logp_difference/mean": (proximal - behaviour).abs()})
        if settings.distill:
            reverse_kl = self._anchor(batch, before) - batch.gather("teacher", device)
            advantage = batch.distilled = advantage - settings.distill.coef * reverse_kl
            metrics.add({"distill/kl": reverse_kl})
        inputs = current, proximal if settings.decoupled else behaviour, behaviour, advantage
        if self._user_loss:
            losses, loss_metrics = self._user_loss(*inputs, entropy, batch.items, metrics), dict[str, Tensor]()
        else:
            losses, loss_metrics = policy_loss(*inputs, batch.lengths, settings)
        if batch.reference is not None and not self.critic:
            loss_metrics["kl"] = kl_estimate(scores.unshaped_logprobs, batch.reference, self._kl_estimator)
            losses = losses + settings.kl_coef * loss_metrics["kl"]
        if shares is not None:
            loss = (losses * shares).sum() / minibatch.episodes
        else:
            loss = losses.sum() / (minibatch.tokens if settings.average == "tokens" else minibatch.budget)
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * entropy.sum() / minibatch.tokens
        loss.backward()
        metrics.add(loss_metrics | {"loss": loss, "entropy": entropy})

    def _anchor(self, batch: MicroBatch, proximal: Scores) -> Tensor:
        """What a reference or a teacher is compared with: like theirs, it is without penalties or truncation."""
        if self._settings.decoupled:
            return proximal.unshaped_logprobs
        return proximal.unshaped_logprobs + self._behaviour(batch, proximal) - proximal.logprobs

    def _behaviour(self, batch: MicroBatch, proximal: Scores) -> Tensor:
        """The sampler's log-probabilities. SGLang reports them before top-k and top-p, so renormalise those here."""
        recorded = batch.gather("behaviour", self.policy.device)
        if batch.shaping is None:
            return recorded
        untruncated = upload(batch.shaping.recorded_untruncated, self.policy.device)
        return torch.where(untruncated, recorded + proximal.logprobs - proximal.unshaped_logprobs, recorded)

    def _critic_backward(self, batch: MicroBatch, minibatch: _Minibatch, metrics: MetricAccumulator) -> None:
        assert self.critic and self._settings.critic
        if batch.is_dummy:
            (self.critic.values(batch).sum() * 0).backward()
            return
        before, returns = (batch.gather(name, self.critic.device) for name in ("values", "returns"))
        losses, clipped = value_loss(self.critic.values(batch), before, returns, self._settings.critic.clip)
        (losses.sum() / minibatch.tokens).backward()
        metrics.add({"critic/loss": losses, "critic/clip_ratio": clipped})
