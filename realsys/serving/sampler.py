"""From logits to a token and its log-probability: after temperature, before top-k and top-p."""

import torch
from torch import Tensor

from realsys.serving.sequence import Sequence

_MASK = (1 << 64) - 1


def sample(logits: Tensor, sequences: list[Sequence]) -> tuple[list[int], list[float]]:
    logits, device = logits.float(), logits.device
    if any(sequence.temperature not in (0, 1) for sequence in sequences):
        logits = logits / torch.tensor([[sequence.temperature or 1.0] for sequence in sequences], device=device)
    weights = probabilities = logits.softmax(-1)
    if cut := [row for row, sequence in enumerate(sequences) if sequence.top_k or sequence.top_p < 1]:
        weights = probabilities.clone()
        weights[cut] = _truncate(probabilities[cut], [sequences[row] for row in cut])
    # Inverting the cumulative sum needs one random number a row, where `multinomial` draws one a token.
    sums = weights.cumsum(-1)
    draws = torch.tensor([[_uniform(sequence.seed, sequence.length)] for sequence in sequences], device=device)
    tokens = torch.searchsorted(sums, draws * sums[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
    if greedy := [row for row, sequence in enumerate(sequences) if not sequence.temperature]:
        tokens[greedy] = logits[greedy].argmax(-1, keepdim=True)
    return tokens.flatten().tolist(), probabilities.gather(1, tokens).log().flatten().tolist()


def _truncate(probabilities: Tensor, sequences: list[Sequence]) -> Tensor:
    """Keep the best k, and of those the fewest that hold the share p of their mass."""
    size, device = probabilities.shape[1], probabilities.device
    top_k = torch.tensor([[min(sequence.top_k or size, size)] for sequence in sequences], device=device)
    top_p = torch.tensor([[sequence.top_p] for sequence in sequences], device=device)
    ranked, order = probabilities.topk(int(top_k.max()))
    ranked = ranked * (torch.arange(ranked.shape[1], device=device) < top_k)
    sums = ranked.cumsum(-1)
    ranked[:, 1:] *= sums[:, :-1] < top_p * sums[:, -1:]
    return torch.zeros_like(probabilities).scatter_(1, order, ranked)


def _uniform(seed: int, position: int) -> float:
    """A float32 in [0, 1) from SplitMix64. It has no state, so neither the batch nor a change of server alters it."""
    x = (seed * 0xD1342543DE82EF95 + (position + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return ((x ^ x >> 31) >> 40) / (1 << 24)
