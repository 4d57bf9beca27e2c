"""The trainer's Triton kernels as torch operators, which import Triton when they first run.

All tensors must be contiguous. Triton launches on the thread's current device, so each launch sets that.
"""

import math

import torch
from torch import Tensor


@torch.library.custom_op("realsys::softmax_gradient", mutates_args=("out", "stats"))
def softmax_gradient(logits: Tensor, targets: Tensor, temperature: float, out: Tensor, stats: Tensor) -> None:
    """For each row of float32 `logits`, write `total * (softmax - one_hot(target))` to `out`.

    `out` is float32 or bfloat16: float16 lacks the range. `stats` gets three float32 numbers a row: the target's
    log-probability, the entropy, and that total.
    """
    from realsys.models.cuda import training_kernels as kernels

    rows, width = logits.shape
    with torch.cuda.device_of(logits):
        kernels.softmax[(rows,)](logits, targets, out, stats, 1 / temperature, width, **kernels.SOFTMAX_OPTIONS)


@torch.library.custom_op("realsys::swiglu", mutates_args=("out",))
def swiglu(gates: Tensor, ups: Tensor, out: Tensor) -> None:
    """Write `silu(gates) * ups` to `out`."""
    from realsys.models.cuda import training_kernels as kernels

    grid = (math.ceil(out.numel() / kernels.SWIGLU_OPTIONS["BLOCK"]),)
    with torch.cuda.device_of(out):
        kernels.swiglu[grid](gates, ups, out, out.numel(), **kernels.SWIGLU_OPTIONS)


@torch.library.custom_op("realsys::swiglu_backward", mutates_args=("gates", "ups", "grad"))
def swiglu_backward(gates: Tensor, ups: Tensor, grad: Tensor) -> None:
    """In place: `gates` and `ups` become their gradients, and `grad` becomes `silu(gates) * ups`."""
    from realsys.models.cuda import training_kernels as kernels

    grid = (math.ceil(grad.numel() / kernels.SWIGLU_OPTIONS["BLOCK"]),)
    with torch.cuda.device_of(grad):
        kernels.swiglu_backward[grid](gates, ups, grad, grad.numel(), **kernels.SWIGLU_OPTIONS)
