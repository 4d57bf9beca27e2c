"""Grouped products on a CPU: a C kernel while each expert has few rows, and otherwise a product for each expert."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from realsys.models.cpu import kernels_for
from realsys.models.cpu.linear import avx2_kernel

SMALLEST = 1 << 16  # elements in all experts' weights; below this, the kernel saves less than compiling it takes
_MAX_ROWS = 64  # of the mean expert. With more, repacking the weights pays off
# Weights with a side as short as this, such as LoRA's, are multiplied in float32. In bfloat16, oneDNN builds a kernel
# for each number of rows, which takes longer than such a product.
_NARROW = 64


def product(rows: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    experts, outputs, inputs = weight.shape
    out = rows.new_empty(len(rows), outputs)
    few = len(rows) <= _MAX_ROWS * experts
    if few and (run := avx2_kernel(weight)):
        scratch = rows.new_empty(len(rows) + 8 * experts, inputs)
        run("grouped", rows, weight, out, scratch, ends, experts, outputs, inputs // 2)
        return out
    fits = weight.is_contiguous() and outputs % 4 == 0 and inputs % 32 == 0 and weight.numel() >= SMALLEST
    if fits and few and (run := kernels_for("experts", weight)):
        run("product", rows, weight, out, ends, experts, outputs, inputs)
        return out
    if _is_narrow(weight, rows):
        return product(rows.float(), weight.float(), ends).to(rows.dtype)
    for expert, span in _spans(ends):
        torch.mm(rows[span], weight[expert].T, out=out[span])
    return out


def add_weight_gradient(total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
    if _is_narrow(total, rows):
        in_float32 = torch.zeros_like(total, dtype=torch.float32)
        add_weight_gradient(in_float32, grad.float(), rows.float(), ends)
        total += in_float32
        return
    for expert, span in _spans(ends):
        if total.dtype is grad.dtype:
            total[expert].addmm_(grad[span].T, rows[span])
        else:
            total[expert].add_(grad[span].T @ rows[span])


def _is_narrow(weight: Tensor, rows: Tensor) -> bool:
    return rows.dtype is not torch.float32 and min(weight.shape[1:]) <= _NARROW


def _spans(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """The experts that have rows, and those rows."""
    bounds = enumerate(itertools.pairwise([0, *ends.tolist()]))
    return ((expert, slice(start, end)) for expert, (start, end) in bounds if end > start)
