"""Log-probabilities of chosen tokens, without ever holding the logits of all of them."""

from typing import Any

import torch
from torch import Tensor

LOGITS_AT_ONCE = 1 << 24


def chosen_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each target's log-probability under `hidden @ head.T / temperature`, and the entropy, which has no gradient."""
    return _Chunked.apply(hidden, head, targets, temperature)


def from_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    logprobs = _scaled(logits, temperature).log_softmax(-1)
    with torch.no_grad():
        entropy = -logprobs.exp().mul_(logprobs).nansum(-1)
    return logprobs.gather(1, targets[:, None]).flatten(), entropy


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


class _Chunked(torch.autograd.Function):
    """The backward pass computes the logits again, a chunk at a time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, head, targets)
        ctx.temperature, ctx.rows = temperature, max(256, LOGITS_AT_ONCE // len(head))
        chunks = zip(hidden.split(ctx.rows), targets.split(ctx.rows), strict=True)
        parts = [from_logits(states @ head.T, ids, temperature) for states, ids in chunks]
        logprobs, entropy = (torch.cat(each) for each in zip(*parts, strict=True))
        ctx.mark_non_differentiable(entropy)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, head, targets = ctx.saved_tensors
        head_grad, hidden_grads = torch.zeros_like(head, dtype=torch.float32), []
        for states, ids, scale in zip(
            *(x.split(ctx.rows) for x in (hidden, targets, grad / ctx.temperature)), strict=True
        ):
            slopes = _scaled(states @ head.T, ctx.temperature).softmax(-1).mul_(-scale[:, None])
            slopes = slopes.scatter_add_(1, ids[:, None], scale[:, None]).to(head.dtype)
            hidden_grads.append(slopes @ head)
            head_grad += slopes.T @ states
        return torch.cat(hidden_grads), head_grad.to(head.dtype), None, None
