"""Attention over a micro-batch, in which a completion sees its prompt and itself."""

import torch
from torch import Tensor

from realsys.models.attention import causal_attention


class TreeLayout:
    def __init__(self, lengths: list[list[int]]) -> None:
        """For each tree in the row: the length of its prompt, and then of each completion."""
        self._lengths = lengths

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        # One split has one backward step, where each slice would fill a whole tensor with zeros.
        sizes = [length for lengths in self._lengths for length in lengths]
        pieces, out = zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True), []
        for lengths in self._lengths:
            prompt_q, prompt_k, prompt_v = next(pieces)
            out.append(causal_attention(prompt_q, prompt_k, prompt_v, scale, window))
            for length in lengths[1:]:
                own_q, own_k, own_v = next(pieces)
                if length:
                    keys, values = torch.cat([prompt_k, own_k]), torch.cat([prompt_v, own_v])
                    out.append(causal_attention(own_q, keys, values, scale, window))
        return torch.cat(out)
