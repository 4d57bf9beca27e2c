"""The model in training: float32 master weights, and a copy in the dtype that the servers compute in."""

import functools

import torch
from torch import Tensor

from realsys.models.attention import hidden_states, use_fast_path
from realsys.models.loading import load_model
from realsys.rollout.episode import Sample
from realsys.training.logprobs import chosen_logprobs, from_logits
from realsys.training.packing import Item, Pack, masked, pack


class Policy:
    """A step's changes are mostly smaller than bfloat16 can show, so they add up in `master`, and so do gradients."""

    def __init__(self, folder: str, dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self.master = load_model(folder, torch.float32, device)
        self.model = self.master if dtype is torch.float32 else load_model(folder, dtype, device)
        self.packs_prompts = use_fast_path(self.model) is not None
        self._pairs = list(zip(self.master.parameters(), self.model.parameters(), strict=True))
        for exact, rounded in self._pairs:
            exact.grad = torch.zeros_like(exact)
            if rounded is not exact and rounded.requires_grad:
                rounded.register_post_accumulate_grad_hook(functools.partial(_move_gradient, exact))

    @property
    def weights(self) -> dict[str, Tensor]:
        """As the servers hold them."""
        return dict(self.model.named_parameters())

    @torch.no_grad()
    def refresh(self) -> None:
        for exact, rounded in self._pairs:
            rounded.copy_(exact)

    def micro_batches(self, items: list[Item], budget: int) -> list[Pack]:
        return pack(items, budget if self.packs_prompts else 0)

    def logprobs(self, batch: Pack, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probability and the entropy at each of the batch's tokens that has a loss."""
        targets = torch.tensor(batch.targets, dtype=torch.long, device=self.device)
        if self.packs_prompts:
            hidden = hidden_states(self.model, batch.ids, batch.positions, batch.layout)[batch.sources]
            return chosen_logprobs(hidden, self.model.get_output_embeddings().weight, targets, temperature)
        logits = []
        for sample in (item.sample for item in batch.items):
            ids = torch.tensor([sample.prompt_ids + sample.output_ids[:-1]], device=self.device)
            places = masked(list(range(len(sample.prompt_ids) - 1, ids.shape[1])), sample)
            logits.append(self.model(input_ids=ids, use_cache=False).logits[0, places])
        return from_logits(torch.cat(logits), targets, temperature)

    @torch.no_grad()
    def score(self, ids: list[int]) -> list[float]:
        """The log-probability of each token after the first, by the same path as in training."""
        (batch,) = pack([Item(Sample(ids[:1], ids[1:], [1] * (len(ids) - 1), [], [], "length"))], 0)
        return self.logprobs(batch, 1.0)[0].tolist()


def _move_gradient(exact: Tensor, rounded: Tensor) -> None:
    assert exact.grad is not None and rounded.grad is not None
    exact.grad += rounded.grad
    rounded.grad = None
