"""The plain attention kernel: torch's SDPA on a block of queries at a time, for any device and dtype."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

QUERIES_AT_ONCE = 256  # a mask has at most this many rows, so its size is linear in the length


class Blockwise:
    """It saves no mask for the backward pass, which computes each block again."""

    name = "blockwise attention"
    pads_queries = False

    def __init__(self, query_lengths: list[int], key_lengths: list[int], device: torch.device) -> None:
        self._lengths, self._device = list(zip(query_lengths, key_lengths, strict=True)), device

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> list[Tensor]:
        parts = [_sdpa(q[queries], k[keys], v[keys], scale, window) for queries, keys in self._blocks(window)]
        return [torch.cat(parts) if len(parts) > 1 else parts[0]]

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        saved: list[Tensor],
        scale: float | None,
        window: int | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        wide = torch.promote_types(q.dtype, torch.float32)
        dtype = wide if q.is_cpu else q.dtype  # a CPU's backward kernel is twice as fast in float32 as in bfloat16
        q_grad, k_grad, v_grad = torch.empty_like(q), torch.zeros_like(k, dtype=wide), torch.zeros_like(v, dtype=wide)
        for queries, keys in self._blocks(window):
            block = [x.detach().to(dtype).requires_grad_() for x in (q[queries], k[keys], v[keys])]
            with torch.enable_grad():
                out = _sdpa(block[0], block[1], block[2], scale, window)
            grads = torch.autograd.grad(out, block, grad[queries].to(dtype))
            q_grad[queries] = grads[0]
            k_grad[keys].add_(grads[1])
            v_grad[keys].add_(grads[2])
        return q_grad, k_grad, v_grad

    def _blocks(self, window: int | None) -> Iterator[tuple[slice, slice]]:
        """Each block's queries, and the keys that any of them sees."""
        query_start = key_start = 0
        for queries, keys in self._lengths:
            # A GPU may fall back on SDPA's math kernel, which makes all the scores even without a mask.
            whole = self._device.type == "cpu" and not _needs_mask(queries, keys, window)
            step, past = queries if whole else QUERIES_AT_ONCE, keys - queries
            for start in range(0, queries, step):
                end = min(start + step, queries)
                oldest = max(0, past + start - window + 1) if window else 0
                yield slice(query_start + start, query_start + end), slice(key_start + oldest, key_start + past + end)
            query_start += queries
            key_start += keys


def _needs_mask(queries: int, keys: int, window: int | None) -> bool:
    """SDPA's `is_causal` aligns the first query with the first key, and knows no window."""
    return queries != keys or bool(window and window < keys)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    queries, keys = len(q), len(k)
    mask = None
    if _needs_mask(queries, keys, window):
        mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril_(keys - queries)
        if window:
            mask.triu_(keys - queries - window + 1)
    if q.is_cuda:  # the only fused kernel that takes a mask there needs as many key heads as query heads
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return out.squeeze(0).transpose(0, 1)
