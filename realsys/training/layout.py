"""Attention over a micro-batch, in which a completion sees its prompt and itself."""

import functools

import torch
from torch import Tensor

from realsys.models.attention import causal_attention
from realsys.training.blocks import QUERIES, Block, attend_in_blocks

# Blocks keep their attention weights for the backward pass, so their memory grows with the square of a sequence.
LONGEST_IN_BLOCKS = 512


class TreeLayout:
    def __init__(self, lengths: list[list[int]]) -> None:
        """For each tree in the row: the length of its prompt, and then of each completion."""
        self._lengths = lengths
        self._longest = max(prompt + max(own, default=0) for prompt, *own in lengths)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        if q.is_cpu and self._longest <= min(LONGEST_IN_BLOCKS, window or LONGEST_IN_BLOCKS):
            return attend_in_blocks(q, k, v, scale or q.shape[2] ** -0.5, *self._blocks)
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

    @functools.cached_property
    def _blocks(self) -> tuple[Tensor, list[Block]]:
        """The tokens of each whole sequence, one sequence after another, and blocks that have every query once."""
        seen: list[int] = []
        blocks, start = [], 0
        for lengths in self._lengths:
            prompt = range(start, start + lengths[0])
            for index, length in enumerate(lengths):
                first = len(seen)
                seen += prompt if index and length else ()
                for low in range(start, start + length, QUERIES):
                    high = min(low + QUERIES, start + length)
                    seen += range(low, high)
                    blocks.append(Block(slice(low, high), slice(first, len(seen))))
                start += length
        return torch.tensor(seen), blocks
