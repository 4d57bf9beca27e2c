"""A linear layer for the few rows of a decode step, where torch spends a third of its time packing the weights."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models.cpu import Kernels, kernels_for

Forward = Callable[[Tensor], Tensor]

SMALLEST = 1 << 16  # elements in a weight; for a smaller one, the call's overhead dominates
_ROWS = range(4, 193)  # outside these, torch is as fast
_CACHED = 1 << 18  # input elements that fit in a core's cache
_PACKED_FOR_ROWS = 64  # a hint: any number of rows can use the result


def fast_linear(weight: Tensor, bias: Tensor | None) -> Forward | None:
    """A faster forward function for this layer on this machine, or None. The tensors must not change afterwards."""
    if not weight.is_cpu or weight.numel() < SMALLEST or not weight.is_contiguous():
        return None
    streams = weight.dtype is torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if streams and (kernel := kernels_for("linear", weight)):
        return functools.partial(_streamed, kernel, weight, bias)
    return prepacked(weight, bias)


def prepacked(weight: Tensor, bias: Tensor | None) -> Forward | None:
    """A second copy of the weight, in the order in which oneDNN reads it."""
    ops = torch.ops.mkldnn
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    if weight.dtype is not torch.float32 and not (weight.dtype is torch.bfloat16 and ops._is_mkldnn_bf16_supported()):
        return None
    packed, multiply = ops._reorder_linear_weight(weight, _PACKED_FOR_ROWS), ops._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "")


def _streamed(kernel: Kernels, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    (n, k), size = weight.shape, x.numel()
    if size // k not in _ROWS or size > _CACHED or x.dtype is not torch.float32 or x.shape[-1] != k:
        return F.linear(x, weight, bias)
    x, y, scratch = x.contiguous(), x.new_empty(*x.shape[:-1], n), x.new_empty(size + 16 * k)
    kernel("linear", x, weight, y, scratch, size // k, n, k)
    return y if bias is None else y.add_(bias)
