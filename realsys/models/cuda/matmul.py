"""Products of 16-bit matrices that cuBLAS writes, or adds to a sum, in float32 without rounding them first."""

import functools

import torch
from torch import Tensor

from realsys.models.cuda.transfer import upload
from realsys.models.trial import check_close, passes_trial


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    return torch.mm(a, b, out_dtype=torch.float32)


def add_float32_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    torch.addmm(total, a, b, out_dtype=torch.float32, out=total)


@functools.cache
def has_float32_product(device: torch.device, dtype: torch.dtype) -> bool:
    def trial() -> None:
        a, b = _operands(device, dtype)
        check_close(float32_product(a, b.T), a.float() @ b.float().T, 1e-5)

    return passes_trial("the output head's float32 product", "its weight is converted a tile at a time", trial)


@functools.cache
def can_add_float32_product(device: torch.device, dtype: torch.dtype) -> bool:
    """Older releases of torch want the sum in the operands' dtype."""

    def trial() -> None:
        a, b = _operands(device, dtype)
        add_float32_product(total := torch.ones(64, 64, device=device), a.T, b)
        check_close(total, a.float().T @ b.float() + 1, 1e-5)

    return passes_trial("gradient accumulation inside the product", "it takes a pass of its own", trial)


def _operands(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    a, b = upload(torch.randn(2, 24, 64, generator=torch.Generator().manual_seed(0)), device, dtype)
    return a, b
