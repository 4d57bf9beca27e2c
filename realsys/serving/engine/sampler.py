"""From logits to a token and its log-probability.

That is taken where SGLang takes it: after penalties, guidance and temperature, and before top-k, top-p and min-p.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from realsys.serving.sequence import Sequence

_MASK = (1 << 64) - 1
_STRETCH = 256  # tokens
_LIKELY_ENOUGH = 1024  # the best tokens, which nearly always hold top-p's share


class Drawn(NamedTuple):
    token: int
    logprob: float
    best: list[tuple[int, float]]


def sample(logits: Tensor, sequences: list[Sequence]) -> list[Drawn]:
    """`logits` is changed."""
    logits, device = logits.float(), logits.device
    for row, sequence in enumerate(sequences):
        _shape(logits, row, sequence)
    if any(sequence.temperature not in (0, 1) for sequence in sequences):
        logits = logits / torch.tensor([[sequence.temperature or 1.0] for sequence in sequences], device=device)
    weights = probabilities = logits.softmax(-1)
    if cut := [row for row, sequence in enumerate(sequences) if sequence.top_k or sequence.top_p < 1]:
        weights = probabilities.clone()
        weights[cut] = _truncate(probabilities[cut], [sequences[row] for row in cut])
    if any(sequence.min_p for sequence in sequences):
        shares = torch.tensor([[sequence.min_p] for sequence in sequences], device=device)
        weights = weights * (probabilities >= shares * probabilities.amax(-1, keepdim=True))
    draws = [[_uniform(sequence.seed, sequence.length)] for sequence in sequences]
    tokens = _invert(weights, torch.tensor(draws, dtype=torch.float64, device=device))
    if greedy := [row for row, sequence in enumerate(sequences) if not sequence.temperature]:
        tokens[greedy] = logits[greedy].argmax(-1, keepdim=True)
    logprobs = probabilities.gather(1, tokens).log().flatten().tolist()
    best = [_best(logits[row], each.top_logprobs) if each.top_logprobs else [] for row, each in enumerate(sequences)]
    return list(map(Drawn, tokens.flatten().tolist(), logprobs, best))


def _invert(weights: Tensor, draws: Tensor) -> Tensor:
    """Where each row's cumulative sum passes the share `draws` of its total: first which stretch, then which token.

    That needs one random number a row, where `multinomial` draws one a token, and no cumulative sum over a whole row.
    """
    size = weights.shape[1]
    whole, rest = weights.split([size - size % _STRETCH, size % _STRETCH], 1)
    sums = torch.cat([whole.unflatten(1, (size // _STRETCH, _STRETCH)).sum(-1), rest.sum(-1, keepdim=True)], 1)
    stretch, draws = _locate(sums, draws)
    places = stretch * _STRETCH + torch.arange(_STRETCH, device=weights.device)
    inside = weights.gather(1, places.clamp(max=size - 1)) * (places < size)
    return places.gather(1, _locate(inside, draws)[0]).clamp_(max=size - 1)


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which each row's share of its total falls, and how far into it."""
    # A GPU adds in parallel, so in float32 the sum could rise, by rounding, at an entry that has no weight.
    sums = weights.cumsum(-1, dtype=torch.float64)
    targets = shares * sums[:, -1:]
    found = torch.searchsorted(sums, targets, right=True).clamp_(max=weights.shape[1] - 1)
    return found, (1 - (sums.gather(1, found) - targets) / weights.gather(1, found)).clamp_(0, 1 - 1e-9)


def _shape(logits: Tensor, row: int, sequence: Sequence) -> None:
    """As in vLLM, repetition counts the prompt too, and frequency and presence only the answer."""
    if (penalty := sequence.repetition_penalty) != 1:
        seen = list({*sequence.prompt, *sequence.output})
        values = logits[row, seen]
        logits[row, seen] = torch.where(values > 0, values / penalty, values * penalty)
    if (sequence.frequency_penalty or sequence.presence_penalty) and sequence.answer:
        seen, counts = torch.tensor(sequence.answer, device=logits.device).unique(return_counts=True)
        logits[row, seen] -= sequence.frequency_penalty * counts + sequence.presence_penalty
    if bias := sequence.logit_bias:
        logits[row, list(bias)] += torch.tensor(list(bias.values()), device=logits.device)
    if sequence.guide:
        sequence.guide.mask(logits[row])
    if sequence.too_short and sequence.stop_ids and not (sequence.guide and sequence.guide.complete):
        logits[row, list(sequence.stop_ids)] = -math.inf


def _best(logits: Tensor, count: int) -> list[tuple[int, float]]:
    values, tokens = logits.log_softmax(-1).topk(min(count, len(logits)))
    return list(zip(tokens.tolist(), values.clamp(min=-9999).tolist(), strict=True))  # JSON has no infinity


def _truncate(probabilities: Tensor, sequences: list[Sequence]) -> Tensor:
    """Keep the best k, and of those the fewest that hold the share p of their mass."""
    size, device = probabilities.shape[1], probabilities.device
    top_k = torch.tensor([[min(sequence.top_k or size, size)] for sequence in sequences], device=device)
    top_p = torch.tensor([[sequence.top_p] for sequence in sequences], device=device)
    for count in (min(int(top_k.max()), _LIKELY_ENOUGH), int(top_k.max())):  # ranking them all takes longer than a pass
        ranked, order = probabilities.topk(count)
        ranked = ranked * (torch.arange(count, device=device) < top_k)
        sums = ranked.cumsum(-1)
        wanted = top_p * torch.where(top_k <= count, sums[:, -1:], 1.0)
        if ((top_k <= count) | ((top_k == size) & (sums[:, -1:] >= wanted))).all():
            break
    ranked[:, 1:] *= sums[:, :-1] < wanted
    return torch.zeros_like(probabilities).scatter_(1, order, ranked)


def _uniform(seed: int, position: int) -> float:
    """A float32 in [0, 1) from SplitMix64. It has no state, so neither the batch nor a change of server alters it."""
    x = (seed * 0xD1342543DE82EF95 + (position + 1) * 0x9E3779B97F4A7C15) & _MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK
    return ((x ^ x >> 31) >> 40) / (1 << 24)
