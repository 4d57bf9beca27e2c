"""Decoding sequences attend to the KV cache's pages where they lie."""

from collections.abc import Callable

import torch
from torch import Tensor

from realsys.serving.kernels.compiler import compiled


def paged_attention(pages: Tensor, query_heads: int) -> Callable[..., Tensor] | None:
    """For `pages` of [..., key heads, 2, tokens, head size], if it can be had on this machine."""
    heads, _, block, size = pages.shape[-4:]
    if not pages.is_cpu or size % 16 or pages.dtype not in (torch.float32, torch.bfloat16):
        return None
    shape = {"BLOCK": block, "HEADS": heads, "GROUP": query_heads // heads, "SIZE": size}
    if not (kernel := compiled("attention", "ppppppplllfl", BFLOAT16=pages.dtype is torch.bfloat16, **shape)):
        return None

    def attend(
        layer: Tensor, q: Tensor, k: Tensor, v: Tensor, tables: Tensor, lengths: Tensor, scale: float, window: int
    ) -> Tensor:
        """Store `k` and `v` as the last of each sequence's `lengths` tokens, and attend to all of them."""
        assert q.shape == (len(tables), query_heads, size) and k.shape == v.shape == (len(tables), heads, size)
        q, k, v = (x.to(layer.dtype).contiguous() for x in (q, k, v))
        out = torch.empty_like(q)
        places = (x.data_ptr() for x in (q, k, v, out, layer, tables, lengths))
        kernel(*places, *tables.shape, window, scale, torch.get_num_threads())
        return out

    return attend
