"""The output head, whose logits are float32 in the server and in the trainer.

bfloat16 has steps of 0.125 between 16 and 32, so rounding a logit there would change a probability by up to 6%.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from realsys.models.cpu.linear import bfloat16_kernel, bfloat16_product, linear
from realsys.models.cuda.matmul import float32_product, has_float32_product

_TILE = {"cpu": 1 << 18, "cuda": 1 << 24}  # weight elements cast to float32 at once; a core's cache holds 2^18


class LogitTransform(NamedTuple):
    """What a model does to the output of its head's linear layer: x becomes `cap * tanh(scale * x / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class Head(NamedTuple):
    """Turns hidden states into logits on the fast path."""

    weight: Tensor
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()

    def logits(self, hidden: Tensor) -> Tensor:
        """In float32, and not for autograd."""
        logits = float32_logits(hidden, self.weight)
        return self.transform.apply_(logits if self.bias is None else logits.add_(self.bias))

    def cap_derivative(self, logits: Tensor) -> Tensor | None:
        """The soft cap's derivative where it gave `logits`, in the weight's dtype. None if there is no cap."""
        if not (cap := self.transform.cap):
            return None
        derivative = torch.empty_like(logits, dtype=self.weight.dtype)
        return torch.addcmul(logits.new_ones(()), logits, logits, value=-(cap**-2), out=derivative)


def head_of(model: Any) -> Head:
    """For a model that `measure_logit_transform` has seen."""
    layer = model.get_output_embeddings()
    return Head(layer.weight, layer.bias, layer.logit_transform)


def measure_logit_transform(model: Any, row: Tensor, hidden: Tensor) -> bool:
    """Find the model's `LogitTransform`, and keep it on its head. Returns False if none gives the model's logits.

    Each family has config keys of its own for this, so the model is asked: its head's output is replaced by known
    numbers. `hidden` is the last hidden states of the tokens in `row`, of which there must be at least three.
    """
    layer, tiny, huge = model.get_output_embeddings(), 2.0**-30, 2.0**40
    if not isinstance(layer, torch.nn.Linear):
        return False
    known = torch.linspace(-50, 50, len(layer.weight), device=row.device).repeat(row.shape[1], 1)
    known[0], known[1] = tiny, huge
    inputs = []

    def replace(module: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
        inputs.append(args[0])
        return known[None].clone()

    with layer.register_forward_hook(replace):
        logits = model(input_ids=row, use_cache=False).logits[0].float()
    if len(inputs) != 1 or not torch.equal(inputs[0], hidden) or logits.shape != known.shape:
        return False
    scale, largest = float(logits[0, 0]) / tiny, float(logits[1, 0])
    # Undo float32's rounding in the model's own steps, so that a scale of 1 is found to be 1.
    transform = LogitTransform(1.0 if abs(scale - 1) < 1e-6 else scale, largest if largest < scale * huge / 2 else None)
    vars(layer)["logit_transform"] = transform
    return torch.allclose(transform.apply_(known), logits, rtol=1e-5, atol=0)


def float32_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """`hidden @ weight.T`, summed and returned in float32. `hidden` is [..., hidden size].

    The first call for a GPU runs a trial. Later ones never wait for the device, so a CUDA graph can capture them.
    """
    if weight.dtype.itemsize > 2:
        return linear(hidden, weight)
    rows = hidden.reshape(-1, hidden.shape[-1])
    logits = _Logits.apply(rows, weight) if torch.is_grad_enabled() else _product(rows, weight)
    return logits.view(*hidden.shape[:-1], len(weight))


def use_float32_logits(model: Any) -> None:
    """Make the model's own `forward` compute its logits in float32."""
    head = model.get_output_embeddings()
    if type(head) is torch.nn.Linear:
        vars(head)["forward"] = functools.partial(_head_forward, head)


def _head_forward(head: torch.nn.Linear, hidden: Tensor) -> Tensor:
    logits = float32_logits(hidden, head.weight)
    return logits if head.bias is None else logits + head.bias


def _product(hidden: Tensor, weight: Tensor) -> Tensor:
    if weight.is_cuda and has_float32_product(weight.device, weight.dtype):
        return float32_product(hidden, weight.T)
    if hidden.dtype is weight.dtype and (kernel := bfloat16_kernel(weight)):  # torch would round the sums
        return bfloat16_product(kernel, hidden, weight, torch.float32)
    logits = hidden.new_empty(len(hidden), len(weight), dtype=torch.float32)
    hidden, step = hidden.float(), max(1, _TILE["cuda" if weight.is_cuda else "cpu"] // weight.shape[1])
    for start in range(0, len(weight), step):
        torch.mm(hidden, weight[start : start + step].float().T, out=logits[:, start : start + step])
    return logits


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        return _product(hidden, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return grad @ weight if ctx.needs_input_grad[0] else None, grad.T @ hidden if ctx.needs_input_grad[1] else None
