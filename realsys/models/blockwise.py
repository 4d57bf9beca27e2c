"""Attention by blocks of queries, so that no mask grows with the square of a sequence's length."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from realsys.models.attention_options import AttentionOptions

QUERIES_AT_ONCE = 256


class Blockwise:
    """The fallback kernel, for any device and dtype, and the only one with a soft cap. It computes in float32 or wider.

    The backward pass recomputes each block's scores.
    """

    name = "blockwise attention"
    pads_queries = False
    _splits_all = True  # a block's scores are held in memory

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], device: torch.device, options: AttentionOptions
    ) -> None:
        self._lengths = list(zip(query_lengths, key_lengths, strict=True))
        self._options, self._scale, self._window = options, options.scale, options.window

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        q, k, v = map(_heads_first, (q, k, v))
        blocks = [self._block(q[:, :, queries], k[:, :, keys], v[:, :, keys]) for queries, keys in self._blocks()]
        results = ([_tokens_first(part) for part in parts] for parts in zip(*blocks, strict=True))
        return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in results]

    def logsumexp(self, saved: list[Tensor]) -> Tensor:
        return saved[1]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = torch.promote_types(q.dtype, torch.float32)
        totals = torch.empty_like(q), torch.zeros_like(k, dtype=wide), torch.zeros_like(v, dtype=wide)
        q_total, k_total, v_total = map(_heads_first, totals)
        # A CPU's backward kernel is twice as fast in float32 as in bfloat16.
        grad, q, k, v, *saved = (_heads_first(x.to(wide) if x.is_cpu else x) for x in (grad, q, k, v, *saved))
        for queries, keys in self._blocks():
            inputs = grad[:, :, queries], q[:, :, queries], k[:, :, keys], v[:, :, keys]
            q_grad, k_grad, v_grad = self._block_backward(*inputs, [x[:, :, queries] for x in saved])
            q_total[:, :, queries].copy_(q_grad)
            k_total[:, :, keys].add_(k_grad)
            v_total[:, :, keys].add_(v_grad)
        return totals

    def _blocks(self) -> Iterator[tuple[slice, slice]]:
        """Each block's queries, and the keys that any of them sees."""
        window = self._window
        query_start = key_start = 0
        for queries, keys in self._lengths:
            step = QUERIES_AT_ONCE if self._splits_all or _needs_mask(queries, keys, window) else queries
            past = keys - queries
            for start in range(0, queries, step):
                end = min(start + step, queries)
                oldest = max(0, past + start - window + 1) if window else 0
                yield slice(query_start + start, query_start + end), slice(key_start + oldest, key_start + past + end)
            query_start += queries
            key_start += keys

    def _block(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        """The output and the logsumexp. Tensors are [1, heads, tokens, head size]."""
        scores = self._masked(self._scores(q, k), k)
        top = scores.amax(-1, keepdim=True)
        weights = scores.sub_(top).exp_()
        total = weights.sum(-1, keepdim=True)
        out = (_by_kv_head(weights, k) @ v.to(weights.dtype)).view(q.shape) / total
        return out.to(q.dtype), (top + total.log()).squeeze(-1)

    def _block_backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor]) -> tuple[Tensor, ...]:
        out, logsumexp = saved
        grad, q, k, v = (x.to(logsumexp.dtype) for x in (grad, q, k, v))
        scores, cap = self._scores(q, k), self._options.softcap
        d_scores = (_by_kv_head(grad, k) @ v.mT).view(scores.shape).sub_((grad * out).sum(-1, keepdim=True))
        if cap:
            d_scores.mul_((scores / cap).square_().neg_().add_(1))
        weights = self._masked(scores, k).sub_(logsumexp[..., None]).exp_()
        d_scores, scale = _by_kv_head(d_scores.mul_(weights), k), self._options.scale_for(q)
        v_grad = _by_kv_head(weights, k).mT @ _by_kv_head(grad, k)
        return (d_scores @ k).view(q.shape) * scale, d_scores.mT @ _by_kv_head(q, k) * scale, v_grad

    def _scores(self, q: Tensor, k: Tensor) -> Tensor:
        wide, cap = torch.promote_types(q.dtype, torch.float32), self._options.softcap
        scaled = q.to(wide) * (self._options.scale_for(q) / (cap or 1))
        scores = (_by_kv_head(scaled, k) @ k.to(wide).mT).view(*q.shape[:3], -1)
        return scores.tanh_().mul_(cap) if cap else scores

    def _masked(self, scores: Tensor, k: Tensor) -> Tensor:
        return scores.add_(_mask(scores, k, self._window))


class CpuFlash(Blockwise):
    """The kernel behind SDPA on a CPU. Called directly, it returns its logsumexp."""

    name = "the CPU's flash attention"
    _splits_all = False

    def _block(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        mask = _mask(q, k, self._window) if _needs_mask(q.shape[2], k.shape[2], self._window) else None
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, is_causal=mask is None, attn_mask=mask, scale=self._scale
        )

    def _block_backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor]) -> tuple[Tensor, ...]:
        mask = _mask(q, k, self._window) if _needs_mask(q.shape[2], k.shape[2], self._window) else None
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad, q, k, v, *saved, 0.0, mask is None, attn_mask=mask, scale=self._scale
        )


def _heads_first(x: Tensor) -> Tensor:
    """The kernels ignore the last dimension's stride, so it must be 1."""
    return (x if x.stride(-1) == 1 else x.contiguous()).transpose(0, 1)[None]


def _by_kv_head(x: Tensor, k: Tensor) -> Tensor:
    """Stack the rows of the query heads that share a KV head, so that no key is copied for each of them."""
    return x.reshape(1, k.shape[1], -1, x.shape[-1])


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def _needs_mask(queries: int, keys: int, window: int | None) -> bool:
    """SDPA's `is_causal` aligns the first query with the first key, and knows no window."""
    return queries != keys or bool(window and window < keys)


def _mask(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    """A block's additive causal mask, in which the last query is aligned with the last key."""
    queries, keys = q.shape[2], k.shape[2]
    mask = q.new_full((queries, keys), -math.inf).triu_(keys - queries + 1)
    if window and window < keys:
        mask += q.new_full((queries, keys), -math.inf).tril_(keys - queries - window)
    return mask
