"""Log-probabilities under the sampling distribution, for samples drawn with penalties, guidance or truncation."""

from typing import Any

import torch
from torch import Tensor

from realsys.models.head import Head, LogitTransform
from realsys.training.logprobs import HeadGradients, chunk_rows, row_slices
from realsys.training.shaping import Shaping

# Shaping and its gradient make about 25 copies of the logits that they are given. Cutting a chunk into this many slices
# keeps those copies within the memory that the plan reserves for the unshaped output head.
_SLICES = 32


def shaped_logprobs(
    states: Tensor,
    head: Head | None,
    targets: Tensor,
    temperature: float,
    shaping: Shaping,
    total: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each target's shaped log-probability, and the entropy and log-probability under the full softmax.

    The logits are `head.logits(states)`, or without `head` the `states` themselves. With `total`, the gradient of
    the head's weight is added to that and not given to autograd.
    """
    return _ShapedHead.apply(states, *(head or (None, None, None)), targets, temperature, shaping, total)


def _scores(logits: Tensor, targets: Tensor, temperature: float, shaping: Shaping, first: int) -> list[Tensor]:
    shaped = shaping.apply(logits, first, temperature).log_softmax(-1).gather(1, targets[:, None])
    unshaped = (logits / temperature).log_softmax(-1)
    entropy = -(unshaped.exp() * unshaped.clamp(min=torch.finfo(torch.float32).min)).sum(-1)
    return [shaped.flatten(), entropy, unshaped.gather(1, targets[:, None]).flatten()]


def _logits(states: Tensor, head: Head | None) -> Tensor:
    return states.float() if head is None else head.logits(states)


class _ShapedHead(torch.autograd.Function):
    """Saves no logits: the backward pass recomputes them a chunk at a time."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        transform: LogitTransform,
        targets: Tensor,
        temperature: float,
        shaping: Shaping,
        total: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, weight, bias, targets)
        head = None if weight is None else Head(weight, bias, transform)
        vocabulary = states.shape[1] if weight is None else len(weight)
        ctx.chunks = row_slices(len(states), chunk_rows(vocabulary, states.dtype, states.device))
        ctx.transform, ctx.temperature, ctx.shaping, ctx.total = transform, temperature, shaping, total
        parts = []
        for rows in ctx.chunks:
            logits = _logits(states[rows], head)
            for part in row_slices(len(logits), -(-len(logits) // _SLICES)):
                parts.append(_scores(logits[part], targets[rows][part], temperature, shaping, rows.start + part.start))
        return tuple(torch.cat(each) for each in zip(*parts, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets = ctx.saved_tensors
        head = None if weight is None else Head(weight, bias, ctx.transform)
        head_grads = HeadGradients(head, ctx.needs_input_grad[1:3], ctx.total) if head else None
        states_grad = torch.empty_like(states)
        for rows in ctx.chunks:
            logits = _logits(states[rows], head)
            gradient = torch.empty_like(logits, dtype=states.dtype)
            for part in row_slices(len(logits), -(-len(logits) // _SLICES)):
                leaf, first = logits[part].detach().requires_grad_(), rows.start + part.start
                with torch.enable_grad():
                    scores = _scores(leaf, targets[rows][part], ctx.temperature, ctx.shaping, first)
                    used = [(score, grad) for score, grad in zip(scores, grads, strict=True) if grad is not None]
                    weighted = torch.stack([(score * grad[rows][part]).sum() for score, grad in used]).sum()
                gradient[part] = torch.autograd.grad(weighted, leaf)[0]
                if head and (derivative := head.cap_derivative(logits[part])) is not None:
                    gradient[part] *= derivative
            states_grad[rows] = head_grads.add(states[rows], gradient) if head_grads else gradient
            del logits, leaf, gradient  # free these before the next chunk's are allocated
        return states_grad, *(head_grads.for_autograd() if head_grads else (None, None)), None, None, None, None, None
