"""Log-probabilities of chosen tokens, without ever holding the logits of all of them."""

from typing import Any

import torch
from torch import Tensor

LOGITS_AT_ONCE = 1 << 24


def chosen_logprobs(
    hidden: Tensor, head: Tensor, targets: Tensor, temperature: float, entropy_grad: bool = False
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability under `hidden @ head.T / temperature`, and the entropy."""
    logprobs, entropy = _Chunked.apply(hidden, head, targets, temperature)
    return logprobs, entropy if entropy_grad else entropy.detach()


def from_logits(
    logits: Tensor, targets: Tensor, temperature: float, entropy_grad: bool = False
) -> tuple[Tensor, Tensor]:
    logprobs = _scaled(logits, temperature).log_softmax(-1)
    if entropy_grad:
        entropy = -(logprobs.exp() * logprobs.nan_to_num(neginf=0.0)).sum(-1)
    else:
        with torch.no_grad():
            entropy = -logprobs.exp().mul_(logprobs).nansum(-1)
    return logprobs.gather(1, targets[:, None]).flatten(), entropy


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


class _Chunked(torch.autograd.Function):
    """The backward pass computes the logits again, a chunk at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)  # so that an entropy that is only reported costs nothing on the way back
        ctx.temperature, ctx.rows = temperature, max(256, LOGITS_AT_ONCE // len(head))
        chunks = zip(hidden.split(ctx.rows), targets.split(ctx.rows), strict=True)
        parts = [from_logits(states @ head.T, ids, temperature) for states, ids in chunks]
        logprobs, entropy = (torch.cat(each) for each in zip(*parts, strict=True))
        ctx.save_for_backward(hidden, head, targets, entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, head, targets, entropy = ctx.saved_tensors
        head_grad = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        hidden_grads = []
        for start in range(0, len(hidden), ctx.rows):
            rows = slice(start, start + ctx.rows)
            states, scale = hidden[rows], grad[rows, None] / ctx.temperature
            slopes = _scaled(states @ head.T, ctx.temperature).softmax(-1)
            if entropy_grad is None:
                slopes.mul_(-scale)
            else:  # by a logit, the entropy's slope is -p * (log p + entropy)
                bonus = entropy_grad[rows, None] / ctx.temperature
                slopes = -bonus * slopes.xlogy(slopes) - (scale + bonus * entropy[rows, None]) * slopes
            slopes = slopes.scatter_add_(1, targets[rows, None], scale).to(head.dtype)
            hidden_grads.append(slopes @ head)
            if head_grad is not None:
                head_grad += slopes.T @ states
        return torch.cat(hidden_grads), None if head_grad is None else head_grad.to(head.dtype), None, None
