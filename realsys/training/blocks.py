"""Causal attention as matrix products over blocks of queries. On short sequences it beats torch's CPU kernel."""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

QUERIES = 64  # in a block


class Block(NamedTuple):
    """Its queries are those of its last keys."""

    queries: slice
    keys: slice


def attend_in_blocks(q: Tensor, k: Tensor, v: Tensor, scale: float, seen: Tensor, blocks: list[Block]) -> Tensor:
    """Tensors are [tokens, heads, head size]. The blocks count keys along `seen`, a list of tokens."""
    return _Blocks.apply(q, k, v, scale, seen, blocks)


@functools.cache
def _mask(size: int, group: int) -> Tensor:
    return torch.full((size, size), -math.inf).triu(1).repeat_interleave(group, 0)


def _fold(x: Tensor, heads: int) -> Tensor:
    """[key heads, tokens * group, size]: the query heads that share a key head are rows of one product."""
    return x.unflatten(1, (heads, -1)).transpose(0, 1).flatten(1, 2)


def _unfold_into(out: Tensor, x: Tensor) -> None:
    out.view(len(out), len(x), -1, x.shape[2]).copy_(x.unflatten(1, (len(out), -1)).transpose(0, 1))


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, seen: Tensor, blocks: list[Block]) -> Tensor:
        heads, group = k.shape[1], q.shape[1] // k.shape[1]
        # Scores are float32 whatever the model is: some are in the hundreds, and only their differences count.
        keys, values = (
            (k.float() * scale).index_select(0, seen).permute(1, 2, 0),
            v.index_select(0, seen).transpose(0, 1),
        )
        out = q.new_empty(*q.shape[:2], v.shape[2])
        kept: list[Tensor] = []
        for block in blocks:
            queries = _fold(q[block.queries], heads)
            scores, size = torch.bmm(queries.float(), keys[:, :, block.keys]), queries.shape[1] // group
            scores[:, :, -size:] += _mask(QUERIES, group)[: size * group, :size]
            weights = torch.softmax(scores, -1, out=scores).to(q.dtype)
            _unfold_into(out[block.queries], torch.bmm(weights, values[:, block.keys]))
            kept += queries, weights
        ctx.save_for_backward(k, v, *kept)
        ctx.plan = q.shape, scale, seen, blocks
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None, None]:
        (k, v, *kept), (shape, scale, seen, blocks) = ctx.saved_tensors, ctx.plan
        keys, values = (x.index_select(0, seen).transpose(0, 1) for x in (k * scale, v))
        q_grad, keys_grad, values_grad = k.new_empty(shape), torch.zeros_like(keys), torch.zeros_like(values)
        for block, queries, weights in zip(blocks, kept[::2], kept[1::2], strict=True):
            slopes = _fold(grad[block.queries], len(keys))
            values_grad[:, block.keys].baddbmm_(weights.mT, slopes)
            slopes = torch._softmax_backward_data(torch.bmm(slopes, values[:, block.keys].mT), weights, -1, k.dtype)
            keys_grad[:, block.keys].baddbmm_(slopes.mT, queries, alpha=scale)
            _unfold_into(q_grad[block.queries], torch.bmm(slopes, keys[:, block.keys]))
        k_grad, v_grad = (
            torch.zeros(x.shape).index_add_(0, seen, each.transpose(0, 1).float())
            for x, each in ((k, keys_grad), (v, values_grad))
        )
        return q_grad, k_grad, v_grad, None, None, None
