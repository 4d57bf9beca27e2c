"""torch's two CUDA kernels for causal attention over sequences of different lengths.

Their operators are called directly. `torch.nn.attention.varlen` wraps the same flash kernel, but its arguments change
from release to release, and it returns too little for a backward pass that gathers the keys again.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from realsys.models.attention_options import AttentionOptions
from realsys.models.cuda.transfer import upload

_CAUSAL_FROM_BOTTOM_RIGHT = 2  # the memory-efficient kernel's `custom_mask_type`


class _Varlen:
    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], device: torch.device, options: AttentionOptions
    ) -> None:
        sums = [[0, *itertools.accumulate(lengths)] for lengths in (query_lengths, key_lengths)]
        # Both kernels take these four in this order: cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k.
        self._bounds = (*upload(sums, device, torch.int32), max(query_lengths), max(key_lengths))
        self._query_lengths, self._scale, self._window = query_lengths, options.scale, options.window


class Flash(_Varlen):
    """FlashAttention-2. Its causal mask aligns the last query with the last key."""

    name = "flash attention"
    pads_queries = False

    @staticmethod
    def supports(dtype: torch.dtype, head_size: int) -> bool:
        return dtype in (torch.float16, torch.bfloat16) and head_size % 8 == 0 and head_size <= 256

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        inputs = (x.contiguous() for x in (q, k, v))
        out, logsumexp, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
            *inputs, *self._bounds, 0.0, not self._window, False, **self._options
        )
        return [out, logsumexp, rng_state, unused]

    def logsumexp(self, saved: list[Tensor]) -> Tensor:
        return saved[1].T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, logsumexp, rng_state, unused = saved
        inputs = (x.contiguous() for x in (grad, q, k, v))
        return torch.ops.aten._flash_attention_backward(
            *inputs, out, logsumexp, *self._bounds, 0.0, not self._window, rng_state, unused, **self._options
        )

    @property
    def _options(self) -> dict[str, Any]:
        # Always pass `window_size_right`. Without it, a call with one query per sequence takes a decoding shortcut,
        # whose logsumexp has a layout that the backward kernel does not read.
        left = self._window - 1 if self._window else -1
        return {"scale": self._scale, "window_size_left": left, "window_size_right": 0}


class MemoryEfficient(_Varlen):
    """The kernel from xFormers, for float32 and for GPUs older than Ampere. It does not support GQA."""

    name = "memory-efficient attention"
    pads_queries = True

    @staticmethod
    def supports(dtype: torch.dtype, head_size: int) -> bool:
        return dtype is not torch.float64 and head_size * dtype.itemsize % 16 == 0

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        out, logsumexp, seed, offset, _, _ = torch.ops.aten._efficient_attention_forward(
            *self._inputs(q, k, v), None, *self._bounds, 0.0, _CAUSAL_FROM_BOTTOM_RIGHT, True,
            scale=self._scale, window_size=self._window,
        )  # fmt: skip
        return [out[0], logsumexp, seed, offset]

    def logsumexp(self, saved: list[Tensor]) -> Tensor:
        """The kernel's own is [sequences, heads, padded queries]."""
        return torch.cat([padded[:, :length].T for padded, length in zip(saved[1], self._query_lengths, strict=True)])

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, saved: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, logsumexp, seed, offset = saved
        q_grad, k_grad, v_grad, _ = torch.ops.aten._efficient_attention_backward(
            grad.contiguous()[None], *self._inputs(q, k, v), None, out[None], *self._bounds, logsumexp,
            0.0, seed, offset, _CAUSAL_FROM_BOTTOM_RIGHT, False, scale=self._scale, window_size=self._window,
        )  # fmt: skip
        k_grad, v_grad = (x[0].unflatten(1, (k.shape[1], -1)).sum(2) for x in (k_grad, v_grad))
        return q_grad[0], k_grad, v_grad

    @staticmethod
    def _inputs(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        return [x.contiguous()[None] for x in (q, k, v)]
