"""The grouped product: rows that are sorted by expert, each multiplied by its own expert's matrix."""

from typing import Any

import torch
from torch import Tensor

from realsys.models.cpu import experts as cpu
from realsys.models.cuda import experts as cuda
from realsys.models.cuda.transfer import upload
from realsys.models.trial import check_close


def grouped_product(rows: Tensor, weight: Tensor, ends: Tensor, total: Tensor | None = None) -> Tensor:
    """`rows[i] @ weight[e].T` for each row `i` from `ends[e - 1]` to `ends[e]`, where `ends` is int32.

    With `total`, the weight's gradient is added to that and not given to autograd. An expert without rows gets a
    gradient of 0, never None, so that all of FSDP's ranks reduce the same parameters.
    """
    if torch.is_grad_enabled():
        return _GroupedProduct.apply(rows.contiguous(), weight, ends, total)
    return _backend(rows).product(rows.contiguous(), weight, ends)


def _backend(rows: Tensor) -> Any:
    return cuda if rows.is_cuda else cpu


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, ends: Tensor, total: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight, ends)
        ctx.total = total
        return _backend(rows).product(rows, weight, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, ends = ctx.saved_tensors
        backend, grad, returned = _backend(grad), grad.contiguous(), None
        if ctx.needs_input_grad[1]:
            returned = torch.zeros_like(weight) if ctx.total is None else None
            backend.add_weight_gradient(returned if ctx.total is None else ctx.total, grad, rows, ends)
        return backend.product(grad, weight.mT, ends) if ctx.needs_input_grad[0] else None, returned, None, None


def check_grouped_product(device: torch.device, dtype: torch.dtype) -> None:
    """Compare the product and both gradients with plain float32 products, for few rows and many, and an idle expert."""
    generator = torch.Generator().manual_seed(0)
    for split, count in ((3, 20), (70, 200)):
        shapes = (count, 64), (3, 128, 64), (count, 128)
        values = [upload(torch.randn(shape, generator=generator), device, dtype) for shape in shapes]
        sides = []
        for grouped in (True, False):
            rows, weight, grad = (each.to(dtype if grouped else torch.float32, copy=True) for each in values)
            rows, weight = rows.requires_grad_(), weight.requires_grad_()
            if grouped:
                out = grouped_product(rows, weight, upload([split, split, count], device, torch.int32))
            else:
                out = torch.cat([rows[:split] @ weight[0].T, rows[split:] @ weight[2].T])
            sides.append([out, *torch.autograd.grad(out, (rows, weight), grad)])
        for found, expected in zip(*sides, strict=True):
            check_close(found, expected, 1e-5 if dtype is torch.float32 else 1e-2)
