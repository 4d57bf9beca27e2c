"""Log-probabilities of chosen tokens, holding no more than a fixed number of logits however many tokens there are."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from realsys.models.cpu import LANES
from realsys.models.cuda.training_ops import softmax_gradient
from realsys.models.cuda.transfer import upload
from realsys.models.elementwise import layer_kernels
from realsys.models.head import Head, LogitTransform
from realsys.models.trial import check_close, passes_trial
from realsys.training.linear import add_product

LOGITS_AT_ONCE = 1 << 24  # on a CPU
# On a GPU, the bytes of a chunk's logits in the head's dtype. Each chunk reads and writes the head's whole float32
# gradient, so a chunk needs about a thousand rows for its matmul to outweigh that memory traffic.
GPU_CHUNK_BYTES = 640 << 20
CHUNKS_KEPT = 4  # chunks whose softmax is saved for the backward pass; the others are recomputed


def chunk_rows(vocabulary: int, dtype: torch.dtype, device: torch.device) -> int:
    """How many tokens' logits are computed at once."""
    if device.type == "cuda":
        return max(1, GPU_CHUNK_BYTES // (256 * vocabulary * dtype.itemsize)) * 256
    return max(256, LOGITS_AT_ONCE // vocabulary)


def chosen_logprobs(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    temperature: float,
    entropy_grad: bool = False,
    total: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability under `head.logits(hidden) / temperature`, and the entropy.

    With `total`, the gradient of the head's weight is added to that and not given to autograd.
    """
    kept = CHUNKS_KEPT if torch.is_grad_enabled() and not entropy_grad else 0
    logprobs, entropy = _ChunkedHead.apply(hidden, *head, targets, temperature, kept, total)
    return logprobs, entropy if entropy_grad else entropy.detach()


def from_logits(logits: Tensor, targets: Tensor, temperature: float, entropy_grad: bool) -> tuple[Tensor, Tensor]:
    """`chosen_logprobs` for a model that computes its own logits. The only full-size allocation is their gradient."""
    logprobs, entropy = _FromLogits.apply(logits, targets, temperature)
    return logprobs, entropy if entropy_grad else entropy.detach()


class _Softmax(NamedTuple):
    """The softmax of a chunk of logits. `total` is each row's denominator.

    `gradient` is `total * (softmax - one_hot(target))`. The other fields have one number for each row.
    """

    gradient: Tensor
    logprobs: Tensor
    entropy: Tensor
    total: Tensor


def _head_softmax(hidden: Tensor, head: Head, targets: Tensor, temperature: float) -> _Softmax:
    """Its `gradient` has been taken back through the head's soft cap."""
    logits, weight = head.logits(hidden), head.weight
    derivative = head.cap_derivative(logits)
    if weight.is_cuda and has_fused_softmax(weight.device, weight.dtype, len(weight)):
        softmax = _triton_softmax(logits, targets, temperature, weight.dtype)
    else:
        compiled = len(weight) % LANES == 0 and layer_kernels(weight)
        softmax = _softmax(logits, targets, temperature, weight.dtype, compiled)
    if derivative is not None:
        softmax.gradient.mul_(derivative)
    return softmax


def _softmax(logits: Tensor, targets: Tensor, temperature: float, dtype: torch.dtype, compiled: Any = None) -> _Softmax:
    """Overwrites the float32 `logits`. `compiled` is the kernels of layers.c for `dtype`, if there are any."""
    chosen = logits.gather(1, targets[:, None]).flatten()
    if compiled:
        powers = logits if dtype is logits.dtype else torch.empty_like(logits, dtype=dtype)
        compiled(
            "softmax", logits, powers, stats := logits.new_empty(len(logits), 3), *logits.shape, float(temperature)
        )
        top, total, moment = stats.unbind(1)
    else:
        top = logits.amax(1)
        powers = logits.sub_(top[:, None]).div_(temperature).exp()
        total, moment = powers.sum(1), logits.mul_(powers).nansum(1)
        powers = powers.to(dtype)
    logprobs = (chosen - top) / temperature - total.log()
    powers.scatter_(1, targets[:, None], (total * logprobs.expm1()).to(dtype)[:, None])
    return _Softmax(powers, logprobs, total.log() - moment / total, total)


def _triton_softmax(logits: Tensor, targets: Tensor, temperature: float, dtype: torch.dtype) -> _Softmax:
    gradient, stats = torch.empty_like(logits, dtype=dtype), logits.new_empty(len(logits), 3)
    softmax_gradient(logits, targets.contiguous(), temperature, gradient, stats)
    return _Softmax(gradient, *stats.unbind(1))


@functools.cache
def has_fused_softmax(device: torch.device, dtype: torch.dtype, vocabulary: int) -> bool:
    def trial() -> None:
        logits = 3 * torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(0))
        logits[2, 0] = -100  # a target so unlikely that the kernel takes its second pass
        logits, targets = upload(logits, device), upload([int(logits[0].argmax()), vocabulary - 1, 0], device)
        found = _triton_softmax(logits, targets, 0.7, dtype)
        expected = _softmax(logits, targets, 0.7, torch.float32)
        check_close(found.logprobs, expected.logprobs, 1e-5)
        check_close(found.entropy, expected.entropy, 1e-3)
        gradients = (side.gradient / side.total[:, None] for side in (found, expected))
        check_close(next(gradients), next(gradients), 1e-4 if dtype is torch.float32 else 1e-2)

    return passes_trial("the Triton softmax kernel", "torch computes the output head's softmax", trial)


def _logit_gradient(
    logits: Tensor, targets: Tensor, temperature: float, grad: Tensor, entropy: Tensor, entropy_grad: Tensor | None
) -> Tensor:
    """The gradient of the float32 `logits`, given those of the log-probability and entropy. Overwrites `logits`."""
    scale = grad[:, None] / temperature
    logits.div_(temperature)
    probabilities = logits.softmax(1)
    if entropy_grad is None:
        return probabilities.mul_(-scale).scatter_add_(1, targets[:, None], scale)
    # The entropy's derivative with respect to a logit is -p * (log p + entropy).
    bonus = entropy_grad[:, None] / temperature
    gradient = torch.xlogy(probabilities, probabilities, out=logits).mul_(-bonus)
    gradient.addcmul_(probabilities, scale + bonus * entropy[:, None], value=-1)
    return gradient.scatter_add_(1, targets[:, None], scale)


def row_slices(count: int, rows: int) -> list[slice]:
    return [slice(start, start + rows) for start in range(0, count, rows)]


class HeadGradients:
    """Sums the gradients of a head's weight and bias over chunks. The weight's goes to `total`, if there is one."""

    def __init__(self, head: Head, needed: tuple[bool, bool], total: Tensor | None) -> None:
        self._head, self._returns_weight = head, total is None and needed[0]
        self._weight = torch.zeros_like(head.weight, dtype=torch.float32) if self._returns_weight else total
        self._bias = head.weight.new_zeros(len(head.weight), 1, dtype=torch.float32) if needed[1] else None

    def add(self, hidden: Tensor, gradient: Tensor, scale: Tensor | float = 1.0) -> Tensor:
        """Returns the gradient of `hidden`. That of the logits before the soft cap is `gradient` times `scale`."""
        # Scale the [tokens, hidden] operands, not the [tokens, vocabulary] one, which saves a pass over it.
        scale, weight = scale * self._head.transform.scale, self._head.weight
        if self._weight is not None:
            add_product(self._weight, gradient.T, (hidden * scale).to(weight.dtype))
        if self._bias is not None:
            self._bias += gradient.T @ (hidden.new_ones(len(hidden), 1) * scale).to(weight.dtype)
        return (gradient @ weight) * scale

    def for_autograd(self) -> tuple[Tensor | None, Tensor | None]:
        return self._weight if self._returns_weight else None, None if self._bias is None else self._bias.flatten()


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        targets: Tensor,
        temperature: float,
        kept: int,
        total: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)  # so that an entropy that is only logged costs nothing in backward
        ctx.transform, ctx.temperature, ctx.total, ctx.kept = transform, temperature, total, []
        ctx.chunks = row_slices(len(hidden), chunk_rows(len(weight), weight.dtype, weight.device))
        head = Head(weight, bias, transform)
        logprobs, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows in ctx.chunks:
            softmax = _head_softmax(hidden[rows], head, targets[rows], temperature)
            logprobs[rows], entropy[rows] = softmax.logprobs, softmax.entropy
            if len(ctx.kept) < kept:
                ctx.kept.append(softmax)
            del softmax  # free it before the next chunk's logits are allocated
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        head = Head(weight, bias, ctx.transform)
        head_grads = HeadGradients(head, ctx.needs_input_grad[1:3], ctx.total)
        hidden_grad = torch.empty_like(hidden)
        for rows in ctx.chunks:
            states = hidden[rows]
            scale: Tensor | float = 1.0
            if entropy_grad is not None:
                given = targets[rows], ctx.temperature, grad[rows], entropy[rows], entropy_grad[rows]
                derivative = head.cap_derivative(gradient := head.logits(states))
                gradient = _logit_gradient(gradient, *given)
                gradient = (gradient if derivative is None else gradient.mul_(derivative)).to(weight.dtype)
                del derivative
            else:
                gradient, _, _, total = (
                    ctx.kept.pop(0) if ctx.kept else _head_softmax(states, head, targets[rows], ctx.temperature)
                )
                scale = (grad[rows] / total / -ctx.temperature)[:, None]
            hidden_grad[rows] = head_grads.add(states, gradient, scale)
            del gradient
        return hidden_grad, *head_grads.for_autograd(), None, None, None, None, None


class _FromLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.temperature, ctx.chunks = temperature, row_slices(len(logits), max(1, LOGITS_AT_ONCE // logits.shape[1]))
        logprobs, entropy = (logits.new_empty(len(logits), dtype=torch.float32) for _ in range(2))
        for rows in ctx.chunks:
            softmax = _softmax(logits[rows].to(torch.float32, copy=True), targets[rows], temperature, torch.float32)
            logprobs[rows], entropy[rows] = softmax.logprobs, softmax.entropy
        ctx.save_for_backward(logits, targets, entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor, None, None]:
        logits, targets, entropy = ctx.saved_tensors
        gradient = torch.empty_like(logits)
        for rows in ctx.chunks:
            chunk = logits[rows].to(torch.float32, copy=True)
            bonus = None if entropy_grad is None else entropy_grad[rows]
            gradient[rows] = _logit_gradient(chunk, targets[rows], ctx.temperature, grad[rows], entropy[rows], bonus)
        return gradient, None, None
