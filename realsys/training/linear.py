"""Linear layers that add their weights' gradients straight to the step's sums, which saves a pass over each."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from realsys.models.elementwise import layer_kernels, replace_forward
from realsys.models.kernels import LANES, Kernels

Sums = dict[Tensor, Tensor]  # for each weight that is trained, its float32 gradient


def sum_in_place(stack: Any, sums: Sums) -> None:
    for module in stack.modules():
        if type(module) is nn.Embedding:
            module.sparse = True
        elif type(module) is nn.Linear and module.weight in sums:
            vars(module)["forward"] = functools.partial(_linear, module, sums[module.weight])
        elif _is_gated(module) and (run := layer_kernels(module.gate_proj.weight)):
            replace_forward(module, functools.partial(_gated, run, sums), module.gate_proj.weight)


def add_product(total: Tensor | None, a: Tensor, b: Tensor) -> None:
    if total is None:
        return
    if total.dtype is a.dtype:
        total.addmm_(a, b)
    elif total.is_contiguous() and total.numel() % LANES == 0 and (run := layer_kernels(b)):
        run("add_to", total, a @ b, total.numel())
    else:
        total += a @ b


def _linear(module: nn.Linear, total: Tensor, x: Tensor) -> Tensor:
    return _Linear.apply(x, module.weight, module.bias, total)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.total = total
        return F.linear(x, weight, bias)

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


def _gated(run: Kernels, sums: Sums, module: Any, x: Tensor) -> Tensor:
    weights = module.gate_proj.weight, module.up_proj.weight, module.down_proj.weight
    return _Gated.apply(x.flatten(0, -2), *weights, [sums.get(weight) for weight in weights], run).view(x.shape)


class _Gated(torch.autograd.Function):
    """`down(silu(gate(x)) * up(x))`, which keeps two of its four wide activations and goes back in their place."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, up: Tensor, down: Tensor, totals: list[Tensor | None], run: Kernels
    ) -> Tensor:
        gates, ups = x @ gate.T, x @ up.T
        ctx.save_for_backward(x, gate, up, down, gates, ups)
        ctx.totals, ctx.run = totals, run
        run("gate", gates, ups, inner := torch.empty_like(ups), ups.numel())
        return inner @ down.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, up, down, gates, ups = ctx.saved_tensors
        ctx.run("gate_back", gates, ups, inner := grad @ down, ups.numel())
        torch.autograd.graph.increment_version([gates, ups])  # they are gradients now, so a second pass must fail
        for total, (a, b) in zip(ctx.totals, [(gates.T, x), (ups.T, x), (grad.T, inner)], strict=True):
            add_product(total, a, b)
        return (gates @ gate).addmm_(ups, up), None, None, None, None, None
