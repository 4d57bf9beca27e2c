"""Attention by blocks of queries, so that no mask grows with the square of a sequence's length."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

QUERIES_AT_ONCE = 256


class Blockwise:
    """The fallback kernel, for any device and dtype: torch's SDPA. The backward pass recomputes each block."""

    name = "blockwise attention"
    pads_queries = False
    _splits_all = True  # SDPA may fall back on its math kernel, which materialises all scores even with no mask

    def __init__(
        self,
        query_lengths: list[int],
        key_lengths: list[int],
        device: torch.device,
        scale: float | None,
        window: int | None,
    ) -> None:
        self._lengths = list(zip(query_lengths, key_lengths, strict=True))
        self._scale, self._window = scale, window

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        q, k, v = map(_heads_first, (q, k, v))
        blocks = [self._block(q[:, :, queries], k[:, :, keys], v[:, :, keys]) for queries, keys in self._blocks()]
        results = ([_tokens_first(part) for part in parts] for parts in zip(*blocks, strict=True))
        return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in results]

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
        """Tensors are [1, heads, tokens, head size]."""
        mask = _mask(q, k, self._window)
        # CUDA's only fused kernel that takes a mask needs as many key heads as query heads.
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return (F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=self._scale),)

    def _block_backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor]) -> tuple[Tensor, ...]:
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        with torch.enable_grad():
            return torch.autograd.grad(self._block(q, k, v), (q, k, v), grad)


class CpuFlash(Blockwise):
    """The kernel behind SDPA on a CPU. Called directly, it returns its logsumexp, so no block is recomputed."""

    name = "the CPU's flash attention"
    _splits_all = False

    def _block(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        mask = _mask(q, k, self._window)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, is_causal=mask is None, attn_mask=mask, scale=self._scale
        )

    def _block_backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor]) -> tuple[Tensor, ...]:
        mask = _mask(q, k, self._window)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            grad, q, k, v, *saved, 0.0, mask is None, attn_mask=mask, scale=self._scale
        )


def _heads_first(x: Tensor) -> Tensor:
    """The kernels ignore the last dimension's stride, so it must be 1."""
    return (x if x.stride(-1) == 1 else x.contiguous()).transpose(0, 1)[None]


def _tokens_first(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def _needs_mask(queries: int, keys: int, window: int | None) -> bool:
    """SDPA's `is_causal` aligns the first query with the first key, and knows no window."""
    return queries != keys or bool(window and window < keys)


def _mask(q: Tensor, k: Tensor, window: int | None) -> Tensor | None:
    """A block's additive causal mask, in which the last query is aligned with the last key."""
    queries, keys = q.shape[2], k.shape[2]
    if not _needs_mask(queries, keys, window):
        return None
    mask = q.new_full((queries, keys), -math.inf).triu_(keys - queries + 1)
    if window and window < keys:
        mask += q.new_full((queries, keys), -math.inf).tril_(keys - queries - window)
    return mask
