"""Log-probabilities of chosen tokens, holding no more than a fixed number of logits however many tokens there are."""

from typing import Any

import torch
from torch import Tensor

from realsys.models.elementwise import layer_kernels
from realsys.models.kernels import LANES
from realsys.training.linear import add_product

LOGITS_AT_ONCE = 1 << 24
CHUNKS_KEPT = 4  # for the backward pass, which computes the others again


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


def from_logits(logits: Tensor, targets: Tensor, temperature: float, entropy_grad: bool) -> tuple[Tensor, Tensor]:
    logprobs = _scaled(logits, temperature).log_softmax(-1)
    if entropy_grad:
        entropy = -(logprobs.exp() * logprobs.nan_to_num(neginf=0.0)).sum(-1)
    else:
        with torch.no_grad():
            entropy = -logprobs.exp().mul_(logprobs).nansum(-1)
    return logprobs.gather(1, targets[:, None]).flatten(), entropy


def _scaled(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _slopes(states: Tensor, head: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each row `total * (softmax - one_hot)`, the target's log-probability, the entropy, and that total."""
    odds = states @ head.T
    chosen = odds.gather(1, targets).float()
    if len(head) % LANES == 0 and (run := layer_kernels(head)):
        run("odds", odds, found := chosen.new_empty(len(odds), 3), *odds.shape, float(temperature))
        top, total, moment = found.split(1, 1)
    else:
        top = odds.amax(-1, keepdim=True).float()
        shifted = odds.float().sub_(top).div_(temperature)
        powers = shifted.exp()
        total, moment = powers.sum(-1, keepdim=True), shifted.mul_(powers).nansum(-1, keepdim=True)
        odds = powers.to(head.dtype)
    logprobs = (chosen - top) / temperature - total.log()
    odds.scatter_(1, targets, (total * logprobs.expm1()).to(odds.dtype))
    return odds, logprobs.flatten(), (total.log() - moment / total).flatten(), total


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
            slopes, *found = _slopes(states, head, ids, temperature)
            parts.append(found)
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
                slopes = ctx.kept.pop(0) if ctx.kept else _slopes(states, head, targets[rows], ctx.temperature)[0]
                scale = -scale / totals[rows]
            # A row's factor goes on the narrow side of each product, which saves a pass over the logits.
            hidden_grads.append((slopes @ head).mul_(scale))
            add_product(head_grad, slopes.T, (states * scale).to(head.dtype))
        return torch.cat(hidden_grads), head_grad if returned else None, None, None, None, None, None
