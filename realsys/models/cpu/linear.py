"""Products that read the weights in place. torch packs them first, which takes a third of a decode step's time."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from realsys.models.cpu import LANES, NARROWEST, Kernels, kernels_for

Forward = Callable[[Tensor], Tensor]

SMALLEST = 1 << 16  # elements in a weight; for a smaller one, the call's overhead dominates
_ROWS = range(4, 193)  # outside these, torch is as fast
_CACHED = 1 << 18  # input elements that fit in a core's cache
_MOST_AVX2 = 1 << 19  # input elements; with more, packing the weights pays off
_PACKED_FOR_ROWS = 64  # a hint: any number of rows can use the result


def fast_linear(weight: Tensor, bias: Tensor | None) -> Forward | None:
    """A faster forward function for this layer on this machine, or None. The tensors must not change afterwards."""
    if not weight.is_cpu or weight.numel() < SMALLEST or not weight.is_contiguous():
        return None
    if weight.dtype is torch.float32:
        streams = torch.backends.cpu.get_cpu_capability() == "AVX512"
        if streams and (kernel := kernels_for("linear", weight)):
            return functools.partial(_streamed, kernel, weight, bias)
        if kernel := avx2_kernel(weight):
            return functools.partial(_streamed_avx2, kernel, weight, bias)
    elif not torch.cpu._is_amx_tile_supported() and (kernel := bfloat16_kernel(weight)):  # oneDNN can use AMX
        return functools.partial(_streamed_pairs, kernel, weight, bias)
    return prepacked(weight, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, for weights that change. Where no graph is recorded, as in a `Function`, a kernel may compute it."""
    if weight.is_cpu and not torch.is_grad_enabled() and (kernel := avx2_kernel(weight)):
        return _streamed_avx2(kernel, weight, bias, x)
    return F.linear(x, weight, bias)


def bfloat16_kernel(weight: Tensor) -> Kernels | None:
    """linear.c, where the CPU multiplies pairs of bfloat16 into float32 sums."""
    width = weight.shape[1]
    suits = weight.dtype is torch.bfloat16 and weight.is_contiguous() and width >= NARROWEST and width % 2 == 0
    return kernels_for("linear", weight) if suits and torch.cpu._is_avx512_bf16_supported() else None


def bfloat16_product(kernel: Kernels, x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`x @ weight.T` in `dtype`: bfloat16, or float32 for the sums as they are."""
    (n, k), x = weight.shape, x.contiguous()
    rows, most, rounded = x.numel() // k, max(LANES, _CACHED // k // LANES * LANES), dtype is torch.bfloat16
    y = torch.empty(*x.shape[:-1], n, dtype=dtype)
    scratch = torch.empty((min(rows, most) + LANES) * k // 2, dtype=torch.float32)
    if rows <= most:
        kernel("linear", x, weight, y, scratch, rows, n, k // 2, rounded)
    else:
        for part, out in zip(x.view(-1, k).split(most), y.view(-1, n).split(most), strict=True):
            kernel("linear", part, weight, out, scratch, len(part), n, k // 2, rounded)
    return y


def _streamed_pairs(kernel: Kernels, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if x.dtype is not weight.dtype or x.shape[-1] != weight.shape[1]:
        return F.linear(x, weight, bias)
    if bias is None:
        return bfloat16_product(kernel, x, weight, x.dtype)
    return bfloat16_product(kernel, x, weight, torch.float32).add_(bias).to(x.dtype)  # rounded once, as by torch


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
    kernel("linear", x, weight, y, scratch, size // k, n, k, False)
    return y if bias is None else y.add_(bias)


def avx2_kernel(weight: Tensor) -> Kernels | None:
    """linear_avx2.c, for a layer's or all experts' float32 weights, on a CPU without AVX-512."""
    suits = weight.dtype is torch.float32 and weight.numel() >= SMALLEST and weight.shape[-1] % 2 == 0
    if suits and weight.is_contiguous() and torch.backends.cpu.get_cpu_capability() == "AVX2":
        return kernels_for("linear_avx2", weight)
    return None


def _streamed_avx2(kernel: Kernels, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    (n, k), size = weight.shape, x.numel()
    if not 0 < size <= _MOST_AVX2 or x.dtype is not torch.float32 or x.shape[-1] != k:
        return F.linear(x, weight, bias)
    x, y, scratch = x.contiguous(), x.new_empty(*x.shape[:-1], n), x.new_empty(size + 8 * k)
    kernel("linear", x, weight, y, scratch, size // k, n, k // 2)
    return y if bias is None else y.add_(bias)
