"""Log-probabilities of chosen tokens, holding no more than a fixed number of logits however many tokens there are."""

from typing import Any

import torch
from torch import Tensor

from realsys.training.linear import add_product

LOGITS_AT_ONCE = 1 << 24
CHUNKS_KEPT = 4  # for the backward pass, which computes the others again
_IN_CACHE = 1 << 17  # logits that a core goes over several times without leaving its cache
_FLOOR = -60.0  # far below float32's rounding, and above its subnormal numbers, which slow a CPU's products down


def chosen_logprobs(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    temperature: float,
    entropy_grad: bool = False,
    total: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability under `hidden @ head.T / temperature`, and the entropy.

    With `total`, the head's gradient is added to that and not given to autograd.
    """
    rows = max(256, LOGITS_AT_ONCE // len(head))
    kept = CHUNKS_KEPT if torch.is_grad_enabled() and not entropy_grad else 0
    logprobs, entropy = _Chunked.apply(hidden, head, targets, temperature, rows, kept, total)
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


def _to_slopes(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Overwrite each row with `total * (softmax - one_hot)`. Returns the log-probabilities, entropies and totals."""
    rows = max(1, _IN_CACHE * torch.get_num_threads() // logits.shape[1] if logits.is_cpu else len(logits))
    chosen, found = _scaled(logits.gather(1, targets), temperature), []
    for block in logits.split(rows):
        shifted = _scaled(block, temperature)
        top = shifted.amax(-1, keepdim=True)
        odds = shifted.sub_(top).clamp_min_(_FLOOR).exp()
        found.append((top, odds.sum(-1, keepdim=True), shifted.mul_(odds).sum(-1, keepdim=True)))
        block.copy_(odds)
    top, total, moment = (torch.cat(each) for each in zip(*found, strict=True))
    logprobs = chosen - top - total.log()
    logits.scatter_(1, targets, (total * logprobs.expm1()).to(logits.dtype))
    return logprobs.flatten(), (total.log() - moment / total).flatten(), total


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        temperature: float,
        rows: int,
        kept: int,
        total: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)  # so that an entropy that is only reported costs nothing on the way back
        ctx.temperature, ctx.rows, ctx.total, ctx.kept = temperature, rows, total, []
        parts = []
        for states, ids in zip(hidden.split(rows), targets[:, None].split(rows), strict=True):
            parts.append(_to_slopes(slopes := states @ head.T, ids, temperature))
            if len(ctx.kept) < kept:
                ctx.kept.append(slopes)
        logprobs, entropy, totals = (torch.cat(each) for each in zip(*parts, strict=True))
        ctx.save_for_backward(hidden, head, targets[:, None], entropy, totals)
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, head, targets, entropy, totals = ctx.saved_tensors
        returned = ctx.total is None and ctx.needs_input_grad[1]
        head_grad = torch.zeros_like(head, dtype=torch.float32) if returned else ctx.total
        hidden_grads = []
        for start in range(0, len(hidden), ctx.rows):
            rows = slice(start, start + ctx.rows)
            states, scale = hidden[rows], grad[rows, None] / ctx.temperature
            if entropy_grad is not None:  # by a logit, the entropy's slope is -p * (log p + entropy)
                slopes = _scaled(states @ head.T, ctx.temperature).softmax(-1)
                bonus = entropy_grad[rows, None] / ctx.temperature
                slopes = -bonus * slopes.xlogy(slopes) - (scale + bonus * entropy[rows, None]) * slopes
                slopes, scale = slopes.scatter_add_(1, targets[rows], scale).to(head.dtype), 1
            else:
                if ctx.kept:
                    slopes = ctx.kept.pop(0)
                else:
                    _to_slopes(slopes := states @ head.T, targets[rows], ctx.temperature)
                scale = -scale / totals[rows]
            # A row's factor goes on the narrow side of each product, which saves a pass over the logits.
            hidden_grads.append((slopes @ head).mul_(scale))
            add_product(head_grad, slopes.T, (states * scale).to(head.dtype))
        return torch.cat(hidden_grads), head_grad if returned else None, None, None, None, None, None
