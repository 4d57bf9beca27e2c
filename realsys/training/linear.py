"""Layers whose backward pass accumulates straight into the float32 gradients, which saves a pass over memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from realsys.models.cpu import LANES
from realsys.models.cpu.linear import linear
from realsys.models.cuda import training_ops
from realsys.models.cuda.matmul import add_float32_product, can_add_float32_product
from realsys.models.cuda.transfer import upload
from realsys.models.elementwise import layer_kernels, replace_forward
from realsys.models.experts import is_experts, sum_gradients_in
from realsys.models.trial import check_close, passes_trial

Sums = dict[Tensor, Tensor]  # for each weight that is trained, its float32 gradient


def sum_in_place(stack: Any, sums: Sums) -> None:
    weight = next(stack.parameters())
    if weight.is_cuda and weight.dtype is not torch.float32:
        can_add_float32_product(weight.device, weight.dtype)  # the trial runs now, not in the first backward pass
    for module in stack.modules():
        if "forward" in vars(module):  # already replaced, like the output head in stacks that include it
            continue
        if type(module) is nn.Embedding and module.weight in sums and module.max_norm is None:
            vars(module)["forward"] = functools.partial(_embedding, module, sums[module.weight])
        elif type(module) is nn.Linear and module.weight in sums:
            vars(module)["forward"] = functools.partial(_linear, module, sums[module.weight])
        elif is_experts(module):
            sum_gradients_in(module, sums)
        elif _is_gated(module) and (swiglu := _swiglu_for(module.gate_proj.weight)):
            replace_forward(module, functools.partial(_gated, swiglu, sums), module.gate_proj.weight)


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> None:
    """`total += a @ b`, for a float32 `total`."""
    if total is None:
        return
    if total.dtype is a.dtype:
        total.addmm_(a, b)
    elif total.is_cuda and can_add_float32_product(a.device, a.dtype):
        add_float32_product(total, a, b)
    elif total.is_contiguous() and total.numel() % LANES == 0 and (run := layer_kernels(b)):
        run("add_to", total, a @ b, total.numel())
    else:
        total += a @ b


def _embedding(module: nn.Embedding, total: Tensor, ids: Tensor) -> Tensor:
    return _Embedding.apply(ids, module.weight, module.padding_idx, total)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.padding, ctx.total = padding, total
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None, None]:
        ids, grad = ctx.saved_tensors[0].flatten(), grad.reshape(-1, grad.shape[-1]).float()
        if ctx.padding is not None:  # as in nn.Embedding, the padding token's row is not trained
            grad = grad.masked_fill((ids == ctx.padding)[:, None], 0)
        ctx.total.index_add_(0, ids, grad)
        return None, None, None, None


def _linear(module: nn.Linear, total: Tensor, x: Tensor) -> Tensor:
    return _Linear.apply(x, module.weight, module.bias, total)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.total = total
        return linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        grad = grad.reshape(-1, grad.shape[-1])
        add_product(ctx.total, grad.T, x.reshape(-1, x.shape[-1]))
        return (grad @ weight).view(x.shape), None, grad.sum(0) if ctx.needs_input_grad[2] else None, None


def _is_gated(module: Any) -> bool:
    parts = dict(module.named_children())
    return (
        isinstance(parts.pop("act_fn", None), nn.SiLU | SiLUActivation)
        and parts.keys() == {"gate_proj", "up_proj", "down_proj"}
        and all(type(part) is nn.Linear and part.bias is None for part in parts.values())
        and module.gate_proj.out_features % LANES == 0
        and not list(module.parameters(recurse=False))
    )


class _SwiGLU(NamedTuple):
    """A device's kernels, with the arguments of `training_ops.swiglu` and `training_ops.swiglu_backward`."""

    forward: Callable[[Tensor, Tensor, Tensor], None]
    backward: Callable[[Tensor, Tensor, Tensor], None]


def _swiglu_for(weight: Tensor) -> _SwiGLU | None:
    if weight.is_cuda and has_fused_swiglu(weight.device, weight.dtype):
        return _SwiGLU(training_ops.swiglu, training_ops.swiglu_backward)
    if run := layer_kernels(weight):
        return _SwiGLU(lambda *x: run("gate", *x, x[0].numel()), lambda *x: run("gate_back", *x, x[0].numel()))
    return None


@functools.cache
def has_fused_swiglu(device: torch.device, dtype: torch.dtype) -> bool:
    def trial() -> None:
        values = upload(2 * torch.randn(3, 1200, generator=torch.Generator().manual_seed(0)), device, dtype)
        gates, ups, grad = (x.to(torch.float32, copy=True) for x in values)
        expected = [F.silu(gates) * ups, torch.ops.aten.silu_backward(grad * ups, gates), grad * F.silu(gates)]
        gates, ups, grad = (x.clone() for x in values)
        training_ops.swiglu(gates, ups, out := torch.empty_like(ups))
        training_ops.swiglu_backward(gates, ups, grad)
        for ours, theirs in zip([out, gates, ups, grad], [*expected, expected[0]], strict=True):
            check_close(ours, theirs, 1e-5 if dtype is torch.float32 else 2e-2)

    return passes_trial("the Triton SwiGLU kernel", "transformers' own MLP runs, which keeps more activations", trial)


def _gated(swiglu: _SwiGLU, sums: Sums, module: Any, x: Tensor) -> Tensor:
    weights = module.gate_proj.weight, module.up_proj.weight, module.down_proj.weight
    return _Gated.apply(x.flatten(0, -2), *weights, [sums.get(weight) for weight in weights], swiglu).view(x.shape)


class _Gated(torch.autograd.Function):
    """`down(silu(gate(x)) * up(x))`. Saves two of its four wide activations, and overwrites them in backward."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, totals: list[Tensor | None], swiglu: _SwiGLU
    ) -> Tensor:
        gates, ups = linear(x, gate), linear(x, up)
        ctx.save_for_backward(x, gate, up, down, gates, ups)
        ctx.totals, ctx.swiglu = totals, swiglu
        swiglu.forward(gates, ups, inner := torch.empty_like(ups))
        return linear(inner, down)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, down, gates, ups = ctx.saved_tensors
        ctx.swiglu.backward(gates, ups, inner := grad @ down)
        torch.autograd.graph.increment_version([gates, ups])  # overwritten, so a second backward must fail
        for total, (a, b) in zip(ctx.totals, [(gates.T, x), (ups.T, x), (grad.T, inner)], strict=True):
            add_product(total, a, b)
        return (gates @ gate).addmm_(ups, up), None, None, None, None, None
