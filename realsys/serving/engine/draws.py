"""Random draws that depend only on a sequence's seed and position, and the tokens that they pick."""

import numpy as np
import torch
from torch import Tensor

_SEGMENT = 256  # tokens


def mixed_seed(seed: int) -> int:
    return seed * 0xD1342543DE82EF95 % (1 << 64)


def uniform(mixed_seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Numbers in [0, 1) from SplitMix64. It has no state, so neither the batch nor a change of server alters them.

    Both arrays are uint64, whose arithmetic wraps around.
    """
    word = np.uint64
    x = mixed_seeds + (positions + word(1)) * word(0x9E3779B97F4A7C15)
    x = (x ^ x >> word(30)) * word(0xBF58476D1CE4E5B9)
    x = (x ^ x >> word(27)) * word(0x94D049BB133111EB)
    return ((x ^ x >> word(31)) >> word(40)) / (1 << 24)


def invert(weights: Tensor, draws: Tensor) -> Tensor:
    """Sample a token for each row by inverse CDF: first a segment of the vocabulary, and then a token within it.

    That needs one random number per row, where `multinomial` draws one per token, and no cumulative sum over a whole
    row.
    """
    size = weights.shape[1]
    whole, rest = weights.split([size - size % _SEGMENT, size % _SEGMENT], 1)
    sums = torch.cat([whole.unflatten(1, (size // _SEGMENT, _SEGMENT)).sum(-1), rest.sum(-1, keepdim=True)], 1)
    segment, draws = _locate(sums, draws)
    places = segment * _SEGMENT + torch.arange(_SEGMENT, device=weights.device)
    inside = weights.gather(1, places.clamp(max=size - 1)) * (places < size)
    return places.gather(1, _locate(inside, draws)[0]).clamp_(max=size - 1)


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the index at which the cumulative sum passes `shares` of the total, and the fraction within it."""
    # A GPU adds in parallel, so in float32 the sum could rise, by rounding, at an entry that has no weight.
    sums = weights.cumsum(-1, dtype=torch.float64)
    targets = shares * sums[:, -1:]
    found = torch.searchsorted(sums, targets, right=True).clamp_(max=weights.shape[1] - 1)
    return found, (1 - (sums.gather(1, found) - targets) / weights.gather(1, found)).clamp_(0, 1 - 1e-9)
