"""The policy, which is the model being trained, and the reference model for the KL term."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from realsys import config
from realsys.distributed import SINGLE_PROCESS, ProcessGroup
from realsys.models.chunked_scans import CHUNK
from realsys.models.cuda.transfer import upload
from realsys.models.decoder import is_multimodal
from realsys.models.head import head_of
from realsys.models.vision import ImageReader, is_vlm
from realsys.rollout.episode import Sample
from realsys.training.images import encode_images
from realsys.training.logprobs import chosen_logprobs, from_logits
from realsys.training.network import Network
from realsys.training.packing import Item, MicroBatch, Scores, Trunk, dummy_batch, pack
from realsys.training.shaped_logprobs import shaped_logprobs
from realsys.training.shaping import SamplerRules, Shaping
from realsys.training.sharding import Sharded
from realsys.weights.shards import LocalShard

# The tokens that a trunk must save. However short, a pass reads every weight and launches every kernel.
LEAST_SAVING = {"cpu": 256, "cuda": 2048}


class LanguageModel(Network):
    def logprobs(
        self, batch: MicroBatch, temperature: float, entropy_grad: bool = False, shaped: bool = True
    ) -> Scores:
        shaping = batch.shaping if shaped else None
        self.routers.force(batch if shaped else None)  # the KL's reference is a model of its own, and routes for itself
        return Scores(*self.shards.run(lambda: self._logprobs(batch, temperature, entropy_grad, shaping)))

    def _logprobs(
        self, batch: MicroBatch, temperature: float, entropy_grad: bool, shaping: Shaping | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        if self.packs_prompts and not shaping:  # answers that begin alike also share the head's work
            sources, distinct_targets, pair_of = batch.distinct
            states, head = self._packed_states(batch, sources), head_of(self.model)
            targets, pairs = (upload(each, self.device, torch.long) for each in (distinct_targets, pair_of))
            found = chosen_logprobs(states, head, targets, temperature, entropy_grad, self._sums.get(head.weight))
            logprobs, entropy = (each.index_select(0, pairs) for each in found)
            return logprobs, entropy, logprobs
        targets, packed_head = upload(batch.targets, self.device, torch.long), None
        if self.packs_prompts:
            states, packed_head = self._packed_states(batch, batch.sources), head_of(self.model)
        else:
            logits = self._plain_passes(batch, self._plain_logits)
            states = torch.cat(logits) if len(logits) > 1 else logits[0]
        if not shaping:
            logprobs, entropy = from_logits(states, targets, temperature, entropy_grad)
            return logprobs, entropy, logprobs
        head_grad = None if packed_head is None else self._sums.get(packed_head.weight)
        logprobs, entropy, unshaped = shaped_logprobs(states, packed_head, targets, temperature, shaping, head_grad)
        return logprobs, entropy if entropy_grad else entropy.detach(), unshaped

    def _plain_logits(self, inputs: dict[str, Any], places: Tensor) -> Tensor:
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            return self.model.forward(**inputs, logits_to_keep=places).logits.squeeze(0)
        return self.model.forward(**inputs).logits.squeeze(0).index_select(0, places)


class Policy(LanguageModel):
    """`folder` has the run's original model, and `saved` a checkpoint to resume from."""

    is_policy = True

    def __init__(
        self,
        folder: str,
        dtype: torch.dtype,
        device: torch.device,
        settings: config.TrainerConfig | None = None,
        saved: Path | None = None,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        settings = settings or config.TrainerConfig()
        super().__init__(folder, dtype, device, settings, process_group, None if settings.lora else saved)
        self.source, self._freeze_vision = folder, settings.freeze_vision
        self._sampler_rules = SamplerRules(folder, self.model, device)
        if saved and self.adapter:
            self.adapter.load(saved)

    @property
    def weights(self) -> dict[str, Tensor]:
        """The weights that a version consists of. Of those that are sharded, this rank's rows."""
        if isinstance(self.shards, Sharded) and not self.adapter:
            return self.shards.local
        return self.adapter.weights if self.adapter else dict(self.model.named_parameters())

    @property
    def shard(self) -> LocalShard:
        """This rank's shard of a version. It reads the live weights, and casts them to the servers' dtypes."""
        like = self.shards.computed_like() if isinstance(self.shards, Sharded) and not self.adapter else None
        return LocalShard(self.weights, like, self.process_group.rank, self.process_group.size)

    @functools.cached_property
    def reader(self) -> ImageReader | None:
        return ImageReader(self.source) if is_multimodal(self.model) and is_vlm(self.source) else None

    def encode_images(self, items: list[Item]) -> Iterator[None]:
        if any(self.process_group.all_gather(any(item.sample.images for item in items))):
            with self.shards.outer_weights():
                for _ in encode_images(items, self.reader, self.model, self._freeze_vision):
                    if self.process_group.size == 1:  # ranks must yield equally often
                        yield

    def micro_batches(self, items: list[Item], budget: int, trunk_tokens: int = 0) -> list[MicroBatch]:
        """Every rank gets the same number of micro-batches, padded with dummy ones."""
        # A trunk hands on only the keys and values of text, and all ranks would have to run its passes together.
        has_images = any(item.images.spans for item in items)
        if not self.packs_prompts or self.is_hybrid or has_images or self.process_group.size > 1:
            trunk_tokens = 0
        # A scan pads each part of the tree to whole chunks, so for a hybrid a shorter shared part saves nothing.
        fork_every = CHUNK if self.is_hybrid else 1
        budget = budget if self.packs_prompts else 0
        batches = pack(items, budget, fork_every, trunk_tokens, LEAST_SAVING[self.device.type])
        for batch in batches:
            if any(item.sample.shaping for item in batch.items):
                batch.shaping = Shaping([item.sample for item in batch.items], self._sampler_rules)
        most = max(self.process_group.all_gather(len(batches)))
        return batches + [dummy_batch() for _ in range(most - len(batches))]

    @torch.no_grad()
    def score(self, ids: list[int]) -> list[float]:
        """The log-probability of each token after the first, by the same path as in training."""
        (batch,) = pack([Item(Sample(ids[:1], ids[1:], [1] * (len(ids) - 1), [], [], "length"))], 0)
        return self.logprobs(batch, 1.0)[0].tolist()


class Reference:
    """The run's original model: the policy with its adapter as at the start, or else a frozen copy."""

    def __init__(self, policy: Policy) -> None:
        self.network: LanguageModel = policy
        if not policy.adapter:
            self.network = LanguageModel(policy.source, policy.dtype, policy.device, None, policy.process_group)
            self.network.round_as_masters(policy.source, policy.rounded)  # so that the KL starts at 0

    def logprobs(self, batch: MicroBatch, temperature: float) -> Tensor:
        with self._original():
            return self.network.logprobs(batch, temperature, shaped=False).logprobs

    def forward_trunk(self, trunk: Trunk) -> None:
        with self._original():
            self.network.forward_trunk(trunk, replays_routing=False)

    @contextlib.contextmanager
    def _original(self) -> Iterator[None]:
        adapter = self.network.adapter
        with torch.no_grad(), adapter.as_at_the_start() if adapter else contextlib.nullcontext():
            yield
