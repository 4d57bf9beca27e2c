"""Log-probabilities under the distribution that sampled, where that is not just the softmax at a temperature."""

from typing import Any

import torch
from torch import Tensor

from realsys.models.head import float32_logits
from realsys.training.linear import add_product
from realsys.training.logprobs import chunk_rows
from realsys.training.shaping import Shaping

_FEWEST_ROWS = 256
_SMALLER_CHUNKS = 8  # a chunk here has about that many float32 copies of its logits


def shaped_logprobs(
    states: Tensor,
    head: Tensor | None,
    targets: Tensor,
    temperature: float,
    shaping: Shaping,
    total: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's log-probability; and the entropy and the log-probability of the model's whole distribution.

    The logits are `states @ head.T`, or without `head` the `states` themselves. With `total`, the head's gradient is
    added to that and not given to autograd.
    """
    return _ShapedHead.apply(states, head, targets, temperature, shaping, total)


def _scores(logits: Tensor, targets: Tensor, temperature: float, shaping: Shaping, first: int) -> list[Tensor]:
    shaped = shaping.apply(logits, first, temperature).log_softmax(-1).gather(1, targets[:, None])
    whole = (logits / temperature).log_softmax(-1)
    entropy = -(whole.exp() * whole.clamp(min=torch.finfo(torch.float32).min)).sum(-1)
    return [shaped.flatten(), entropy, whole.gather(1, targets[:, None]).flatten()]


def _logits(states: Tensor, head: Tensor | None) -> Tensor:
    return states.float() if head is None else float32_logits(states, head)


class _ShapedHead(torch.autograd.Function):
    """It keeps no logits: the backward pass computes each chunk's again."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        head: Tensor | None,
        targets: Tensor,
        temperature: float,
        shaping: Shaping,
        total: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(states, head, targets)
        vocabulary = states.shape[1] if head is None else len(head)
        size = max(_FEWEST_ROWS, chunk_rows(vocabulary, states.dtype, states.device) // _SMALLER_CHUNKS)
        ctx.chunks = [slice(start, start + size) for start in range(0, len(states), size)]
        ctx.temperature, ctx.shaping, ctx.total = temperature, shaping, total
        parts = [
            _scores(_logits(states[rows], head), targets[rows], temperature, shaping, rows.start) for rows in ctx.chunks
        ]
        return tuple(torch.cat(each) for each in zip(*parts, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        states, head, targets = ctx.saved_tensors
        returned = ctx.total is None and ctx.needs_input_grad[1]
        head_grad = torch.zeros_like(head, dtype=torch.float32) if returned else ctx.total
        states_grad = torch.empty_like(states)
        for rows in ctx.chunks:
            logits = _logits(states[rows], head).detach().requires_grad_()
            with torch.enable_grad():
                scores = _scores(logits, targets[rows], ctx.temperature, ctx.shaping, rows.start)
                used = [(score, grad[rows]) for score, grad in zip(scores, grads, strict=True) if grad is not None]
                weighted = torch.stack([(score * grad).sum() for score, grad in used]).sum()
            gradient = torch.autograd.grad(weighted, logits)[0].to(states.dtype)
            states_grad[rows] = gradient if head is None else gradient @ head
            add_product(head_grad, gradient.T, states[rows])
        return states_grad, head_grad if returned else None, None, None, None, None
